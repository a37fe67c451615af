"""What a GPU's thread takes of a resampling, whose loads and indices cost more than its bytes.

Where the taps move on by a fixed step, neighbouring rows share their loads, and whole periods of
them have the same weights in every thread. Images share each place's indices and weights.
"""

from __future__ import annotations

import math
from fractions import Fraction

from fuser.integers import ceil_div, power_of_two_within
from fuser.ops.moving.resampling import Resample
from fuser.scheduler.heuristics.analysis import NestFacts
from fuser.scheduler.heuristics.axes import MAX_UNROLL, Axis, volume
from fuser.scheduler.heuristics.gpu.launch import Launch, to_spare
from fuser.scheduler.heuristics.gpu.windows import fills_sectors, in_a_word, take_strip
from fuser.scheduler.heuristics.tiling import ACCUMULATORS, Tiler
from fuser.symbolic import const_factor
from fuser.target import WARP

MAX_LOADS = 192  # in a thread's code
MAX_RESULTS = 24  # words of them, for which a thread needs about four times as many registers
FEW_TAPS = 4  # with more, the loads cost more than stores that fill only parts of sectors


def share_taps(launch: Launch, tiler: Tiler, width: int, nest: NestFacts) -> int:
    """Unroll rows and images. Returns the lanes, or 0 if the nest resamples nothing."""
    if not (taps := taps_of(nest)):
        return 0
    group, last = launch.graph.group, tiler.outer[-1]
    known = {group(x): step for tap in taps for x, step in zip(tap.output.axes, tap.steps)}
    steps = {x: step for x in tiler.outer if x.seam and (step := known.get(group(x.id)))}
    side = len(taps) ** (1 / max(1, sum(bool(x.seam) for x in nest.axes)))  # taps along an axis

    def reach(axis: Axis, count: int) -> float:
        """The loads of `count` neighbours, over those of one."""
        return min(count, 1 + (count - 1) * float(steps.get(axis, side)) / side)

    word = in_a_word(width)
    spare = to_spare(launch, nest, tiler.outer)
    is_dense = bool(last.seam) and all(x.is_padded for x in taps)  # so its loads are vectors
    lanes = _lanes(last, steps.get(last), width, width // 2 if is_dense else word)
    if len(taps) > FEW_TAPS:  # lanes with no period share nothing, and spread each load
        is_apart = last.seam and last not in steps
        lanes = 1 if is_apart else min(lanes, power_of_two_within(spare // ACCUMULATORS))
    loads = len(taps) * (reach(last, lanes) if last.seam else ceil_div(lanes, 4))
    room = MAX_LOADS * (ACCUMULATORS if is_dense else 1) / (loads * volume(tiler.unrolled))
    copies = min(spare // lanes, MAX_RESULTS // ceil_div(lanes, word) // volume(tiler.unrolled))
    if not all(x.is_constant for x in tiler.outer):  # each copy has guards of its own
        copies = min(copies, MAX_UNROLL)
    for rows in [x for x in steps if x is not last]:
        at, period = tiler.outer.index(rows), steps[rows].denominator
        is_dear = len(taps) > FEW_TAPS and not tiler.unrolled
        if not (is_dear or fills_sectors(volume(tiler.outer[at + 1 :]), width)):
            break
        counts = range(period, min(copies, MAX_UNROLL, rows.size) + 1, period)
        fitting = [n for n in counts if reach(rows, n) <= room]
        # The last thread's rows may overhang, and still take their time.
        count = min(fitting, key=lambda n: ceil_div(rows.size, n) * reach(rows, n), default=1)
        if count > 1:
            tiler.outer[at], inner = rows.split(count)
            tiler.unrolled.insert(0, inner)
            room, copies = room / reach(rows, count), copies // count
    others = (x for x in tiler.outer[:-1] if not x.seam)
    if images := max(others, key=lambda x: x.size, default=None):
        most = min(MAX_UNROLL, int(room), copies, spare // (2 * lanes * volume(tiler.unrolled)))
        at = tiler.outer.index(images)
        run = ceil_div(volume(tiler.outer[at + 1 :]), lanes)
        # A warp takes several short rows, which must lie together to fill its requests.
        together = WARP // math.gcd(WARP, run)
        if run < WARP and not tiler.unrolled and images.size >= together * most * ACCUMULATORS:
            tiler.outer[at : at + 1] = images, _ = images.split(together)
        tiler.unroll_share(images, max(1, min(most, images.size)))
    return lanes


def share_pixels(tiler: Tiler, width: int, nest: NestFacts) -> None:
    """Once the lanes are taken: where channels are innermost, neighbouring pixels share taps."""
    if len(taps_of(nest)) > 1 and tiler.unrolled and [x.seam for x in tiler.outer[-2:]] == [1, 0]:
        take_strip(tiler, width)


def taps_of(nest: NestFacts) -> list[Resample]:
    return [x for tv in nest.bulk if isinstance(x := tv.definition, Resample)]


def _lanes(last: Axis, step: Fraction | None, width: int, word: int) -> int:
    """Along a resampled row, more lanes would spread each of a warp's loads over more lines."""
    if last.seam and step and width % step.denominator == 0:
        width = min(width, power_of_two_within(int(2 * word / step)))
    elif last.seam:
        width = word
    return math.gcd(width, const_factor(last.extent))
