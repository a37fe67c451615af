import subprocess
import sys

import numpy as np
import pytest
import torch

import fuser
from fuser import DataType, FusionDefinition, compute_tensor_descriptor
from fuser.errors import DefinitionError, InputError
from fuser.symbolic import const, simplify
from tests.frontend.interpreting import assert_close, interpret, noise
from tests.ops.building import numbered


def negation(*args, **keywords):
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor(*args, **keywords))
    return fd


def sum_of_two(first, second):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor(first) + fd.define_tensor(second))
    return fd


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "stride_order"),
    [
        ([], [], [], []),
        ([2, 3, 4], [12, 4, 1], [True, True, True], [2, 1, 0]),
        ([2, 3, 4, 5], [60, 1, 15, 3], [True, True, True, True], [3, 0, 2, 1]),
        ([3, 4], [1, 6], [False, True], [0, 1]),
        ([3, 4], [8, 2], [True, False], [1, 0]),
        ([3, 1, 4], [4, 4, 1], [True, None, True], [2, 1, 0]),
        ([3, 5, 4], [1, 0, 3], [True, None, True], [0, 1, 2]),
    ],
)
def test_tensor_descriptors(sizes, strides, contiguity, stride_order):
    assert compute_tensor_descriptor(sizes, strides) == (contiguity, stride_order)
    x = noise(200).as_strided(sizes, strides)
    shape = [1 if size == 1 else -1 for size in sizes]
    for fd in (
        negation(sizes=sizes, strides=strides),
        negation(sizes, strides),
        negation(shape, contiguity, stride_order=stride_order),
        negation(symbolic_sizes=shape, contiguity=False, dtype=DataType.Float),
    ):
        assert_close(interpret(fd, x), [-x])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shape": [-2]}, "-1 for any size"),
        ({"shape": [2, 3], "contiguity": [True]}, "one for each axis"),
        ({"shape": [2, 3], "stride_order": [1, -1]}, "repeats"),
        ({"shape": [2], "is_cpu": True}, "zero-dim"),
        ({"sizes": [2], "strides": [-1]}, "negative"),
        ({"shape": [2], "dtype": DataType.Null}, "Null"),
    ],
)
def test_bad_declarations(keywords, message):
    with pytest.raises(DefinitionError, match=message):
        negation(**keywords)


@pytest.mark.parametrize(
    ("declaration", "inputs", "message"),
    [
        (([-1],), [], "takes 1 inputs, but was given 0"),
        (([-1],), [numbered(3, dtype=np.float64)], "argument 0 must have dtype Float"),
        (([-1],), [numbered(3, 1)], "must have 1 axes"),
        (([4],), [numbered(3)], r"must have shape \[4\]"),
        (([1],), [numbered(3)], r"must have shape \[1\]"),
        (([-1, -1], True), [numbered(3, 4).T], "axis 1 is declared contiguous"),
        (([-1, -1], [True, False]), [numbered(3, 4)[:, :3]], "axis 0 is declared contiguous"),
        (([-1, -1], [None, True]), [numbered(3, 4)], "axis 0 is declared expanded"),
    ],
)
def test_inputs_are_checked_and_never_converted(declaration, inputs, message):
    with pytest.raises(InputError, match=message):
        negation(*declaration).execute(inputs)


def test_inputs_of_the_wrong_kind_are_type_errors():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * fd.define_scalar(DataType.Int32))
    x = numbered(3)
    for inputs in ([2.0, 2], [x, x], [x, 2.5], [x, "2"], x):
        with pytest.raises(TypeError):
            fd.execute(inputs)
    with pytest.raises(InputError, match="Int32 cannot hold"):
        fd.execute([x, 2**31])


def test_strides_of_empty_tensors_and_of_unit_axes_are_not_checked():
    fd = negation([-1, -1], True)
    for x in (numbered(4, 6)[:0, ::2], numbered(4, 6)[:1, :3], numbered(1, 6).T):
        assert_close(interpret(fd, x), [-x])


