"""A schedule is a value: it can be read, changed and passed back, and choosing changes no IR."""

import dataclasses
import pickle
from dataclasses import replace

import numpy as np
import pytest

import fuser
from fuser import FusionDefinition, ParallelType, SchedulerType
from fuser.errors import ScheduleError
from fuser.scheduler import Cut, Params, analyze, choose
from fuser.scheduler.params import Loop, Merge, Split, Tiling
from fuser.target import H100, Target

AVX512 = Target("x86-64-v4", vector_bytes=64, processors=2, masked_bytes=1)
X = np.random.default_rng(0).standard_normal((37, 96)).astype(np.float32)


def centred(x):
    return x - x.max(axis=1, keepdims=True)


def definition():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(x - fd.ops.max(x, [1], keepdim=True))
    return fd


def chosen(device):
    return definition().compile([X], device).kernels[0].params


def by_rows(params, rows):
    """`rows` in each block, and every loop serial."""
    loops = (Loop(2, ParallelType.grid_x), Loop(3), Loop(1))
    (nest,) = params.nests
    plans = tuple(replace(x, together=Tiling((), (Loop(0),))) for x in nest.reductions)
    nest = replace(nest, tiling=Tiling((Split(0, rows),), loops), reductions=plans)
    return replace(params, nests=(nest,))


def test_parameters_are_a_frozen_value_that_explain_prints(device):
    program = definition().compile([X], device)
    params = program.kernels[0].params
    assert {params} == {pickle.loads(pickle.dumps(params)), chosen(device)}
    assert all(line in program.explain() for line in str(params).splitlines())
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.nests[0].tiling.loops = ()


def test_changed_parameters_are_followed_through_each_interface(device):
    params = by_rows(chosen(device), 5)
    jitted = fuser.jit(centred, device=device, params=params)
    for program in (jitted.compile(X), definition().compile([X], device, params=[params])):
        assert program.kernels[0].params == params
        assert program.kernels[0].ir.grid[0].arg == 8
    results = (
        jitted(X),
        *definition().execute([X], device=device, params=params),
        *definition().manual_execute([X], params, device=device),
    )
    for result in results:
        np.testing.assert_array_equal(result, centred(X))


def test_programs_are_not_shared_between_parameters(device):
    fd = definition()
    for rows in (5, 19, 5):
        fd.execute([X], device=device, params=by_rows(chosen(device), rows))
        assert f"split(0, {rows})" in fd.last_scheduled_fusion_ir()
    fd.execute([X], device=device)
    assert str(chosen(device)).splitlines()[-1] in fd.last_scheduled_fusion_ir()


def test_one_number_changes_the_block_of_every_loop(cuda_device):
    params = replace(chosen(cuda_device), block=(4, 2, 1))
    program = definition().compile([X], cuda_device, params=params)
    assert program.kernels[0].ir.block == (4, 2, 1)
    np.testing.assert_array_equal(program(X)[0], centred(X))


def test_each_kernel_takes_its_own_or_none(device):
    def function(x, y):
        return centred(x), y + 1

    first, second = (k.params for k in fuser.jit(function, device=device).compile(X, X[0]).kernels)
    for given in ([by_rows(first, 5)], [by_rows(first, 5), None]):
        program = fuser.jit(function, device=device, params=given).compile(X, X[0])
        assert [k.params for k in program.kernels] == [given[0], second]


def test_nvfusers_calls_compute_change_and_apply_them(device):
    with FusionDefinition() as fd:
        x = fd.from_pytorch(X)
        fd.add_output(x - fd.ops.max(x, [1], keepdim=True))
        kind = SchedulerType.inner_persistent
        params = fd.sched.compute_heuristics(fd.fusion, kind, [X], device=device)
        assert params == chosen(device)
        fd.sched.schedule(fd.fusion, kind, by_rows(params, 5))
    for given, rows in ((None, 5), (by_rows(params, 7), 7)):
        np.testing.assert_array_equal(fd.manual_execute([X], given, device=device)[0], centred(X))
        assert f"split(0, {rows})" in fd.last_scheduled_fusion_ir()


