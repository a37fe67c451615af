"""Coalescing: accesses that would use only part of their sectors go through shared memory.

Where threads take short or odd rows, each request touches many sectors, though the block as a
whole uses all of them. The block then copies that *tile* in 128-bit chunks, neighbouring threads
taking neighbouring chunks, and the threads' own accesses go to the copy. CUB's transposed block
loads and stores do the same by hand.

A tile is found by evaluating offsets for every thread. So they must be a base that the block
shares plus a function of the thread, and gates must depend on the thread alone. A last block that
is partial therefore branches off, and keeps its own accesses.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuser.ir import BLOCK
from fuser.lower.gpu.whole_blocks import assuming, store_guards
from fuser.lower.kernel import (
    Block,
    Buffer,
    If,
    Kernel,
    gate_of,
    map_bodies,
    map_nodes,
    reads_memory,
    roots,
)
from fuser.symbolic import (
    ZERO,
    DataType,
    Node,
    Op,
    buffer,
    conjuncts,
    const,
    const_factor,
    evaluate,
    load,
    node,
    simplify,
    split_constant,
    split_terms,
    store,
    walk,
)
from fuser.target import ACCESS_BYTES, BANK_BYTES, BANKS, SECTOR_BYTES, SHARED_BYTES, WARP

CHUNKS_ACROSS_BANKS = BANKS * BANK_BYTES // ACCESS_BYTES

# Waste is the bytes in the requested sectors, for each that is used.
WASTEFUL = 1.15  # from here on a tile is staged, if that brings no bank conflicts
DEAR_STORE, MILD = 1.5, 2  # from here on an output's is, even if it needs so many passes
RUINOUS = 4  # and from here on any tile, whatever its conflicts
TABLE = 16  # accesses of a thread: with more, that holds also for a tile of a warp's chunks
DENSE = 0.75  # the least share of an input's tile that is used; an output's is all stored
SPANNED = 0.8  # with this share of the chunks between its ends, an input's tile takes them all
TILE_BYTES = SHARED_BYTES - 8 * 1024  # in all; reductions exchange through the rest

Numbers = NDArray[np.int64]


def coalesce(kernel: Kernel) -> Kernel:
    """Stage the wasteful tiles of a vectorised SIMT kernel."""
    if math.prod(kernel.block) < WARP or any(x.shared for x in kernel.arrays):
        return kernel
    stager = _Stager(kernel)
    body = stager.visit(kernel.body)
    return replace(kernel, body=body, arrays=(*kernel.arrays, *stager.arrays.values()))


class _Access(NamedTuple):
    node: Node  # the LOAD or STORE
    offset: Node  # from the block's base
    threads: Numbers  # those that pass its gate
    starts: Numbers  # their offsets

    @property
    def nbytes(self) -> int:
        return self.node.lanes * self.node.operands[0].dtype.itemsize


@dataclass(frozen=True)
class _Tile:
    """Runs of chunks, `stride` elements apart in memory and end to end in the copy."""

    memory: Node
    base: Node
    accesses: Sequence[_Access]
    width: int  # the elements of a chunk
    first: int  # the offset of the first chunk
    length: int  # the elements of a run
    stride: int
    size: int  # the elements of all runs
    ragged: tuple[int, int]  # the elements at either end that may lie outside the array
    step: int = 1  # the chunks between neighbouring threads

    def packed(self, offset: Node) -> Node:
        """The place in the tile, runs laid end to end, of an offset from the base."""
        at = offset - self.first
        if self.size == self.length:
            return simplify(at)
        return simplify(at // self.stride * self.length + at % self.stride)

    def address(self, at: Node) -> Node:
        """The offset in global memory of a place in the tile."""
        if self.size > self.length:
            at = at // self.length * self.stride + at % self.length
        return simplify(self.base + self.first + at)

    def cell(self, at: Node) -> Node:
        """Where the copy keeps a place in the tile.

        Threads an even number of chunks apart would share banks, so groups of chunks rotate.
        """
        group = math.gcd(self.step, CHUNKS_ACROSS_BANKS)
        if group == 1:
            return simplify(at)
        chunk = at // self.width
        turns = chunk // math.lcm(self.step, CHUNKS_ACROSS_BANKS)
        turned = chunk // group * group + (chunk + turns) % group
        return simplify(turned * self.width + at % self.width)


class _Stager:
    def __init__(self, kernel: Kernel) -> None:
        self.buffers = {x.node: x for x in kernel.buffers}
        self.read = {x.operands[0] for x in walk(roots(kernel.body)) if x.op is Op.LOAD}
        self.count = math.prod(kernel.block)
        self.numbers = np.arange(self.count)
        self.indices: dict[Node, Numbers] = {}
        self.thread, step = ZERO, 1
        for parallel, extent in zip(BLOCK, kernel.block):
            if extent > 1:
                index = node(Op.HARDWARE, DataType.Index, (const(extent),), parallel.value)
                self.indices[index] = self.numbers // step % extent
                self.thread, step = self.thread + index * step, step * extent
        # A block runs only one nest, so nests share arrays: by type, size and place in the nest.
        self.arrays: dict[tuple[DataType, int, int], Buffer] = {}

    def visit(self, body: Block) -> Block:
        """Only where every thread of a block arrives, and only once, may it wait for the others."""
        match body:
            case (If(condition) as branch,) if self.indices.keys().isdisjoint(condition.free):
                return (map_bodies(branch, self.visit),)
            case (If(condition),):
                guards = conjuncts(condition)
            case _ if all(isinstance(x, Node) and x.op is Op.STORE for x in body):
                guards = [x for x in store_guards(body) if not x.free <= self.indices.keys()]
                if all(map(reads_memory, guards)):  # such as that of a bad index's flag
                    return self._stage(body, list(walk(roots(body))))
            case _:
                return body
        test, whole = assuming(body, guards)
        if test.is_const or whole == body or (staged := self.visit(whole)) == whole:
            return self._stage(body, _in_both_arms(body))
        return (If(test, staged, body),)

    def _stage(self, body: Block, nodes: list[Node]) -> Block:
        """Copy in, wait, compute, wait, copy out. Each wait is a VERSION of a shared array."""
        before: list[Node] = []
        after: list[Node] = []
        versions: list[Node] = []
        places: dict[Node, tuple[Node, Node]] = {}
        tiles = sorted(self._tiles(nodes), key=lambda x: -x.size // x.width)
        for number, tile in enumerate(tiles):
            if (array := self._allocate(tile, number)) is None:
                continue
            full = node(Op.VERSION, array.dtype, (array,), 0)
            is_output = self.buffers[tile.memory].written
            for access, offset, *_ in tile.accesses:
                places[access] = (array if is_output else full, tile.cell(tile.packed(offset)))
            for at, gate, lanes in self._trips(tile):
                cell, address = tile.cell(at), tile.address(at)
                if is_output:
                    after.append(store(tile.memory, address, load(full, cell, gate, lanes), gate))
                else:
                    before.append(store(array, cell, load(tile.memory, address, gate, lanes), gate))
            versions.append(full)
        if not places:
            return body
        new: dict[Node, Node] = {}
        for x in walk(roots(body)):
            operands = [new[y] for y in x.operands]
            if x in places:
                operands[:2] = places[x]
            new[x] = x.with_operands(operands)
        filled = {x.operands[0] for x in before}
        inputs = [x for x in versions if x.operands[0] in filled]
        outputs = [x for x in versions if x not in inputs]
        return (*before, *inputs, *map_nodes(body, lambda x: new.get(x, x)), *outputs, *after)

    def _allocate(self, tile: _Tile, number: int) -> Node | None:
        dtype = tile.memory.dtype
        key = (dtype, tile.size, number)
        if key not in self.arrays:
            if sum(x.itemsize * size for x, size, _ in (*self.arrays, key)) > TILE_BYTES:
                return None
            array = buffer(f"{tile.memory.arg}_tile{len(self.arrays)}", dtype)
            self.arrays[key] = Buffer(array, const(tile.size), ACCESS_BYTES, True, shared=True)
        return self.arrays[key].node

    def _trips(self, tile: _Tile) -> Iterator[tuple[Node, Node, int]]:
        """The place, gate and lanes of each access by which the block copies `tile`."""
        low, high = tile.ragged[0], tile.size - tile.ragged[1]
        begin, end = low + -low % tile.width, high - high % tile.width
        for start, stop, lanes in ((begin, end, tile.width), (low, begin, 1), (end, high, 1)):
            for first in range(start, stop, self.count * lanes):
                gate = simplify(self.thread < (stop - first) // lanes)
                yield simplify(self.thread * lanes + first), gate, lanes

    def _tiles(self, candidates: list[Node]) -> Iterator[_Tile]:
        """The tiles that are worth staging."""
        groups: dict[tuple[Node, Node | None], list[Node]] = defaultdict(list)
        for x in candidates:
            if x.op in (Op.LOAD, Op.STORE) and (memory := x.operands[0]) in self.buffers:
                # All stores of an output move or none does, and none of one that is also read.
                if not self.buffers[memory].written:
                    groups[memory, self._base(x)].append(x)
                elif memory not in self.read and not self.buffers[memory].atomic:
                    groups[memory, None].append(x)
        for (memory, _), nodes in groups.items():
            base, *others = {self._base(x) for x in nodes}
            if base is None or others:
                continue
            accesses = [self._access(x, base) for x in nodes]
            if (waste := _waste(accesses)) < WASTEFUL:
                continue
            tile = _find_tile(self.buffers[memory], base, accesses, ACCESS_BYTES)
            is_table = waste >= RUINOUS and len(accesses) > TABLE
            if tile is None and is_table:  # then even a copy of single elements pays
                tile = _find_tile(self.buffers[memory], base, accesses, memory.dtype.itemsize)
            # The L1 makes up for much of a load's waste, and for none of a store's.
            is_dear = self.buffers[memory].written and waste >= DEAR_STORE
            slack = MILD if is_dear else 1
            fewest = WARP if is_table else self.count // 2
            if tile is None or tile.size // tile.width * slack < fewest:
                continue  # with fewer chunks, most threads would only wait
            if waste >= RUINOUS or all(self._passes(tile, x) <= slack for x in accesses):
                yield tile

    def _base(self, access: Node) -> Node | None:
        """The part of the offset that the block shares.

        None, unless the rest of it and the gate depend on the thread alone.
        """
        base, gate = access.operands[1], gate_of(access)
        if any(x.op in (Op.LOAD, Op.LOOP, Op.BUTTERFLY, Op.EXCHANGE) for x in walk([base, gate])):
            return None
        parts = [gate]
        for index in self.indices:
            base, part = split_terms(base, index)
            parts.append(part)
        is_own = all(x.free <= self.indices.keys() for x in parts)
        return split_constant(base)[0] if is_own else None

    def _access(self, access: Node, base: Node) -> _Access:
        offset = simplify(access.operands[1] - base)
        threads = self.numbers[self._by_thread(gate_of(access))]
        return _Access(access, offset, threads, self._by_thread(offset)[threads])

    def _by_thread(self, x: Node) -> Numbers:
        return np.broadcast_to(evaluate(x, self.indices), self.count)

    def _passes(self, tile: _Tile, access: _Access) -> int:
        """The most words of one bank that threads which are served together would want."""
        cells = self._by_thread(tile.cell(tile.packed(access.offset)))[access.threads]
        words = cells * tile.memory.dtype.itemsize // BANK_BYTES
        groups = access.threads // (BANKS * BANK_BYTES // max(access.nbytes, BANK_BYTES))
        wanted = set(zip(groups.tolist(), words.tolist()))
        return max(Counter((group, word % BANKS) for group, word in wanted).values(), default=1)


def _in_both_arms(body: Block) -> list[Node]:
    """The loads that every thread makes, whichever way it branches."""
    match body:
        case (If(_, whole, tail),):
            first, second = (walk(x for x in arm if isinstance(x, Node)) for arm in (whole, tail))
            shared = set(second)
            return [x for x in first if x.op is Op.LOAD and x in shared]
    return []


def _distinct(groups: Numbers, values: Numbers) -> int:
    """The number of different values in each group, summed."""
    return len(set(zip(groups.tolist(), values.tolist())))


def _waste(accesses: Sequence[_Access]) -> float:
    requested = used = 0
    for x in accesses:
        warps, addresses = x.threads // WARP, x.starts * x.node.operands[0].dtype.itemsize
        requested += _distinct(warps, addresses // SECTOR_BYTES) * SECTOR_BYTES
        used += _distinct(warps, addresses) * x.nbytes
    return requested / max(used, 1)


def _find_tile(
    memory: Buffer, base: Node, accesses: Sequence[_Access], nbytes: int
) -> _Tile | None:
    """The aligned chunks that `accesses` touch, if those are equal runs at equal distances."""
    itemsize = memory.node.dtype.itemsize
    if memory.node.dtype is DataType.Index or memory.alignment % nbytes:
        return None
    width = nbytes // itemsize
    elements = np.unique(
        np.concatenate([x.starts + k for x in accesses for k in range(x.node.lanes)])
    )
    chunks = np.unique(elements // width)
    if not memory.written and len(chunks) > SPANNED * (chunks[-1] - chunks[0] + 1):
        chunks = np.arange(chunks[0], chunks[-1] + 1)  # such as images, of which a row is not read
    if const_factor(base) % width or len(chunks) < 2:
        return None
    if len(elements) < len(chunks) * width * (1 if memory.written else DENSE):
        return None
    gaps = np.flatnonzero(np.diff(chunks) > 1)
    length = int(gaps[0]) + 1 if len(gaps) else len(chunks)
    stride = int(chunks[length] - chunks[0]) if len(gaps) else length
    runs, within = np.divmod(np.arange(len(chunks)), length)
    if not np.array_equal(chunks, chunks[0] + runs * stride + within):
        return None
    first, size = int(chunks[0]) * width, len(chunks) * width
    ragged = int(elements[0]) % width, -(int(elements[-1]) + 1) % width
    tile = _Tile(
        memory.node, base, accesses, width, first, length * width, stride * width, size, ragged
    )
    return _with_step(tile)


def _with_step(tile: _Tile) -> _Tile:
    """Note how far apart the first two threads are, if that divides the tile into whole chunks."""
    starts = max((x.starts for x in tile.accesses), key=len)[:2]
    apart = [tile.packed(const(int(x))).arg for x in starts]
    step, rest = divmod(abs(apart[-1] - apart[0]), tile.width)
    divides = (
        step
        and tile.width * tile.memory.dtype.itemsize == ACCESS_BYTES
        and not rest
        and tile.size // tile.width % step == 0
    )
    return replace(tile, step=step) if divides else tile
