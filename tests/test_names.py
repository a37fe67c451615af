"""A name that a user gives stays text, in every language that fuser writes."""

import shutil

import numpy as np
import pytest
import torch

import fuser
from fuser import DataType, FusionDefinition, ops, pipeline
from fuser.idmodel import IdModel, fusion_to_dot
from fuser.ir import Fusion
from fuser.runtime import resolve_device
from fuser.symbolic import const, var
from tests.idmodel.test_dot import drawn_text

NAMES = [
    *('a"b', "a'b", "a\nb", "a\\", "*/ x /*", "// x", "; x", "# x", "{0} %s", "<b>&amp;", "a\0b"),
    *("né 名", "ﬁ²", "", " ", "0", "_", "__restrict__", "-", "a??/"),
    *("for", "lambda", "None", "define", "float4", "size_t", "dim3", "fused_add_mul", "min"),
    *("__CUDA_ARCH__", "args", "claim", "slot3", "call", "flag", "in0", "out0", "v1", "t1"),
]  # fmt: skip

X = np.arange(24, dtype=np.float32).reshape(3, 8)


def test_names_of_tensors_sizes_and_scalars(device):
    """Only someone who builds the IR itself can choose these."""
    fusion, rows = Fusion(), var("rows\"'\n", low=2)
    # A variable is known by its name, and the compiler's own stand-ins have numbers for theirs.
    scalars = [var(name.replace("0", "0x"), DataType.Float) for name in NAMES]
    fusion.sizes.examples[rows] = const(3)
    tensors = [ops.input(fusion, [rows, 8], DataType.Float) for _ in NAMES]
    fusion.inputs += scalars
    total = tensors[0]
    for tv, scalar, name in zip(tensors, scalars, NAMES):
        tv.name = name
        total = ops.add(fusion, total, ops.mul(fusion, tv, scalar))
    stored = ops.segment_set(fusion, total)
    result = ops.output(fusion, ops.neg(fusion, stored))
    stored.name, result.name = '"\n*/', "'\n\\"
    program = pipeline.compile_fusion(fusion, resolve_device(device))

    inputs = [X + at for at in range(len(NAMES))]
    expected = -X - sum(x * at for at, x in enumerate(inputs))
    np.testing.assert_array_equal(program(*inputs, *range(len(NAMES)))[0], expected)
    with pytest.raises(fuser.FuserError, match="must have dtype"):
        program(*(x.astype(int) for x in inputs), *range(len(NAMES)))
    if shutil.which("dot"):
        for dot in (fusion_to_dot(fusion), IdModel(fusion).to_dot("exact")):
            assert any("<b>&amp;" in text for text in drawn_text(dot) if text)
        assert device == "cpu" or drawn_text(program.stream_plan.to_dot())


def test_names_in_the_front_ends_reach_no_source(device):
    def sources(name):
        def function(arguments, **keywords):
            return {name: arguments[name] * keywords[name]}

        function.__name__ = function.__qualname__ = name
        jitted = fuser.jit(function, device=device)
        np.testing.assert_array_equal(jitted({name: X}, **{name: 2})[name], X * 2)

        with type(name, (FusionDefinition,), {})() as fd:
            fd.add_output(-fd.from_pytorch(X))
        for tv in fd.fusion.tvs:
            tv.name = name + tv.name
        programs = jitted.compile({name: X}, **{name: 2}), fd.compile([X], device)
        return [x.kernels[0].source for x in programs], fd.repro_script_for([X], device=device)

    assert sources("\"'\n*/ \\ <b>é{0}") == sources("plain")


def test_names_of_custom_ops_and_their_keywords():
    name, keyword = "t99", "t98"  # as the variables of a graph's function are named
    qualified = f"fuser_names::{name}"
    torch.library.define(qualified, f"(Tensor x, *, float {keyword}, str note) -> Tensor")
    torch.library.impl(
        qualified, "default", lambda x, **given: x * given[keyword] + len(given["note"])
    )
    torch.library.register_fake(qualified, lambda x, **given: torch.empty_like(x))

    def function(x):
        given = {keyword: 2.0, "note": "t97 '\"\n"}
        return getattr(torch.ops.fuser_names, name)(x + 1, **given).abs()

    x = torch.from_numpy(X)
    assert torch.equal(torch.compile(function, backend="fuser")(x), (x + 1) * 2 + 7)


def test_names_of_modules_and_functions_under_torch_compile():
    def halve(x):
        return x / 2

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = torch.nn.ParameterDict({x: torch.full([8], 2.0) for x in ["é x", "for"]})

        def forward(self, x):
            return halve(x * self.scales["é x"]) + self.scales["for"]

    halve.__name__, x = "1 ﬁ²'", torch.from_numpy(X)
    with torch.no_grad():
        assert torch.equal(torch.compile(Model(), backend="fuser")(x), x + 2)
