"""Masked loads that stay masked, and shuffles that keep their lanes.

LLVM 22 has two ways to make an x86 read the lanes that are off, and so past the end of an array.
With AVX2, it may take a register's constant mask for one that is all on. With AVX-512, it may fold
the load into an instruction that faults whatever its mask. And it picks the wrong lane where it
narrows a permutation of 8-byte lanes to its first two. An empty `asm` hides what it would need.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser.codegen.llvm.builder import Builder, Type, Value
from fuser.integers import next_power_of_two
from fuser.target import SHUFFLE_BYTES, Target


def load(
    b: Builder, target: Target, address: Value, mask: Value, otherwise: Value, itemsize: int
) -> Value:
    type = otherwise.type
    function = f"llvm.masked.load.{type.mangled}.{address.type.mangled}"
    if target.register_bytes == 64:  # AVX-512
        return opaque(b, target, b.call(type, function, address, mask, otherwise), itemsize)
    if target.register_bytes < 32 or itemsize < 4:  # it is done lane by lane
        return b.call(type, function, address, mask, otherwise)
    signs = opaque(b, target, b.convert("sext", mask, f"i{8 * itemsize}"), itemsize)
    return b.call(type, function, address, b.binary("icmp slt", signs, 0), otherwise)


def shuffle(
    b: Builder, target: Target, vectors: Sequence[Value], picks: Sequence[int], itemsize: int
) -> Value:
    """If it may become such a permutation, all its lanes count as used."""
    result = b.shuffle(vectors, picks)
    widest = max(len(picks), sum(x.type.lanes for x in vectors)) * itemsize
    if target.register_bytes < 64 or widest < 64 or len(picks) * itemsize <= SHUFFLE_BYTES:
        return result
    block = SHUFFLE_BYTES // itemsize
    crosses = any((pick // block - at // block) % 4 for at, pick in enumerate(picks))
    is_at_risk = crosses and _are_in_runs(picks, block // 2) and not _are_in_runs(picks, block)
    return opaque(b, target, result, itemsize) if is_at_risk else result


def _are_in_runs(picks: Sequence[int], length: int) -> bool:
    """Whether they move whole groups of so many lanes."""
    return all(
        x == picks[at - at % length] // length * length + at % length for at, x in enumerate(picks)
    )


def hidden(b: Builder, target: Target, vector: Value, itemsize: int) -> Value:
    """The words of a vector of 16 bytes or a larger power of two. LLVM knows nothing of them."""
    lanes = min(vector.type.lanes, target.register_bytes // itemsize)
    words = Type("i32", lanes * itemsize // 4)
    registers = (b.let(words, f"bitcast {x} to {words}") for x in b.pieces(lanes, vector))
    return b.join([b.let(words, f'call {words} asm "", "=v,0"({x})') for x in registers])


def opaque(b: Builder, target: Target, vector: Value, itemsize: int) -> Value:
    """A vector of any length, hidden."""
    width = vector.type.lanes
    padded = max(next_power_of_two(width), SHUFFLE_BYTES // itemsize)
    if padded > width:
        vector = b.shuffle([vector], [at % width for at in range(padded)])
    words = hidden(b, target, vector, itemsize)
    vector = b.let(vector.type, f"bitcast {words} to {vector.type}")
    return b.shuffle([vector], range(width)) if padded > width else vector
