import ml_dtypes
import numpy as np
import pytest
import torch

from fuser.errors import DeviceError, InputError
from fuser.ir import Fusion
from fuser.runtime import Program, SimDevice, describe
from fuser.symbolic import DataType, var
from tests.runtime.handmade import axpy, compiled, tensor, without_kernels

AT = var("at", DataType.Int32)


def one_thread(parameters, body, fusion, reads):
    source = f'extern "C" __global__ void kernel({parameters}) {{ {body} }}'
    scalars = fusion.inputs[len(reads) :]
    kernel = compiled(SimDevice(), source, reads, fusion.outputs, scalars)
    return Program(fusion, [kernel], [], SimDevice(), "")


def test_the_binary_and_the_counts_of_the_last_launch_are_kept():
    program, x = axpy("sim"), np.ones(100, np.float32)
    executable = program.kernels[0].executable
    assert executable.counts is None
    assert ".target sm_90" in executable.binary.ptx
    program(x, x.copy(), 1.0)
    program(x[:70], x[:70].copy(), 1.0)
    ranges = executable.counts.ranges
    assert (ranges["T0"].bytes_loaded, ranges["T2"].bytes_stored) == (280, 280)


def test_scalars_arrive_in_their_own_c_types():
    types = {
        DataType.Bool: ("bool", True, 1),
        DataType.Int8: ("signed char", -3, -3),
        DataType.Half: ("unsigned short", 1.5, 0x3E00),
        DataType.Index: ("long long", 1 << 40, 1 << 40),
        DataType.BFloat16: ("unsigned short", ml_dtypes.bfloat16(1.5), 0x3FC0),
        DataType.Int32: ("int", -7, -7),
        DataType.Float: ("float", 1e300, np.inf),
        DataType.Double: ("double", 0.1, 0.1),
    }
    spellings, given, expected = zip(*types.values())
    fusion = Fusion()
    fusion.inputs = [var(dtype.name, dtype) for dtype in types]
    fusion.outputs = [tensor(fusion, [len(types)], DataType.Double)]
    parameters = "".join(f", {spelling} a{i}" for i, spelling in enumerate(spellings))
    body = "".join(f"out[{i}] = a{i};" for i in range(len(types)))
    (out,) = one_thread(f"double* out{parameters}", body, fusion, [])(*given)
    assert out.tolist() == list(expected)


def test_a_kernel_reaches_exactly_the_span_of_a_view():
    fusion = Fusion()
    x = tensor(fusion, [3, 2], strides=[-10, 2])
    fusion.inputs, fusion.outputs = [x, AT], [tensor(fusion, [])]
    program = one_thread("const float* x, float* out, int at", "*out = x[at];", fusion, [x])
    view = np.arange(100, dtype=np.float32).reshape(10, 10)[5:2:-1, 3:7:2]
    assert [program(view, at)[0] for at in (-20, 0, 2)] == [33, 53, 55]
    for at in (-21, 3):
        with pytest.raises(DeviceError, match=r"out of bounds.*T0"):
            program(view, at)


def test_inputs_are_read_only():
    fusion, array = Fusion(), np.ones(1, np.float32)
    fusion.inputs = [tensor(fusion, [1])]
    with pytest.raises(DeviceError, match="read-only"):
        one_thread("float* x", "*x = 0;", fusion, fusion.inputs)(array)
    assert array[0] == 1


@pytest.mark.parametrize(("alignment", "offset", "needed"), [(16, 4, 16), (1, 2, 4)])
def test_a_misaligned_input_is_refused_unless_it_is_empty(alignment, offset, needed):
    fusion = Fusion()
    fusion.inputs = [tensor(fusion, [var("length")], alignment=alignment)]
    raw = torch.zeros(64, dtype=torch.uint8).numpy()
    shifted = raw[offset : offset + 16].view(np.float32)
    program = without_kernels(fusion, "sim")
    assert program(raw.view(np.float32)) == program(shifted[:0]) == []
    assert without_kernels(fusion, "cpu")(shifted) == []
    assert program.try_call([shifted]) is None
    with pytest.raises(InputError, match=f"argument 0 .* multiple of {needed} bytes"):
        program(shifted)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("length", [3, 100_000])
def test_unwritten_elements_show_even_in_a_reused_block(wrap, length):
    fusion = Fusion()
    fusion.inputs = [tensor(fusion, [1])]
    fusion.outputs = [tensor(fusion, [length], x) for x in (DataType.Half, DataType.Int32)]
    program = without_kernels(fusion, "sim")
    for _ in range(2):
        halves, integers = program(wrap(np.ones(1, np.float32)))
        assert (halves != halves).all()
        assert (integers < -(10**9)).all()
        halves[:] = integers[:] = 0
        del halves, integers


def two_kernels(first, second):
    """The first may fill a temporary `t`, and the second makes `y` from it."""
    fusion = Fusion()
    temporary, out = tensor(fusion, [2]), tensor(fusion, [1])
    fusion.outputs = [out]
    head = 'extern "C" __global__ void kernel'
    sources = f"{head}(float* t) {{ {first} }}", f"{head}(float* t, float* y) {{\n{second}\n}}"
    kernels = [
        compiled(SimDevice(), sources[0], [], [temporary]),
        compiled(SimDevice(), sources[1], [temporary], [out]),
    ]
    return Program(fusion, kernels, [temporary], SimDevice(), "")


def test_a_later_kernel_may_read_only_what_was_written_of_a_temporary():
    assert two_kernels("t[0] = 3;", "*y = t[0];")()[0] == 3
    with pytest.raises(DeviceError, match=r"(?s)never written.*source line 2: \*y = t\[1\];"):
        two_kernels("t[0] = 3;", "*y = t[1];")()


def test_a_fresh_output_cannot_be_read_before_it_is_written():
    with pytest.raises(DeviceError, match="never written"):
        two_kernels("t[0] = 3;", "*y += t[0];")()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_unwritten_bytes_are_tracked_only_during_a_call(wrap):
    fusion, x = Fusion(), wrap(np.ones(4, np.float32))
    fusion.inputs, fusion.outputs = [tensor(fusion, [4])], [tensor(fusion, [4])]
    (unfilled,) = without_kernels(fusion, "sim")(x)
    assert SimDevice().driver.gpu.find(describe(unfilled).address) is None
    unfilled[:] = 2
    assert axpy("sim")(unfilled, x, 3.0)[0].tolist() == [7] * 4
