import gc
import struct

import numpy as np
import pytest

from fuser.sim import CaptureError, ExhaustedError, Gpu, SimulatorError, StaleHandleError
from tests.sim.harness import KERNEL, build

SOURCE = f"{KERNEL} k(int* out, const int* x) {{ out[threadIdx.x] = x[threadIdx.x] + 1; }}"
VALUES = np.array([10, 20, 30, 40], np.int32)


def increment(gpu, out, x, stream=0, threads=4, **options):
    arguments = [struct.pack("Q", address) for address in (out, x)]
    gpu.launch(build(SOURCE), "k", (1, 1, 1), (threads, 1, 1), arguments, stream, **options)


def filled(gpu):
    gpu.copy(address := gpu.allocate(16, name="x"), VALUES.ctypes.data, 16)
    gpu.synchronize(0)
    return address


def read(gpu, address, stream=0):
    result = np.zeros(4, np.int32)
    gpu.copy(result.ctypes.data, address, 16, stream)
    gpu.synchronize(stream)
    return result.tolist()


def fault(gpu):
    try:
        gpu.synchronize_all()
    except SimulatorError as error:
        return str(error)
    return ""


def test_a_kernel_reaches_the_allocations_that_its_arguments_point_into():
    gpu, counts = Gpu(), []
    x, out, _ = filled(gpu), gpu.allocate(32, name="out"), gpu.allocate(16, name="idle")
    increment(gpu, out + 16, x, on_counts=counts.append)
    assert read(gpu, out + 16) == [11, 21, 31, 41]
    assert set(counts[0].ranges) == {"x", "out"}


def test_fresh_memory_is_aligned_poisoned_and_unwritten():
    gpu = Gpu()
    x, out = gpu.allocate(16), gpu.allocate(16, 0)
    assert x % 256 == out % 256 == 0
    assert read(gpu, x) == read(gpu, out) == [-1] * 4
    increment(gpu, out, x)
    assert "never written" in fault(gpu)


def test_a_copy_carries_which_bytes_are_written():
    gpu = Gpu()
    x, y, out = gpu.allocate(16), filled(gpu), gpu.allocate(16)
    gpu.fill(x, struct.pack("i", 7), 3)
    gpu.copy(y, x, 16)
    increment(gpu, out, y, threads=3)
    assert read(gpu, out) == [8, 8, 8, -1]
    increment(gpu, out, y)
    assert "never written" in fault(gpu)


def test_unwriting_takes_effect_in_stream_order():
    gpu = Gpu()
    x, out = filled(gpu), gpu.allocate(16)
    increment(gpu, out, x)
    gpu.unwrite(x + 8, 8, 0)
    increment(gpu, out, x, threads=2)
    assert read(gpu, x) == [10, 20, -1, -1]
    increment(gpu, out, x)
    assert "never written" in fault(gpu)


def test_a_fault_surfaces_at_the_synchronise_and_leaves_the_gpu_usable():
    gpu = Gpu()
    x, out = filled(gpu), gpu.allocate(16)
    increment(gpu, out, x, threads=5)
    with pytest.raises(SimulatorError, match=r"out of bounds.*'x'"):
        gpu.synchronize(0)
    increment(gpu, out, x)
    assert read(gpu, out) == [11, 21, 31, 41]


def test_a_copy_that_overruns_is_refused_at_once():
    gpu = Gpu()
    x, y = gpu.allocate(16), gpu.allocate(32)
    for arguments in [(x, y, 17), (y, x + 4, 16), (x, 0, 4), (x, y, -1)]:
        with pytest.raises(SimulatorError, match="a copy"):
            gpu.copy(*arguments)
    assert gpu.pending == 0


def test_memory_is_limited():
    gpu = Gpu(memory_bytes=1000)
    x = gpu.allocate(600)
    with pytest.raises(ExhaustedError, match="400 of 1000 are free"):
        gpu.allocate(401)
    gpu.free(x, 0)
    gpu.allocate(1000, 0)
    assert gpu.used_bytes == 1000


def test_only_the_start_of_a_live_allocation_can_be_freed():
    gpu = Gpu()
    x, y, mapped = gpu.allocate(16), gpu.allocate(16), gpu.allocate_mapped(16)
    gpu.free(y, 0)
    assert (gpu.find(x + 15).address, gpu.find(x + 16), gpu.find(y)) == (x, None, None)
    for address in (x + 4, y, mapped, VALUES.ctypes.data):
        with pytest.raises(StaleHandleError):
            gpu.free(address)


@pytest.mark.parametrize("stream", [None, 0])
def test_a_free_follows_earlier_work_and_a_later_use_is_caught(stream):
    gpu = Gpu()
    x, out = filled(gpu), gpu.allocate(16)
    increment(gpu, out, x)
    gpu.free(x, stream)
    assert read(gpu, out) == [11, 21, 31, 41]
    assert x not in [filled(gpu) for _ in range(5)]
    increment(gpu, out, x)
    assert "uses 'x'" in fault(gpu)
    gpu.copy(out, x, 16)
    assert "after it was freed" in fault(gpu)