def test_a_subclass_is_told_the_parameters_for_its_device(device):
    class Changed(FusionDefinition):
        def definition(self):
            x = self.from_pytorch(X)
            self.add_output(x - self.ops.max(x, [1], keepdim=True))

        def schedule(self):
            self.seen = self.sched.compute_heuristics(SchedulerType.inner_persistent)
            self.sched.schedule(SchedulerType.inner_persistent, by_rows(self.seen, 5))

    fd = Changed()
    assert fd.compile([X], device).kernels[0].params == by_rows(chosen(device), 5)
    assert fd.seen == chosen(device)


def tiled(steps, *loops):
    def change(params):
        tiling = Tiling(tuple(steps), tuple(Loop(*x) for x in loops))
        return replace(params, nests=(replace(params.nests[0], tiling=tiling),))

    return change


def with_nest(**changes):
    return lambda params: replace(params, nests=(replace(params.nests[0], **changes),))


LANES = ParallelType.vectorize
ILLEGAL = {
    "must be a Params": lambda params: {"unroll": 3},
    r"params\.nests is \[": lambda params: replace(params, nests=[*params.nests]),
    r"params\.block\[0\] is 2.5": lambda params: replace(params, block=(2.5, 1, 1)),
    "name each once": lambda params: replace(params, nests=params.nests * 2),
    "takes 1": lambda params: [params, params],
    "needs a plan": with_nest(reductions=()),
    "stage only": with_nest(staged=(99,)),
    "is for 1 axes": tiled([], [0]),
    "use each axis once": tiled([], [0], [0]),
    "positive factor": tiled([Split(1, 0)], [0], [2], [3]),
    "innermost": tiled([Split(0, 4)], [2], [3, LANES], [1]),
    "cannot unroll": tiled([Split(1, 10**6)], [0], [2], [3, ParallelType.unroll]),
    "would compute it": tiled([Merge(1, 0)], [2]),
}


@pytest.mark.parametrize("message", ILLEGAL)
def test_illegal_parameters_are_refused(message, device):
    with pytest.raises(ScheduleError, match=message):
        definition().manual_execute([X], ILLEGAL[message](chosen(device)), device=device)


def test_parameters_and_a_manual_schedule_exclude_each_other():
    with FusionDefinition() as fd:
        fd.add_output(y := -fd.from_pytorch(X))
        y.split(0, 4)
    with pytest.raises(ScheduleError, match="has a manual schedule"):
        fd.execute([X], params=chosen("cpu"))
    assert fd.compile([X]).kernels[0].params is None


@pytest.mark.parametrize("target", [AVX512, H100], ids=["cpu", "cuda"])
def test_choosing_changes_nothing(target):
    fusion = definition().bind([X], symbolic_axes=[(0, 0), (0, 1)])
    facts = analyze(fusion)
    before = repr(fusion), list(fusion.sizes.guards)
    params = choose(facts, target)
    assert isinstance(params, Params) and choose(facts, target) == params
    assert (repr(fusion), fusion.sizes.guards) == before


def test_declining_is_a_result_that_holds_the_tensors():
    fusion = fuser.jit(centred).bind([np.zeros((1, 10**6), np.float32)])
    cut = choose(analyze(fusion), H100)
    assert isinstance(cut, Cut)
    ((tv, reason),) = cut.reasons.items()
    assert tv.definition.name == "max" and "too few" in reason


def test_each_kernel_has_its_id_model(device):
    jitted = fuser.jit(lambda x, y: (centred(x), y + 1), device=device)
    models = jitted.id_model(X, X[0], scheduled=True)
    assert [[tv.ndim for tv in model.fusion.outputs] for model in models] == [[2], [1]]
