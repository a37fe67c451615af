import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuser.sim import CaptureError, Gpu, SimulatorError, StaleHandleError


class Scene:
    """A GPU with two streams and an event, whose work writes letters to a log."""

    def __init__(self, seed=0, blocking=False):
        self.gpu, self.log = Gpu(seed), []
        self.s, self.t = (self.gpu.create_stream(blocking) for _ in "st")
        self.event = self.gpu.create_event()

    def work(self, letters, stream):
        for letter in letters:
            self.gpu.enqueue(lambda letter=letter: self.log.append(letter), stream)

    def follow(self, later, earlier):
        self.gpu.record(self.event, earlier)
        self.gpu.wait(later, self.event)


def orders(script, blocking=False):
    """The logs under many seeds, once everything has run."""
    found = set()
    for seed in range(150):
        scene = Scene(seed, blocking)
        script(scene)
        scene.gpu.synchronize_all()
        found.add("".join(scene.log))
    return found


def two_streams(x):
    x.work("ab", x.s)
    x.work("cd", x.t)


def fail():
    raise SimulatorError("planted")


def test_every_legal_order_occurs_and_no_other():
    assert orders(two_streams) == {"abcd", "acbd", "acdb", "cabd", "cadb", "cdab"}


def test_the_seed_fixes_the_order():
    scenes = Scene(7), Scene(7)
    for x in scenes:
        x.work("abcdefgh", x.s)
        x.work("ijklmnop", x.t)
        x.gpu.synchronize(x.s)
    assert scenes[0].log == scenes[1].log


def test_a_synchronise_runs_its_stream_and_any_part_of_the_rest():
    done = set()
    for seed in range(60):
        two_streams(x := Scene(seed))
        assert (x.log, x.gpu.pending) == ([], 4)
        x.gpu.synchronize(x.s)
        done.add("".join(sorted(x.log)))
    assert done == {"ab", "abc", "abcd"}


@pytest.mark.parametrize("blocking", [False, True])
def test_the_legacy_stream_orders_only_blocking_streams(blocking):
    def script(x):
        x.work("a", x.s)
        x.work("b", 0)
        x.work("c", x.t)

    every = {"".join(each) for each in itertools.permutations("abc")}
    assert orders(script, blocking) == ({"abc"} if blocking else every)


@pytest.mark.parametrize("destroy", [False, True])
def test_synchronising_the_legacy_stream_waits_for_blocking_ones(destroy):
    for seed in range(20):
        two_streams(x := Scene(seed, blocking=True))
        if destroy:
            x.gpu.destroy_stream(x.s)
        x.gpu.synchronize(0)
        assert len(x.log) == 4


def test_a_wait_takes_the_latest_record_at_the_time_of_its_call():
    def script(x):
        x.gpu.record(x.event, x.s)
        x.work("a", x.s)
        x.follow(x.t, x.s)
        x.work("b", x.s)
        x.gpu.record(x.event, x.s)
        x.work("c", x.t)
        x.gpu.destroy_event(x.event)

    assert orders(script) == {"abc", "acb"}


def test_an_event_that_was_never_recorded_is_complete():
    def script(x):
        assert x.gpu.query_event(x.event)
        x.gpu.wait(x.t, x.event)
        x.work("a", x.s)
        x.gpu.record(x.event, x.s)
        x.work("b", x.t)

    assert orders(script) == {"ab", "ba"}


def test_synchronising_an_event_need_not_run_later_work():
    logs = set()
    for seed in range(40):
        (x := Scene(seed)).work("a", x.s)
        x.gpu.record(x.event, x.s)
        x.work("b", x.s)
        x.gpu.synchronize_event(x.event)
        logs.add("".join(x.log))
    assert logs == {"a", "ab"}


def test_a_loop_of_queries_ends():
    two_streams(x := Scene())
    answers = [x.gpu.query(x.t) for _ in range(5)]
    assert (answers[0], answers[-1]) == (False, True)
    assert "d" in x.log
    assert x.gpu.query(0)


def test_only_timed_and_recorded_events_have_a_time():
    x = Scene()
    start, end = (x.gpu.create_event(timed=True) for _ in range(2))
    x.gpu.record(start, x.s)
    x.gpu.record(x.event, x.s)
    for other in (end, x.event):
        with pytest.raises(StaleHandleError, match="has no time"):
            x.gpu.seconds_between(start, other)
    x.work("a", x.s)
    x.gpu.record(end, x.s)
    assert x.gpu.seconds_between(start, end) >= 0
    assert x.log == ["a"]


def test_the_queue_is_finite():
    (x := Scene()).work("a" * 6000, x.s)
    assert x.gpu.pending < 5000
    x.gpu.synchronize(x.s)
    assert len(x.log) == 6000


@pytest.mark.parametrize("seed", range(10))
def test_a_fault_is_raised_once_by_a_wait_that_depends_on_it(seed):
    x = Scene(seed)
    x.gpu.enqueue(fail, x.s)
    x.work("a", x.t)
    x.gpu.synchronize(x.t)
    x.follow(x.t, x.s)
    with pytest.raises(SimulatorError, match="planted"):
        x.gpu.synchronize(x.t)
    x.work("b", x.s)
    x.gpu.synchronize(x.s)
    x.gpu.enqueue(fail, x.s)
    with pytest.raises(SimulatorError, match="planted"):
        x.gpu.synchronize_all()
    assert x.log == ["a", "b"]


