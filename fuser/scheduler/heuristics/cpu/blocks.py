"""What one core claims at a time: a *block*, which is a run of serial loops."""

from __future__ import annotations

from fuser.integers import next_power_of_two
from fuser.scheduler.heuristics.axes import Axis, as_blocks, even_share, largest_input, volume
from fuser.target import PAGE, WORD_BYTES

PERMUTED_RUNS = 16  # that a block reads in a row, each for a stream that a core can prefetch
SYMBOLIC_RUNS = 16  # the most that a block takes parts of


def in_blocks(axes: list[Axis], trips: int, for_reuse: bool = True) -> list[Axis]:
    """Up to `trips` of the innermost axes as serial loops, and all the rest as blocks."""
    outer, tiles, serial = list(axes), list[Axis](), list[Axis]()
    while outer and trips > 1:
        axis, most = outer.pop(), trips
        if outer and not axis.is_constant:  # it may be short, and finding a block's place divides
            most = min(trips, max(trips // SYMBOLIC_RUNS, next_power_of_two(2 * axis.size)))
        if axis.size > most or not axis.is_constant:
            rest, axis = split_evenly(axis, most)
            tiles.insert(0, rest)
        serial.insert(0, axis)
        trips //= axis.size
    if not (outer := outer + tiles):
        return serial
    return [as_blocks(_broadcasts_last(outer) if for_reuse else outer), *serial]


def permuted_blocks(axes: list[Axis], trips: int) -> list[Axis] | None:
    """Tiles of short runs, if the largest input has those runs in another order than the output.

    In `[heads, tokens, d] -> [tokens, heads, d]` a run is one d. A block takes some heads and some
    tokens, so that it both reads and writes several runs in a row.
    """
    at = largest_input(axes)
    if at is None or not all(x.input_strides[at] for x in axes):
        return None
    output_order, run = list(axes), list[Axis]()
    input_order = sorted(axes, key=lambda x: -abs(x.input_strides[at] or 0))
    while input_order and output_order[-1] is input_order[-1]:
        run.insert(0, output_order.pop())
        input_order.pop()
    runs = trips // volume(run)
    if not input_order or runs < 2 * 2 or not all(x.is_constant for x in run):
        return None
    read, written = input_order[-1], output_order.pop()
    output_order.remove(read)
    writes = min(written.size, runs // min(read.size, PERMUTED_RUNS, runs // 2))
    written_tiles, written = split_evenly(written, writes)
    read_tiles, read = split_evenly(read, min(read.size, runs // writes))
    blocks = as_blocks(_broadcasts_last([*output_order, read_tiles, written_tiles]))
    return [blocks, written, read, *run]


def pieces_first(axes: list[Axis]) -> list[Axis]:
    """With the axis of a cat of many inputs outermost, a block reads one stream and not dozens.

    It then writes in separate runs, so those must be long enough to be prefetched.
    """

    def joins_long_runs(axis: Axis) -> bool:
        return bool(axis.seam) and (axis.stride or 0) * WORD_BYTES >= PAGE // 4

    return sorted(axes, key=lambda axis: not joins_long_runs(axis))


def _broadcasts_last(axes: list[Axis]) -> list[Axis]:
    """Blocks that read the same part of a broadcast input then run in turn, while it is cached."""
    return sorted(axes, key=lambda axis: axis.strides.count(0))


def split_evenly(axis: Axis, most: int) -> tuple[Axis, Axis]:
    """Split into the fewest tiles of at most `most`, and make those about equal."""
    return axis.split(even_share(axis.size, most) if axis.is_constant else most)