def test_an_example_keeps_size_one_and_frees_the_others_unless_static():
    with FusionDefinition() as fd:
        fd.add_output(fd.from_pytorch(noise(3, 1)) + fd.from_pytorch(noise(4), static_sizes=True))
    a, b = noise(7, 1), noise(4)
    assert_close(interpret(fd, a, b), [a + b])
    with pytest.raises(InputError, match="argument 1"):
        fd.bind([a, noise(5)])


def test_an_axis_of_any_size_does_not_stretch_when_it_is_one():
    one, five = numbered(1), numbered(5)
    assert_close(interpret(sum_of_two([1], [-1]), one, five), [one + five])
    assert_close(interpret(sum_of_two([-1], [-1]), one, one), [one + one])
    for other in (one, numbered(4)):
        with pytest.raises(InputError, match="disagree on axis 0"):
            sum_of_two([-1], [-1]).bind([other, five])


@pytest.mark.parametrize("length", [1, 4])
def test_an_axis_sliced_to_one_at_run_time_stretches(length):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([5])
        fd.add_output(fd.ops.slice(x, [0], [fd.define_scalar(DataType.Int)]) + y)
    a, b = numbered(length), numbered(5)
    assert_close(interpret(fd, a, b, 1), [a[:1] + b])


def test_manual_padding_with_a_batch_that_turns_out_to_be_one():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3])
        pieces = [fd.ops.pad(x, [0, 3]), fd.ops.pad(-x, [3, 0])]
        fd.add_output(fd.ops.cat(pieces, 1, manual_padding=True))
    a = numbered(1, 3)
    assert_close(interpret(fd, a), [np.concatenate([a, -a], 1)])


@pytest.mark.parametrize(("start", "end"), [(-3, -1), (4, 2), (-99, 99)])
def test_run_time_bounds_wrap_and_clamp(start, end):
    with FusionDefinition() as fd:
        x, (low, high) = fd.define_tensor([-1]), fd.define_vector(2)
        fd.add_output(fd.ops.slice(x, [low], [high]))
        fd.add_output(fd.ops.slice(x, [x.size(0) - 9], x.shape()))
    a = numbered(7)
    assert_close(interpret(fd, a, start, end), [a[start:end], a[-2:]])
    assert fd.bind([a, [start, end]]).sizes.guards


def test_sizes_are_scalars():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=DataType.Float)
        shape = fd.ops.shape(x)
        assert (x.ndim, shape.size, x.dtype(), x.is_tensor()) == (2, 2, DataType.Float, True)
        halves = fd.define_vector([shape[0] * 2, x.size(-1) / 2])
        fd.add_output(fd.ops.reshape(x, halves) / fd.ops.size(x, 0))
    for a in (numbered(3, 4), numbered(5, 2)):
        assert_close(interpret(fd, a), [a.reshape(len(a) * 2, -1) / len(a)])


def test_operators_are_nvfusers():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=DataType.Int)
        for result in (x / 2, x % 3, 7 - x, abs(x) ** 2, (x << 1) ^ 5, x >= 2, np.int64(2) * x):
            fd.add_output(result)
        with pytest.raises(TypeError, match="no value"):
            bool(x > 0)
    a = np.array([-7, 2, 7])
    expected = [
        np.array([-3, 1, 3]),
        np.array([-1, 2, 1]),
        7 - a,
        a * a,
        (a << 1) ^ 5,
        a >= 2,
        2 * a,
    ]
    assert_close(interpret(fd, a), expected)


def test_scalars_default_to_the_widest_type_of_their_kind():
    with FusionDefinition() as fd:
        made = [*map(fd.define_constant, (True, 1, 1.0)), fd.define_scalar()]
        made += [fd.define_scalar(1, DataType.Float), fd.define_scalar(None, dtype=DataType.Bool)]
    assert [x.dtype().name for x in made] == ["Bool", "Int", "Double", "Double", "Float", "Bool"]
    assert len(fd.fusion.inputs) == 2