def test_handles_that_are_gone_or_foreign_are_refused():
    x, other = Scene(), Scene()
    x.gpu.begin_capture(x.t)
    graph = x.gpu.end_capture(x.t)
    x.gpu.destroy_graph(graph)
    x.gpu.destroy_stream(x.s)
    x.gpu.destroy_event(x.event)
    for call, *arguments in [
        (x.gpu.synchronize, x.s),
        (x.gpu.synchronize, other.t),
        (x.gpu.destroy_stream, x.s),
        (x.gpu.destroy_stream, 0),
        (x.gpu.begin_capture, x.s),
        (x.gpu.enqueue, fail, x.s),
        (x.gpu.record, x.event, x.t),
        (x.gpu.wait, x.t, x.event),
        (x.gpu.launch_graph, graph, x.t),
    ]:
        with pytest.raises(StaleHandleError):
            call(*arguments)


def test_threads_get_their_own_work_and_their_own_faults():
    gpu = Gpu()

    def client(number):
        stream, log, faults = gpu.create_stream(), [], 0
        for i in range(200):
            gpu.enqueue(lambda i=i: log.append(i), stream)
            if number == 0:
                gpu.enqueue(fail, stream)
            try:
                gpu.synchronize(stream)
            except SimulatorError:
                faults += 1
            assert log == list(range(i + 1))
        return faults

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(client, range(4))) == [200, 0, 0, 0]


def capture_diamond(x):
    x.gpu.begin_capture(x.s)
    x.work("a", x.s)
    x.follow(x.t, x.s)
    assert x.gpu.capture_status(x.t) == "active"
    x.work("b", x.s)
    x.work("c", x.t)
    x.follow(x.s, x.t)
    x.work("d", x.s)
    return x.gpu.end_capture(x.s)


def test_a_capture_runs_nothing():
    assert orders(capture_diamond) == {""}


def test_a_graph_runs_in_stream_order_with_its_branches_in_any():
    def script(x):
        graph = capture_diamond(x)
        x.work("<", x.t)
        x.gpu.launch_graph(graph, x.t)
        x.work(">", x.t)
        x.gpu.destroy_graph(graph)

    assert orders(script) == {"<abcd>", "<acbd>"}


def test_launches_of_one_graph_do_not_overlap():
    def script(x):
        graph = capture_diamond(x)
        x.gpu.launch_graph(graph, x.s)
        x.gpu.launch_graph(graph, x.t)

    assert orders(script) == {"abcdabcd", "abcdacbd", "acbdabcd", "acbdacbd"}


def refusal(call, *arguments):
    with pytest.raises(CaptureError) as caught:
        call(*arguments)
    return caught.value.code.removeprefix("CUDA_ERROR_").removeprefix("STREAM_CAPTURE_")


@pytest.mark.parametrize(
    ("code", "script"),
    [
        ("UNSUPPORTED", lambda x: x.gpu.synchronize(x.s)),
        ("UNSUPPORTED", lambda x: x.gpu.synchronize(x.t)),
        ("UNSUPPORTED", lambda x: x.gpu.query(x.s)),
        ("UNSUPPORTED", lambda x: x.gpu.synchronize_all()),
        ("UNSUPPORTED", lambda x: x.gpu.allocate(4)),
        ("UNSUPPORTED", lambda x: x.gpu.allocate_mapped(4)),
        ("ISOLATION", lambda x: x.follow(x.s, x.t)),
        ("IMPLICIT", lambda x: x.work("a", 0)),
        ("IMPLICIT", lambda x: x.follow(0, x.s)),
        ("MERGE", lambda x: (x.gpu.begin_capture(x.t), x.follow(x.s, x.t))),
        ("UNMATCHED", lambda x: (x.follow(x.t, x.s), x.gpu.end_capture(x.t))),
        ("CAPTURED_EVENT", lambda x: (x.gpu.record(x.event, x.s), x.gpu.query_event(x.event))),
    ],
)
def test_a_refused_call_spoils_the_capture_but_not_the_stream(code, script):
    x = Scene(blocking=True)
    x.gpu.begin_capture(x.s)
    assert refusal(script, x) == code
    assert x.gpu.capture_status(x.s) == "invalidated"
    assert refusal(x.work, "a", x.s) == refusal(x.gpu.end_capture, x.s) == "INVALIDATED"
    assert x.gpu.capture_status(x.s) == "none"
    x.work("b", x.s)


def test_a_capture_begins_and_ends_once_and_not_on_the_legacy_stream():
    x = Scene()
    assert refusal(x.gpu.begin_capture, 0) == "UNSUPPORTED"
    assert refusal(x.gpu.end_capture, x.s) == "ILLEGAL_STATE"
    x.gpu.begin_capture(x.s)
    assert refusal(x.gpu.begin_capture, x.s) == "ILLEGAL_STATE"
    x.gpu.record(x.event, x.s)
    x.gpu.end_capture(x.s)
    assert refusal(x.gpu.wait, x.t, x.event) == "CAPTURED_EVENT"


def test_work_after_the_last_join_is_refused():
    x = Scene()
    x.gpu.begin_capture(x.s)
    x.follow(x.t, x.s)
    x.follow(x.s, x.t)
    x.work("a", x.t)
    assert refusal(x.gpu.end_capture, x.s) == "UNJOINED"
    assert x.gpu.capture_status(x.t) == "none"


@pytest.mark.parametrize(
    ("mode", "mine", "theirs"),
    [("global", False, False), ("thread_local", False, True), ("relaxed", True, True)],
)
def test_the_mode_of_a_capture_tells_which_threads_may_allocate(mode, mine, theirs):
    x = Scene()
    x.gpu.begin_capture(x.s, mode)

    def may_allocate():
        try:
            return bool(x.gpu.allocate(4))
        except CaptureError:
            return False

    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(may_allocate).result(), may_allocate()) == (theirs, mine)