def test_freeing_before_the_join_faults_in_some_orders():
    def run(seed, join):
        gpu = Gpu(seed)
        x, side, event = filled(gpu), gpu.create_stream(), gpu.create_event()
        gpu.fill(x, b"\0", 16, side)
        gpu.record(event, side)
        if join:
            gpu.wait(0, event)
        gpu.free(x, 0)
        return "after it was freed" in fault(gpu)

    assert {run(seed, join=False) for seed in range(20)} == {False, True}
    assert {run(seed, join=True) for seed in range(20)} == {False}


def test_another_stream_must_wait_for_an_allocation():
    def run(seed):
        gpu = Gpu(seed)
        gpu.fill(gpu.allocate(16, 0), b"\0", 16, gpu.create_stream())
        return "before it was allocated" in fault(gpu)

    assert {run(seed) for seed in range(20)} == {False, True}


def test_concurrent_calls_need_separate_arenas():
    def run(seed, share):
        gpu, results = Gpu(seed), np.zeros(2, np.uint8)
        arenas = gpu.allocate(1), gpu.allocate(1)
        for call in range(2):
            stream, arena = gpu.create_stream(), arenas[0 if share else call]
            gpu.fill(arena, bytes([call + 1]), 1, stream)
            gpu.copy(results.ctypes.data + call, arena, 1, stream)
        gpu.synchronize_all()
        return tuple(results)

    assert {run(seed, share=True) for seed in range(60)} == {(1, 2), (1, 1), (2, 2)}
    assert {run(seed, share=False) for seed in range(60)} == {(1, 2)}


def test_kernels_read_and_write_mapped_memory():
    gpu = Gpu()
    increment(gpu, flag := gpu.allocate_mapped(16), flag)
    assert read(gpu, flag) == [1] * 4
    gpu.free_mapped(flag)
    increment(gpu, flag, flag)
    assert "after it was freed" in fault(gpu)


def test_regions_are_all_that_a_kernel_may_touch():
    gpu, out = Gpu(), np.zeros(4, np.int32)
    x, address = filled(gpu), out.ctypes.data
    for x_bytes, written, expected in [
        (12, True, "is out of bounds"),
        (20, True, "which has 16"),
        (16, False, "read-only"),
    ]:
        regions = [("out", address, 16, written), ("x", x, x_bytes, False)]
        increment(gpu, address, x, regions=regions)
        assert expected in fault(gpu)
    increment(gpu, address, x, regions=[("out", address, 16, True), ("x", x, 16, False)])
    assert not fault(gpu)
    assert out.tolist() == [11, 21, 31, 41]


def test_tracked_memory_is_unwritten_until_written_or_forgotten():
    gpu, array = Gpu(), np.zeros(4, np.int32)
    x, out, address = filled(gpu), gpu.allocate(16), array.ctypes.data

    def is_written(start):
        regions = [("out", out, 16, True), ("array", address + start, 8, False)]
        increment(gpu, out, address + start, threads=2, regions=regions)
        return "never written" not in fault(gpu)

    gpu.track(address, 16, array)
    increment(gpu, address + 8, x, threads=2)
    assert (is_written(0), is_written(8)) == (False, True)
    gpu.track(address, 16, array)
    assert not is_written(8)
    gpu.forget(address)
    assert is_written(0)


def test_work_on_memory_whose_owner_has_died_faults():
    gpu, array = Gpu(), np.zeros(4, np.int32)
    owner, address = array[:], array.ctypes.data
    gpu.track(address, 16, owner)
    increment(gpu, address, filled(gpu))
    del owner
    assert "after it was freed" in fault(gpu)
    assert gpu.find(address) is None
    assert not array.any()


def test_a_graph_freezes_addresses_and_allocates_anew_at_each_launch():
    gpu = Gpu()
    x, stream = filled(gpu), gpu.create_stream()
    gpu.begin_capture(stream)
    temporary = gpu.allocate(16, stream)
    increment(gpu, temporary, x, stream)
    increment(gpu, x, temporary, stream)
    gpu.free(temporary, stream)
    with pytest.raises(CaptureError, match="no capture allocated"):
        gpu.free(x, stream)
    graph = gpu.end_capture(stream)
    for _ in range(3):
        gpu.launch_graph(graph, stream)
    assert read(gpu, x, stream) == [16, 26, 36, 46]
    gpu.destroy_graph(graph)
    gc.collect()
    assert (gpu.find(temporary), gpu.used_bytes) == (None, 16)


def test_a_graph_that_outlives_its_memory_faults():
    gpu = Gpu()
    x, stream = filled(gpu), gpu.create_stream()
    gpu.begin_capture(stream)
    increment(gpu, x, x, stream)
    graph = gpu.end_capture(stream)
    gpu.free(x)
    gpu.launch_graph(graph, stream)
    assert "after it was freed" in fault(gpu)
