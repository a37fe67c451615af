"""What only the CPU has: vectors of any width, masks, gathers, shuffles and claimed blocks."""

import ctypes
import mmap
import random
import re
from functools import partial

import numpy as np
import pytest

from fuser.codegen import emit_llvm
from fuser.errors import InternalError
from fuser.lower.kernel import For
from fuser.runtime.cpu.llvm import assembly, cpu_target, host_target
from fuser.symbolic import (
    TRUE,
    ZERO,
    DataType,
    Op,
    apply,
    cast,
    const,
    lane,
    load,
    loop,
    node,
    pack,
    shuffle,
    splat,
    store,
    var,
    where,
)
from tests.codegen.machines import DTYPES, Launch, assert_same, hardware, reduction, run_llvm

Bool, Float, Int32 = DataType.Bool, DataType.Float, DataType.Int32
X86 = "x86_64-unknown-linux-gnu"
AVX2, AVX512 = cpu_target("x86-64-v3", triple=X86), cpu_target("x86-64-v4", triple=X86)
BASELINE = cpu_target("x86-64", triple=X86)
NEON = cpu_target("generic", triple="aarch64-unknown-linux-gnu")


def iota(lanes):
    return pack(*map(const, range(lanes)))


def mnemonics(kernel, target):
    return re.findall(r"^\t([a-z]\w*)", assembly(emit_llvm(kernel, target), target), re.MULTILINE)


@pytest.mark.parametrize("threads", [1, 4, 7])
def test_every_block_runs_exactly_once(threads):
    launch = Launch(partial(run_llvm, threads=threads))
    counts, block = launch.input(np.zeros(1010), Int32), hardware("blockIdx.x", 1000)
    launch.run([store(counts, block, load(counts, block, TRUE) + 1, TRUE)], blocks=1000)
    assert launch[counts].tolist() == [1] * 1000 + [0] * 10


@pytest.mark.parametrize("lanes", [3, 16, 31, 64])
def test_masked_accesses_stop_at_the_end_of_a_page(lanes):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    pages[:] = np.arange(pages.size) % 3 == 0
    second = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(second, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    launch, n, body, pairs = Launch(run_llvm), var("n"), [], []
    mask, valid = iota(lanes) < splat(n, lanes), lanes - 2
    for dtype in (Bool, DataType.BFloat16, Float, DataType.Int):
        x, whole, part = (launch.output(lanes, dtype) for _ in range(3))
        launch.arrays[x] = pages[: mmap.PAGESIZE].view(dtype.numpy)[-valid:]
        value = load(x, ZERO, mask, lanes)
        body += [store(whole, ZERO, value, TRUE), store(part, ZERO, value, mask)]
        pairs += [(x, whole, 0), (x, part, 77)]
    launch.run(body, {n: valid})
    for x, out, rest in pairs:
        assert_same(launch[out], np.append(launch[x], np.full(2, rest).astype(x.dtype.numpy)))


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("lanes", [3, 8])
def test_gathers_and_scatters(lanes, bits):
    launch, flag, body, checks = Launch(run_llvm), var("flag", Bool), [], []
    offsets, data = iota(lanes) * 2, np.arange(2 * lanes) % 5
    gates = [(TRUE, np.full(lanes, True)), (flag, np.full(lanes, False))]
    gates.append((offsets.ne(2), np.arange(lanes) != 1))
    for dtype in (Bool, DataType.Int16, Float, DataType.Double):
        x = launch.input(data, dtype)
        for gate, is_open in gates:
            dense, sparse = launch.output(lanes, dtype), launch.output(2 * lanes, dtype)
            body.append(store(dense, ZERO, load(x, offsets, gate, lanes), TRUE))
            body.append(store(sparse, offsets, load(x, const(1), TRUE, lanes), gate))
            scattered = np.full(2 * lanes, 77)
            scattered[::2] = np.where(is_open, data[1 : lanes + 1], 77)
            checks += [(dense, np.where(is_open, data[::2], 0)), (sparse, scattered)]
    launch.run(body, {flag: False}, index_bits=bits)
    for out, expected in checks:
        assert_same(launch[out], expected.astype(out.dtype.numpy))


def test_random_shuffles_of_any_widths():
    rng, launch, body, checks = random.Random(0), Launch(run_llvm), [], []
    for _ in range(40):
        dtype = rng.choice(DTYPES)
        widths = [rng.choice([1, 2, 3, 4, 4, 8]) for _ in range(rng.randint(1, 4))]
        data = np.array([rng.randrange(2 if dtype is Bool else 99) for _ in range(sum(widths))])
        x = launch.input(data, dtype)
        vectors = [load(x, const(sum(widths[:i])), TRUE, n) for i, n in enumerate(widths)]
        picks = rng.choices(range(len(data)), k=rng.choice([1, 2, 5, 16]))
        out = launch.output(len(picks), dtype)
        body.append(store(out, ZERO, shuffle(vectors, picks), TRUE))
        checks.append((out, data[picks].astype(dtype.numpy)))
    launch.run(body)
    for out, expected in checks:
        assert_same(launch[out], expected)


def everything(launch):
    """Column sums, a pack of their lanes, a select on one Bool, and prefetches."""
    x, out = launch.input(np.arange(12), Float), launch.output(3, Float)
    k, flag = loop("k", 4), var("flag", Bool)
    sums = reduction(Op.ADD, 0, load(x, k * 3, TRUE, 3), k)
    turned = pack(lane(sums, 2), const(5, Float), lane(sums, 0))
    ahead = node(Op.PREFETCH, DataType.Null, (x, k * (1 << 40)), True)
    return out, [For(k, (ahead,)), store(out, ZERO, where(flag, turned, sums), TRUE)], flag


def test_vector_accumulators_packs_and_prefetches():
    launch = Launch(run_llvm)
    out, body, flag = everything(launch)
    launch.run(body, {flag: True})
    assert launch[out].tolist() == [26, 5, 18]


@pytest.mark.parametrize(
    ("target", "prefetch"), [(BASELINE, "prefetch"), (AVX2, "prefetch"), (NEON, "prfm")]
)
def test_other_machines_compile_it_too(target, prefetch):
    launch = Launch(None)
    out, body, flag = everything(launch)
    mask = iota(3) < splat(cast(flag, DataType.Index), 3)
    body.append(store(out, iota(3) * 2, load(out, ZERO, mask, 3), mask))
    assert any(x.startswith(prefetch) for x in mnemonics(launch.kernel(body, [flag]), target))


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=lambda target: target.name)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: apply(Op.MIN, x, y),
        lambda x, y: apply(Op.MAX, x, x.like(0)),
        lambda x, y: apply(Op.ROUND, x),
        lambda x, y: cast(x, Int32),
        lambda x, y: cast(x, DataType.Int8),
        lambda x, y: cast(x, DataType.UInt8),
        lambda x, y: cast(x, DataType.Half),
    ],
)
def test_vector_ops_are_not_run_lane_by_lane(target, function):
    launch, lanes = Launch(None), target.vector_bytes // 4
    x, y = (load(launch.output(lanes, Float), ZERO, TRUE, lanes) for _ in range(2))
    value = function(x, y)
    kernel = launch.kernel([store(launch.output(lanes, value.dtype), ZERO, value, TRUE)])
    text = assembly(emit_llvm(kernel, target), target)
    scalar = (
        r"\tv?(cvttss2si|minss|maxss|ucomiss|roundss|pinsr.)"
        r"|\tf(cvt|min|max|cmp|rint)\w*\t[swh]"
    )
    assert re.search(r"mm\d|v\d+\.4s", text)
    assert not re.search(scalar, text)


