"""choose: the parameters for a kernel, or the reason why it should not be one."""

from __future__ import annotations

from collections import Counter

from fuser.ir import BLOCK, Reduce
from fuser.scheduler.heuristics.analysis import CHEAP, Cut, Facts, NestFacts
from fuser.scheduler.heuristics.axes import volume
from fuser.scheduler.heuristics.cpu.loops import Cores
from fuser.scheduler.heuristics.cpu.products import choose_for_products, tiled_products
from fuser.scheduler.heuristics.crossings import part_from_transposes
from fuser.scheduler.heuristics.gpu.loops import Threads
from fuser.scheduler.heuristics.gpu.products.loops import stream_products
from fuser.scheduler.heuristics.machine import Machine
from fuser.scheduler.heuristics.nests import Leader, adopt_followers
from fuser.scheduler.heuristics.reductions import Tilers, place_reductions, reduction_plan
from fuser.scheduler.heuristics.scatters import choose_for_scatter
from fuser.scheduler.heuristics.stencils import choose_for_windows
from fuser.scheduler.heuristics.tiling import Tiler
from fuser.scheduler.params import NestParams, Params
from fuser.target import Target


def choose(facts: Facts, target: Target, share_work: bool = True) -> Params | Cut:
    """With `share_work`, the passes over a row share staged tensors, and take column sums on their
    way. That ties their loops together, so a kernel that fails with it may do without.
    """
    if found := choose_for_scatter(facts, target) or choose_for_windows(facts, target):
        return found
    if not target.simt and (products := tiled_products(facts.fusion, target)):
        return choose_for_products(facts, products, target)
    if target.simt and (found := stream_products(facts, target)):
        return found
    machine: Machine = Threads(target, facts) if target.simt else Cores(target)
    if across := next(filter(None, map(machine.stored_across, facts.nests)), None):
        return Cut(dict.fromkeys(across, "it is transposed, unlike the others"), apart=True)
    nests = adopt_followers(facts, machine, column_sums=share_work)
    for nest in nests:
        cut = part_from_transposes(nest.facts, facts, target)
        if cut := cut or _reason_to_cut(nest.facts, facts, machine):
            return cut
        if len(nests) > 1 and machine.wastes_threads(nest.facts):
            outputs = (
                tv for at in (nest.number, *nest.followers) for tv in facts.nests[at].outputs
            )
            return Cut(dict.fromkeys(outputs, "it needs a block of another shape"), apart=True)
    if not target.simt and (cut := _read_by_several(nests, facts, target)):
        return cut

    tiled = [machine.place(nest.facts, nest.chunk) for nest in nests]
    tilers: Tilers = {}
    for nest, tiler in zip(nests, tiled):
        place_reductions(nest.facts, tiler, tilers, facts.graph, machine)
    sizes = {x.parallel: x.size for tiler in (*tiled, *tilers.values()) for x in tiler.loops}
    x, y, z = (sizes.get(parallel, 1) for parallel in BLOCK)
    chosen = []
    for nest, tiler in zip(nests, tiled):
        tiling = tiler.tiling([x for x in nest.facts.outputs[0].loop if not x.is_broadcast])
        plans = tuple(
            reduction_plan(tv, nest.facts, tilers, facts, machine) for tv in nest.facts.reductions
        )
        staged = tuple(map(facts.tvs.index, tiler.staged)) if share_work else ()
        chosen.append(NestParams(nest.number, tiling, plans, nest.followers, staged, tiler.turned))
    return Params((x, y, z), tuple(chosen))


def _read_by_several(nests: list[Leader], facts: Facts, target: Target) -> Cut | None:
    """Each nest computes its own reductions. Past two in all, storing them reads less."""
    uses = Counter(tv for nest in nests for tv in nest.facts.reductions if tv in facts.cuttable)
    described = {tv: x for nest in nests for tv, x in nest.facts.reductions.items()}
    large = (
        tv
        for tv, x in described.items()
        if volume(x.kept + x.reduced) * x.itemsize > target.l2_bytes and volume(x.reduced) > CHEAP
    )
    shared = [tv for tv in large if uses[tv] > 1]
    if sum(uses[tv] for tv in shared) <= 2:
        return None
    return Cut(dict.fromkeys(shared, "several nests would each read all its terms"))


def _reason_to_cut(nest: NestFacts, facts: Facts, machine: Machine) -> Cut | None:
    normalizers = {tv: x for tv, x in nest.normalizers.items() if tv in facts.cuttable}
    if not (normalizers and nest.row) or machine.finishes_in_each_block(nest):
        return None
    if machine.leaves_processors_idle(nest):
        results = min(volume(x.kept) for x in normalizers.values())
        fewest = (tv for tv, x in normalizers.items() if volume(x.kept) == results)
        reason = f"its {results} results are too few to keep the machine busy"
        return Cut(dict.fromkeys(fewest, reason))
    # Finishing a divided column sum in its readers' kernel would give each block whole columns.
    is_one_run = nest.has_rows and len(Tiler.of(nest.row).outer) <= 1
    divided = [tv for tv in normalizers if isinstance(x := tv.definition, Reduce) and x.is_divided]
    reason = "its readers would go down columns, and not along memory"
    if divided and not is_one_run:
        return Cut(dict.fromkeys(divided, reason))
    if not nest.scans and machine.strides_for_little(nest):
        return Cut(dict.fromkeys(normalizers, reason))
    return None
