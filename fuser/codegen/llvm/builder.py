"""The text of an LLVM function, an instruction at a time.

A `Value` carries its type, so an instruction is written as LLVM's manual writes it. One lane
is a scalar, never a vector of one.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuser.codegen.names import Names
from fuser.target import CACHE_LINE

_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_RARE = ', !prof !{!"branch_weights", i32 1, i32 2000}'  # of a branch's first arm
_ALIGNED = f'!0 = distinct !{{!0, !{{!"llvm.loop.align", i32 {CACHE_LINE}}}}}'


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def mangled(self) -> str:
        """As it appears in the name of an intrinsic."""
        element = _MANGLED.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)


class Value(NamedTuple):
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")


VOID, BIT, I32, I64, POINTER = map(Type, ("void", "i1", "i32", "i64", "ptr"))


def constant(type: Type, number: float) -> Value:
    """`number` in every lane. A float must be exact in the type."""
    if type.element in ("float", "double"):
        text = f"0x{struct.pack('>d', number).hex().upper()}"
    else:
        text = str(int(number))
    return Value(type, text if type.lanes == 1 else f"splat ({type.element} {text})")


class Builder:
    """Collects the lines of one function, and the declarations of what it calls."""

    def __init__(self) -> None:
        self.names = Names()
        self.label = self.names.like("entry")
        self.lines = [f"{self.label}:"]
        self.declarations: dict[str, str] = {}

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, type: Type, instruction: str) -> Value:
        name = f"%{self.names.numbered('v')}"
        self.lines.append(f"  {name} = {instruction}")
        return Value(type, name)

    def binary(self, instruction: str, a: Value, b: Value | float) -> Value:
        b = b if isinstance(b, Value) else constant(a.type, b)
        type = a.type.of("i1") if "cmp " in instruction else a.type
        return self.let(type, f"{instruction} {a}, {b.name}")

    def select(self, condition: Value, a: Value | float, b: Value) -> Value:
        a = a if isinstance(a, Value) else constant(b.type, a)
        return self.let(b.type, f"select {condition}, {a}, {b}")

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        if value.type.element == element:
            return value
        type = value.type.of(element)
        return self.let(type, f"{instruction} {value} to {type}")

    def resize(self, value: Value, element: str, signed: bool = True) -> Value:
        """An integer at another width."""
        narrower = int(element[1:]) < int(value.type.element[1:])
        return self.convert("trunc" if narrower else "sext" if signed else "zext", value, element)

    def advance(self, address: Value, element: str, count: int) -> Value:
        if not count:
            return address
        return self.let(POINTER, f"getelementptr {element}, {address}, i64 {count}")

    def call(self, type: Type, function: str, *arguments: Value) -> Value:
        if function not in self.declarations:
            parameters = ", ".join(str(argument.type) for argument in arguments)
            self.declarations[function] = f"declare {type} @{function}({parameters})"
        instruction = f"call {type} @{function}({', '.join(map(str, arguments))})"
        if type == VOID:
            self.do(instruction)
            return Value(VOID, "")
        return self.let(type, instruction)

    # Vectors

    def lane(self, vector: Value, which: int) -> Value:
        if vector.type.lanes == 1:
            return vector
        return self.let(Type(vector.type.element), f"extractelement {vector}, i32 {which}")

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = Value(Type(scalars[0].type.element, len(scalars)), "poison")
        for which, scalar in enumerate(scalars):
            vector = self.let(vector.type, f"insertelement {vector}, {scalar}, i32 {which}")
        return vector

    def splat(self, value: Value, lanes: int) -> Value:
        if value.type.lanes == lanes:
            return value
        type = Type(value.type.element, lanes)
        first = self.let(type, f"insertelement {type} poison, {value}, i32 0")
        mask = type.of("i32")
        return self.let(type, f"shufflevector {first}, {type} poison, {mask} zeroinitializer")

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        """Lanes `picks` of `vectors` laid end to end."""
        if len(vectors) == 2 and vectors[0].type == vectors[1].type:
            return self._shuffle_pair(vectors[0], vectors[1], picks)
        # The instruction takes two of one width: move each operand's lanes into place, and blend.
        parts, start, width = [], 0, len(picks)
        for vector in vectors:
            own = range(start, start + vector.type.lanes)
            start = own.stop
            if any(pick in own for pick in picks):
                moves = [pick - own.start if pick in own else None for pick in picks]
                moved = self._shuffle_pair(vector, Value(vector.type, "poison"), moves)
                parts.append((moved, moves))
        result = parts[0][0]
        for moved, moves in parts[1:]:
            blend = [i if move is None else width + i for i, move in enumerate(moves)]
            result = self._shuffle_pair(result, moved, blend)
        return result

    def in_pieces(self, lanes: int, function: Callable[..., Value], *xs: Value) -> Value:
        """`function`, which takes vectors of so many lanes, on wider ones."""
        return self.join([function(*each) for each in zip(*(self.pieces(lanes, x) for x in xs))])

    def pieces(self, lanes: int, x: Value) -> list[Value]:
        if x.type.lanes == lanes:
            return [x]
        return [self.shuffle([x], range(at, at + lanes)) for at in range(0, x.type.lanes, lanes)]

    def join(self, vectors: Sequence[Value]) -> Value:
        """Vectors of one type, laid end to end."""
        while len(vectors) % 2 == 0:
            both = range(2 * vectors[0].type.lanes)
            vectors = [self.shuffle(pair, both) for pair in zip(vectors[::2], vectors[1::2])]
        whole = range(len(vectors) * vectors[0].type.lanes)
        return vectors[0] if len(vectors) == 1 else self.shuffle(vectors, whole)

    def _shuffle_pair(self, a: Value, b: Value, picks: Sequence[int | None]) -> Value:
        if a.is_constant and b.is_constant:  # LLVM aborts if it takes that for an interleaved store
            a = self.let(a.type, f"freeze {a}")
        operands = f"{a}, {b}"
        if a.type.lanes == 1:
            whole = f"<1 x {a.type}>"
            a, b = (self.let(x.type, f"bitcast {x} to {whole}") for x in (a, b))
            operands = f"{whole} {a.name}, {whole} {b.name}"
        lanes = ", ".join("i32 poison" if pick is None else f"i32 {pick}" for pick in picks)
        type = Type(a.type.element, len(picks))
        result = self.let(type, f"shufflevector {operands}, <{len(picks)} x i32> <{lanes}>")
        if len(picks) == 1:
            return self.let(type, f"bitcast <1 x {type}> {result.name} to {type}")
        return result

    # Control flow

    def start(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def phi(self, *incoming: tuple[Value, str]) -> Value:
        type = incoming[0][0].type
        edges = ", ".join(f"[{value.name}, %{label}]" for value, label in incoming)
        return self.let(type, f"phi {type} {edges}")

    def branch(
        self,
        condition: Value,
        then: Callable[[], object],
        otherwise: Callable[[], object] = lambda: None,
        is_rare: bool = False,
    ) -> tuple[str, str]:
        """Emit both arms, and return the labels that they end in."""
        name = self.names.numbered("if")
        self.do(f"br {condition}, label %{name}.then, label %{name}.else{_RARE * is_rare}")
        ends = []
        for label, arm in ((f"{name}.then", then), (f"{name}.else", otherwise)):
            self.start(label)
            arm()
            self.do(f"br label %{name}.end")
            ends.append(self.label)
        self.start(f"{name}.end")
        return ends[0], ends[1]

    def rarely(self, condition: Value, rare: Callable[[], Value], usual: Value) -> Value:
        """`rare()` if `condition` holds, and else `usual`. The rare code is kept out of line."""
        name, before = self.names.numbered("rare"), self.label
        self.do(f"br {condition}, label %{name}, label %{name}.end{_RARE}")
        self.start(name)
        taken = rare(), self.label
        self.do(f"br label %{name}.end")
        self.start(f"{name}.end")
        return self.phi(taken, (usual, before))

    def loop(
        self,
        first: Value,
        end: Value,
        initial: Sequence[Value],
        body: Callable[[Value, Sequence[Value]], Sequence[Value]],
        runs: bool = False,
        is_aligned: bool = False,
    ) -> list[Value]:
        """Fold `body(index, carried)` over [first, end), which may be empty unless it `runs`.

        The test is at the bottom, and once ahead of a loop that may be empty, so that a trip takes
        one branch. The code of a loop that `is_aligned` starts on a cache line.
        """
        name, before = self.names.numbered("for"), self.label
        if runs:
            self.do(f"br label %{name}")
        else:
            self.do(f"br {self.binary('icmp slt', first, end)}, label %{name}, label %{name}.end")
        self.start(name)
        head = len(self.lines)
        index, *carried = (self.phi((value, before)) for value in (first, *initial))
        results = body(index, carried)
        following = self.binary("add nsw", index, 1)
        self.do(f"br {self.binary('icmp slt', following, end)}, label %{name}, label %{name}.end")
        if is_aligned:
            self.lines[-1] += ", !llvm.loop !0"
            self.declarations["!0"] = _ALIGNED
        latch = self.label
        for line, value in enumerate((following, *results), head):
            self.lines[line] += f", [{value.name}, %{latch}]"
        self.start(f"{name}.end")
        if runs:
            return list(results)
        return [self.phi((a, before), (b, latch)) for a, b in zip(initial, results)]