@pytest.mark.parametrize(
    ("dtype", "target"), [(DataType.BFloat16, host_target()), (DataType.Half, BASELINE)]
)
def test_a_cast_that_would_call_a_missing_function_is_refused(dtype, target):
    launch = Launch(None)
    x, out = launch.input([1], Float), launch.output(1, dtype)
    kernel = launch.kernel([store(out, ZERO, cast(load(x, ZERO, TRUE), dtype), TRUE)])
    with pytest.raises(InternalError, match="lowering must"):
        emit_llvm(kernel, target)


def test_shuffles_of_which_only_the_first_lanes_are_used():
    """Chains of shuffles and choices, of which only the first lanes count in the end."""
    rng, launch, body, checks = random.Random(0), Launch(run_llvm), [], []
    for _ in range(100):
        dtype = rng.choice([x for x in DTYPES if x is not Bool and not x.is_reduced])
        lanes = rng.choice([32, 64, 64, 64, 128]) // dtype.itemsize
        data = np.array(rng.sample(range(1, 128), 127) * 3)[: 2 * lanes]
        x, expected = launch.input(data, dtype), data[:lanes]
        value, other = (load(x, const(at), TRUE, lanes) for at in (0, lanes))
        for _ in range(rng.choice([1, 1, 2, 3])):
            grain = max(1, rng.choice([4, 8, 8, 8, 16]) // dtype.itemsize)
            reach, groups = rng.choice([1, 1, 2]) * lanes // grain, lanes // grain
            near = max(1, 16 // dtype.itemsize // grain)
            firsts = [rng.randrange(near if at < near else reach) for at in range(groups)]
            picks = [first * grain + at for first in firsts for at in range(grain)]
            value, expected = shuffle([value, other], picks), np.r_[expected, data[lanes:]][picks]
        value = where(other > other.like(0), value, value.like(0))
        used = np.arange(lanes) < rng.choice([16, 16, 32]) // dtype.itemsize
        value = where(pack(*(const(bool(y), Bool) for y in used)), value, value.like(1))
        out = launch.output(lanes, dtype)
        body.append(store(out, ZERO, value, TRUE))
        checks.append((out, np.where(used, expected, 1).astype(dtype.numpy)))
    launch.run(body)
    for out, expected in checks:
        assert_same(launch[out], expected)
