"""Masked loads that stay masked.

LLVM 22 has two ways to make an x86 read the lanes that are off, and so past the end of an array.
With AVX2, it may take a register's constant mask for one that is all on. With AVX-512, it may fold
the load into an instruction that faults whatever its mask. An empty `asm` hides what it would need.
"""

from __future__ import annotations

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
