"""Planted races and reads of unwritten memory, each beside the kernel that is fixed."""

import itertools
import random
import re

import numpy as np
import pytest

from fuser.sim import Memory, SimulatorError, launch, parse
from tests.sim.harness import KERNEL, aligned, build, pointer, run

THREAD = r"block \((\d+), 0, 0\), thread \((\d+), 0, 0\)"


def kernel(*lines):
    """Lines about a shared array `s` and global ones, `g` and `out`. The first is line 2."""
    head = f"{KERNEL} k(volatile int* out, volatile int* g, int n) {{ "
    head += "__shared__ volatile int s[64]; int t = threadIdx.x, b = blockIdx.x;"
    return build("\n".join([head, *lines, "}"]))


def execute(lines, blocks=1, threads=64, n=0, fresh=()):
    out, g = (aligned(np.zeros(blocks * threads, np.int32)) for _ in range(2))
    run(kernel(*lines), blocks, threads, fresh=fresh, out=out, g=g, n=np.int32(n))
    return out.tolist()


def caught(complaint, lines, **options):
    """The (block, thread) and the source line of each party to a fault."""
    with pytest.raises(SimulatorError, match=complaint) as error:
        execute(lines, **options)
    threads = [(int(b), int(t)) for b, t in re.findall(THREAD, str(error.value))]
    quoted = re.findall(r"from source line (\d+): (.*)", str(error.value))
    assert all(lines[int(number) - 2] == text for number, text in quoted)
    return list(zip(threads, (text for _, text in quoted), strict=True))


@pytest.mark.parametrize("distance", [1, 32])  # within a warp, and between two
@pytest.mark.parametrize(("m", "space"), [("s", "shared"), ("g", "global")])
@pytest.mark.parametrize("missing", range(3))
def test_each_missing_barrier_is_a_race(missing, m, space, distance):
    steps = [f"{m}[t] = t;", f"out[t] = {m}[t ^ n];", f"{m}[t] = -1;", f"{m}[t ^ n] = -2;"]
    lines = [line for step in steps for line in (step, "__syncthreads();")]
    assert execute(lines, n=distance) == [t ^ distance for t in range(64)]
    del lines[2 * missing + 1]

    parties = caught(f"(?s){space} .* is in a race.*no barrier between", lines, n=distance)

    assert parties == [((0, 0), steps[missing + 1]), ((0, distance), steps[missing])]


def test_a_buffer_reused_by_the_next_trip_needs_a_second_barrier():
    lines = ["for (int i = 0; i < n; ++i) {", "s[t] = i;", "__syncthreads();", "out[t] += s[0];"]
    assert execute([*lines, "__syncthreads(); }"], n=5) == [10] * 64

    (writer, store), (reader, load) = caught("loaded there", [*lines, "}"], n=5)

    assert (writer, store, load) == ((0, 0), lines[1], lines[3])
    assert reader != writer


@pytest.mark.parametrize("blocks", [2, 40])  # in one batch, and in two
@pytest.mark.parametrize(
    ("first", "second"),
    [("g[0] = 1;", "out[0] = g[0];"), ("out[0] = g[0];", "g[0] = 1;"), ("g[0] = 1;", "g[0] = 2;")],
)
def test_no_barrier_orders_two_blocks(first, second, blocks):
    lines = [
        f"if (b == 0 && t == 5) {first}",
        "__syncthreads();",
        f"if (b == n && t == 5) {second}",
    ]
    execute(lines, blocks, threads=1024, n=0)

    parties = caught("orders two blocks", lines, blocks=blocks, threads=1024, n=blocks - 1)

    assert parties == [((blocks - 1, 5), lines[2]), ((0, 5), lines[0])]


@pytest.mark.parametrize("m", ["s", "g"])
def test_threads_may_store_one_value_to_one_place_if_none_reads_it(m):
    flag = [f"if (t % 3) {m}[0] = 7;", f"if (t % 5) {m}[0] = 7;"]
    assert execute(flag, blocks=600) == [0] * 600 * 64
    assert execute([*flag, "__syncthreads();", f"out[t] = {m}[0];"]) == [7] * 64

    for last in (1, 63):  # whichever store came last, another is still unordered
        caught("load .* race", [f"if (t) {m}[0] = 7;", f"if (t == n) *out = {m}[0];"], n=last)
    parties = caught("store .* race", [f"{m}[0] = t == 9;"])
    assert [thread for thread, _ in parties] == [(0, 9), (0, 0)]


def test_an_update_in_place_through_two_names_races_only_if_it_is_shifted():
    source = f"{KERNEL} k(int* out, const int* x) {{ out[threadIdx.x] = x[threadIdx.x] + 1; }}"
    whole = np.zeros(65, np.int32)
    view = whole.view()
    view.flags.writeable = False

    run(build(source), 1, 64, out=whole[:64], x=view[:64])

    assert whole.tolist() == [1] * 64 + [0]
    with pytest.raises(SimulatorError, match="is in a race"):
        run(build(source), 1, 64, out=whole[:64], x=view[1:])