def test_a_subclass_is_defined_on_first_use():
    class Tiled(FusionDefinition):
        def definition(self):
            shape = [2, 3]
            x = self.define_tensor([3])
            self.add_output(self.ops.broadcast_in_dim(x, output_shape=shape, broadcast_dims=[1]))
            shape[0] = 5  # too late to matter

    fd, a = Tiled(), numbered(3)
    for _ in range(2):
        assert_close(interpret(fd, a), [np.tile(a, (2, 1))])


def test_misuse_of_a_definition():
    with FusionDefinition() as other:
        foreign = other.define_tensor([3])
    with pytest.raises(DefinitionError, match="no outputs"):
        other.execute([numbered(3)])
    with pytest.raises(DefinitionError, match="not being defined"):
        other.add_output(foreign)
    with FusionDefinition() as fd:
        x = fd.define_tensor([3])
        with pytest.raises(DefinitionError, match="another FusionDefinition"):
            fd.ops.add(x, foreign)
        with pytest.raises(DefinitionError, match="leave out stride_order"):
            fd.add_output(-x, alias_input=x, stride_order=[0])
        with pytest.raises(TypeError, match="takes a tensor"):
            fd.add_output(fd.define_scalar(1.0))
        with pytest.raises(DefinitionError, match="disagree"):
            fd.ops.add(x, fd.define_tensor([4]))
        with pytest.raises(DefinitionError, match="still open"):
            fd.execute([])


def test_a_definition_that_raised_does_not_run():
    with pytest.raises(DefinitionError), FusionDefinition() as fd:
        x = fd.define_tensor([3])
        fd.add_output(x)
        fd.add_output(fd.ops.squeeze(x, [0]))
    with pytest.raises(DefinitionError, match="cut this FusionDefinition short"):
        fd.execute([numbered(3)])


def test_binding_reads_the_layout_from_the_array():
    base = torch.zeros(6, 8).numpy()  # PyTorch aligns to 64 bytes
    (x,) = negation([-1, -1]).bind([base.T[2:, ::-1]]).inputs
    assert (x.layout.order, x.layout.strides) == ((1, 0), (const(1), const(-8)))
    assert x.layout.alignment == 8


def test_symbolic_axes_share_a_symbol_and_carry_their_strides():
    fd = sum_of_two([-1, -1, 4], [-1, 4])
    fusion = fd.bind([numbered(3, 5, 4), numbered(5, 4)], symbolic_axes=[(0, 1), (1, -2)])
    (n,) = fusion.sizes.examples
    assert fusion.inputs[0].layout.strides == (simplify(n * 4), const(4), const(1))
    assert fusion.outputs[0].shape == (const(3), n, const(4))
    assert not fusion.sizes.guards
    for axes, message in (([(0, 2)], "declare it as -1"), ([(2, 0)], "does not exist")):
        with pytest.raises(InputError, match=message):
            fd.bind([numbered(3, 5, 4), numbered(5, 4)], axes)


def test_execute_compiles_once_for_each_layout():
    fd, before = negation([-1, -1]), fuser.cache_info().compiles
    a = numbered(4, 6)
    for x in (a, a.T, a + 1, a[::-1, ::2], a.T):
        assert_close(fd.execute([x]), [-x])
    assert fuser.cache_info().compiles == before + 3


def test_execute_takes_a_vector_singly_or_as_a_list_and_follows_its_values():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.reshape(x, fd.define_vector(2)), [0, 1])
    a = noise(12)
    for arguments, shape in (([3, 4], (3, 4)), ([[-1, 6]], (2, 6))):
        (result,) = fd.execute([a, *arguments])
        assert torch.equal(result, a.view(shape))
        assert result.T.is_contiguous()


def test_fuser_does_not_import_torch():
    script = "import sys, fuser; fuser.jit, fuser.cat; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
