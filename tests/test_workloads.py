"""The benchmark's workloads: right on both devices, and compiled as they should be."""

import re
from pathlib import Path

import pytest
import torch

from fuser.runtime import CpuDevice, cpu_target
from tools.bench import varying_axes
from tools.workloads import WORKLOADS

LARGE = [name for name in WORKLOADS if not name.startswith("decode")]
POINTWISE = ["rope_llama3", "rope_packed_partial", "rope_interleaved", "swiglu", "bias_gelu"]
IMAGES = ["shifted_windows", "batch_norm_7x7", "image_to_planes"]  # a row is a whole image
COLUMN_SUMS = ["layer_norm_backward", "bias_gradient"]  # a second kernel adds partial results


def shifted(x):
    """The same values, one element past an aligned address."""
    return torch.empty(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape).copy_(x)


def strided(x):
    return torch.stack([x, x], -1)[..., 0]


def with_gaps(x):
    return torch.nn.functional.pad(x, (0, 3))[..., :-3]


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.parametrize("layout", [torch.clone, shifted, strided, with_gaps, transposed])
@pytest.mark.parametrize("name", [*POINTWISE, "qk_norm_rope"])
def test_one_kernel_is_right_at_an_odd_size_from_any_layout(name, layout, device):
    workload = WORKLOADS[name](7)
    inputs = [layout(x) for x in workload.inputs]

    program = workload.define(inputs).compile(inputs, device)

    assert len(program.kernels) == 1
    workload.check(program(*inputs))


@pytest.mark.parametrize("layout", [shifted, strided, with_gaps, transposed])
def test_row_and_column_sums_are_right_from_any_layout(layout, device):
    workload = WORKLOADS["layer_norm_backward"](7)
    inputs = [layout(x) for x in workload.inputs]
    workload.check(workload.define(inputs).execute(inputs, device=device))


@pytest.mark.parametrize("rows", [1, 133])
@pytest.mark.parametrize("name", LARGE)
def test_one_row_and_many_blocks(name, rows, device):
    workload = WORKLOADS[name](min(rows, 3) if name in IMAGES else rows)
    workload.check(workload.define().compile(workload.inputs, device)(*workload.inputs))


@pytest.mark.parametrize("name", LARGE)
def test_a_cpu_program_for_any_number_of_rows(name):
    few, more = WORKLOADS[name](3), WORKLOADS[name](7)
    axes = varying_axes(few.inputs, more.inputs)

    program = few.define().compile(few.inputs, "cpu", symbolic_axes=axes)

    more.check(program(*more.inputs))


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_is_one_kernel_at_its_benchmark_size(name):
    workload = WORKLOADS[name]()
    fd = workload.define()

    for device in ("cpu", "sim"):
        first, *rest = fd.compile(workload.inputs, device).kernels
        assert len(rest) == (name in COLUMN_SUMS)
        assert all(kernel.bytes_moved < first.bytes_moved / 10 for kernel in rest)
    assert (first.executable.binary.spill_bytes, first.executable.binary.stack_bytes) == (0, 0)
    workload.check(fd.compile(workload.inputs, "cpu")(*workload.inputs))


@pytest.mark.parametrize(
    "name", ["qk_norm_rope", "add_rms_norm", "layer_norm", "layer_norm_backward"]
)
def test_a_normalisation_reads_its_rows_once(name):
    workload = WORKLOADS[name](128)
    program = workload.define().compile(workload.inputs, "sim")

    program(*workload.inputs)

    assert (
        program.kernels[0].executable.counts.ranges["T0"].bytes_loaded == workload.inputs[0].nbytes
    )


@pytest.mark.parametrize("name", [*POINTWISE, "add_rms_norm", "layer_norm", "transpose_add"])
def test_cuda_kernels_move_128_bits_at_a_time_from_registers(name):
    workload = WORKLOADS[name]()

    (kernel,) = workload.define().compile(workload.inputs, "sim").kernels

    binary = kernel.executable.binary
    accesses = re.findall(r"(?:ld|st)\.global\S*", binary.ptx)
    assert {access[:2] for access in accesses} == {"ld", "st"}
    narrow = [x for x in accesses if not re.search(r"\.(v4\.[bfsu]32|v2\.[bfsu]64)$", x)]
    # The four pairs of one access need only four cosines and four sines.
    assert narrow == ["ld.global.nc.v2.u32"] * (2 if name == "rope_interleaved" else 0)
    assert (binary.spill_bytes, binary.stack_bytes) == (0, 0)
    assert kernel.ir.index_bits == 32


def test_rope_reads_each_query_and_key_once():
    workload = WORKLOADS["rope_llama3"](8)
    program = workload.define().compile(workload.inputs, "sim")

    program(*workload.inputs)

    ranges = program.kernels[0].executable.counts.ranges
    q, k, cos, sin = (x.nbytes for x in workload.inputs)
    assert (ranges["T0"].bytes_loaded, ranges["T1"].bytes_loaded) == (q, k)
    assert program.kernels[0].bytes_moved == 3 * q + k + cos + sin


@pytest.mark.parametrize("name", LARGE)
def test_avx2_kernels_are_vectorised_and_right(name):
    workload = WORKLOADS[name](5)

    program = workload.define().compile(workload.inputs, CpuDevice(cpu_target("x86-64-v3")))

    assert re.search(r"<(8|16|32) x float>", program.kernels[0].source)
    if "avx2" in Path("/proc/cpuinfo").read_text():
        workload.check(program(*workload.inputs))