def test_a_report_follows_inlined_calls_out_to_the_kernel():
    source = f"""__device__ void put(int* p, int v) {{ *p = v; }}
    __device__ void publish(int* p) {{ put(p, threadIdx.x); }}
    {KERNEL} k(int* out) {{
      publish(out + threadIdx.x);
      publish(out + 2);
    }}"""
    chain = r"from source line 1: __d.*\n  called from source line 2: .*\n  called from source "
    with pytest.raises(SimulatorError, match=chain + r"line 5: publish\(out \+ 2\);"):
        run(build(source), 1, 2, out=np.zeros(3, np.int32))


def random_program(rng):
    """Barriers, and accesses as (is_store, width, value, the offset for each of some threads)."""
    program = []
    for _ in range(rng.randint(2, 7)):
        width = rng.choice((1, 2, 4, 8))
        team = rng.sample(range(rng.choice((3, 3, 6))), rng.choice((1, 1, 2, 3)))
        offsets = {thread: rng.randrange(0, 16, width) for thread in team}
        program.append((rng.random() < 0.35, width, rng.choice((1, 1, 2)), offsets))
        program += [None] * (rng.random() < 0.5)
    return program


def has_race(program, is_shared):
    """Compare every pair of accesses, by two blocks of three threads."""
    history, values, epoch = [], {}, 0
    for step in program:
        if step is None:
            epoch += 1
            continue
        is_store, width, value, offsets = step
        touched = [
            (thread, (offsets[thread] + i, is_shared and thread // 3))
            for thread, i in itertools.product(offsets, range(width))
        ]
        for (thread, byte), (other, where, stored, then) in itertools.product(touched, history):
            ordered = other == thread or (other // 3 == thread // 3 and then < epoch)
            benign = stored == is_store and (not stored or values[where] == value)
            if where == byte and not ordered and not benign:
                return True
        history += [(thread, byte, is_store, epoch) for thread, byte in touched]
        values |= {byte: value for _, byte in touched if is_store}
    return False


def as_ptx(program, space):
    base = "mov.u64 base, s;" if space == "shared" else "ld.param.u64 base, [g];"
    lines = [
        ".entry k(.param .u64 g) { .reg .b64 base, at, v; .reg .b32 i; .reg .pred p;",
        f".shared .align 8 .b8 s[16]; {base} mad.lo.u32 i, %ctaid.x, 3, %tid.x;",
        "st.shared.b64 [s], 0; st.shared.b64 [s+8], 0; bar.sync 0;",
    ]
    for step in program:
        if step is None:
            lines.append("bar.sync 0;")
            continue
        is_store, width, value, offsets = step
        lines.append("mov.b64 at, 0;")
        lines += [f"setp.eq.u32 p, i, {t}; @p add.u64 at, base, {x};" for t, x in offsets.items()]
        lines.append(f"setp.ne.u64 p, at, 0; mov.b64 v, {value * 0x0101010101010101};")
        kind = f"{space}.b{8 * width}"
        lines.append(f"@p st.{kind} [at], v;" if is_store else f"@p ld.{kind} v, [at];")
    return "\n".join([*lines, "}"])


@pytest.mark.parametrize("space", ["shared", "global"])
def test_exactly_the_racy_ones_among_random_programs_are_reported(space):
    rng, verdicts = random.Random(space), []
    for _ in range(300):
        program = random_program(rng)
        verdicts.append(has_race(program, space == "shared"))
        module, g = parse(as_ptx(program, space)), aligned(np.zeros(16, np.uint8))
        if verdicts[-1]:
            with pytest.raises(SimulatorError, match="is in a race"):
                run(module, 2, 3, g=g)
        else:
            run(module, 2, 3, g=g)
    assert 60 < sum(verdicts) < 240


@pytest.mark.parametrize(("m", "space"), [("s", "shared"), ("g", "global")])
def test_reading_what_no_thread_wrote_is_caught(m, space):
    lines = [f"if (t < n) {m}[t] = t;", "__syncthreads();", f"out[t] = {m}[63 - t];"]
    assert execute(lines, n=64, fresh=["g", "out"]) == list(range(63, -1, -1))

    parties = caught(f"{space} load .* never written", lines, n=60, fresh=["g"])

    assert parties == [((0, 0), lines[2])]


def test_a_block_does_not_inherit_shared_memory():
    lines = ["if (b != n) s[t] = 1;", "out[64 * b + t] = s[t];"]
    assert execute(lines, blocks=600, n=-1) == [1] * 600 * 64
    assert caught("never written", lines, blocks=600, n=599) == [((599, 0), lines[1])]


def test_reading_an_unwritten_element_of_a_local_array_is_caught():
    lines = ["int a[80];", "for (int i = 0; i < n; ++i) a[i] = i;", "out[t] = a[t];"]
    assert execute(lines, n=64) == list(range(64))
    assert caught("local load .* never written", lines, n=50) == [((0, 50), lines[2])]


LIFTED = """
.version 8.0
.target sm_90
.address_size 64
.visible .entry k(.param .u64 out) {{
  .local .align 8 .b8 depot[8];
  .reg .pred %p<3>;
  .reg .b32 %r<5>;
  .reg .b64 %rd<4>;
  ld.param.u64 %rd1, [out];
  mov.u32 %r1, %tid.x;
  mul.wide.u32 %rd2, %r1, 4;
  add.s64 %rd1, %rd1, %rd2;
  mov.u64 %rd3, depot;
  setp.lt.u32 %p1, %r1, 2;
  st.local.u32 [%rd3+4], %r1;
  @%p1 st.local.u32 [%rd3], %r1;
  ld.local.v2.u32 {{%r2, %r4}}, [%rd3];
  add.s32 %r3, %r2, 5;
  {}
  st.global.u32 [%rd1], %r3;
END:
  ret;
}}"""


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("@!%p1 bra END;", [5, 6, 0, 0]),
        ("selp.b32 %r3, %r3, %r4, %p1;", [5, 6, 2, 3]),
        ("@!%p1 mov.u32 %r3, 9;", [5, 6, 9, 9]),
        ("", None),
        ("selp.b32 %r3, %r4, %r3, %p1;", None),
        ("setp.eq.u32 %p2, %r3, 0; mov.u32 %r3, 9; @%p2 bra END;", None),
        ("setp.eq.u32 %p2, %r3, 0; selp.b32 %r3, 1, 2, %p2;", None),
    ],
)
def test_an_unwritten_local_value_is_a_fault_only_if_it_is_used(use, expected):
    module, out = parse(LIFTED.format(use)), aligned(np.zeros(4, np.int32))
    if expected:
        run(module, 1, 4, out=out)
        assert out.tolist() == expected
    else:
        with pytest.raises(
            SimulatorError, match=r"(?s)thread \(2, 0, 0\).*never written.*ld.local"
        ):
            run(module, 1, 4, out=out)


def test_a_call_does_not_inherit_the_local_memory_of_the_last():
    source = f"""
    __device__ __noinline__ int f(int n, int at) {{
      int a[8];
      for (int i = 0; i < n; ++i) a[i] = i;
      return a[at];
    }}
    {KERNEL} k(int* out, int n, int at) {{ *out = f(at + 1, at) + f(n, at); }}"""
    out = np.zeros(1, np.int32)

    run(build(source), 1, 1, out=out, n=np.int32(6), at=np.int32(5))

    assert out[0] == 10
    with pytest.raises(SimulatorError, match=r"local load .* never written"):
        run(build(source), 1, 1, out=out, n=np.int32(5), at=np.int32(5))


@pytest.mark.parametrize(("barrier", "complaint"), [("", "in a race"), ("__syncthreads();", None)])
def test_the_spare_elements_of_a_vector_neither_race_nor_need_writing(barrier, complaint):
    def lines(element):
        return [
            f"if (t == 0) g[0] = g[3] = 5; else g[2] = 6; {barrier} int v[4]; if (t == 0) {{",
            'asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), '
            '"=r"(v[2]), "=r"(v[3]) : "l"(g));',
            f"*out = v[0] + v[{element}]; }}",
        ]

    assert execute(lines(3), fresh=["g"])[0] == 10
    caught("never written", lines(1), fresh=["g"])
    if complaint:
        caught(complaint, lines(2), fresh=["g"])
    else:
        assert execute(lines(2), fresh=["g"])[0] == 11


def test_flags_record_the_bytes_that_a_launch_wrote():
    source = f"{KERNEL} k(short* out) {{ out[2 * threadIdx.x] = 1; }}"
    out, written, memory = np.zeros(6, np.int16), np.zeros(12, bool), Memory()
    memory.map(out.ctypes.data, 12, "out", writable=True, written=written)

    launch(build(source), "k", (1, 1, 1), (3, 1, 1), [pointer(out)], memory)

    assert written.tolist() == [True, True, False, False] * 3
    with pytest.raises(SimulatorError, match="array of 12 Bools"):
        memory.map(out.ctypes.data, 12, "out", writable=True, written=written[:6])


@pytest.mark.parametrize("m", ["s", "g"])
def test_atomics_take_turns_and_race_only_with_plain_accesses(m):
    clear, read = f"{m}[t] = 0;", f"out[t] += 1000 * {m}[t % 2];"
    add = f"out[t] = atomicAdd((int*)&{m}[t % 2], t);"
    lines = [clear, "__syncthreads();", add, "__syncthreads();", read]
    expected = [sum(range(t % 2, t, 2)) + 1000 * sum(range(t % 2, 64, 2)) for t in range(64)]
    assert execute(lines) == expected
    for missing, pair in ((1, {clear, add}), (3, {add, read})):
        parties = caught("is in a race", lines[:missing] + lines[missing + 1 :])
        assert {text for _, text in parties} == pair
