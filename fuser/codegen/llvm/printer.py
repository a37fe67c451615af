"""A linearized kernel as LLVM IR, in the form that an optimiser would leave: none is run.

The module exports `void @name(ptr %args, i64 %first, i64 %end)`, which runs the blocks from
`first` up to `end`. Several threads may call it at once, for different blocks. `args` is an array
of 8-byte slots: the buffers' addresses, then the scalars, floats as doubles and the rest as i64.

A buffer that the kernel writes must not overlap another of its buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from fuser.codegen.llvm import avx2 as llvm_avx2
from fuser.codegen.llvm import avx512 as llvm_avx512
from fuser.codegen.llvm import dots as llvm_dots
from fuser.codegen.llvm import masks
from fuser.codegen.llvm import ops as llvm_ops
from fuser.codegen.llvm.builder import I32, I64, POINTER, VOID, Builder, Type, Value, constant
from fuser.errors import InternalError
from fuser.integers import next_power_of_two
from fuser.lower.kernel import (
    FILL,
    FLAG,
    Block,
    Bypass,
    For,
    Hint,
    If,
    Kernel,
    buffer_of,
    frame_bytes,
    gate_of,
    inputs_of,
    loops_in,
    reads_memory,
    roots,
)
from fuser.symbolic import TRUE, DataType, Node, Op, bounds
from fuser.target import CACHE_LINE, PAGE, Target, fills

# The blocks run in a function of their own, because only a parameter can be `noalias`.
# Only with a frame pointer does LLVM align its spills. One that straddles a page is slow, and
# beside streaming stores it slows a whole kernel up to ninefold.
_MODULE = """\
define internal void @"{name}.blocks"({parameters}) nounwind "frame-pointer"="all" {{
{body}
  ret void
}}

define void @"{name}"(ptr %args, i64 %first, i64 %end) nounwind {{
{slots}
  call void @"{name}.blocks"({arguments}i64 %first, i64 %end)
  ret void
}}

{declarations}
"""


def emit_llvm(kernel: Kernel, target: Target) -> str:
    """The module for `kernel`, whose body must be linearized."""
    return _Printer(kernel, target).module()


def _fills_floats(x: Value, lanes: int) -> bool:
    """Whether `x` is whole registers of so many Floats."""
    return x.type.element == "float" and fills(x.type.lanes, lanes)


class _Printer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.target = target
        self.b = Builder()
        self.values: dict[Node, Value] = {}
        self.elements = {
            dtype: llvm_ops.element_type(dtype, kernel.index_bits) for dtype in DataType
        }
        self.block_number = constant(I64, 0)
        self.has_streamed = False

    def module(self) -> str:
        kernel, b = self.kernel, self.b
        parameters: list[str] = []
        slots: list[Type] = []
        for buffer in kernel.buffers:
            pointer = self.values[buffer.node] = self.parameter(POINTER, buffer.node.arg)
            access = "noalias" if buffer.written else "noalias readonly"
            parameters.append(f"ptr {access} {pointer.name}")
            slots.append(POINTER)
        for scalar in kernel.scalars:
            wide = self.parameter(Type("double") if scalar.dtype.is_float else I64, scalar.arg[0])
            self.values[scalar] = self.narrow(wide, scalar.dtype)
            parameters.append(str(wide))
            slots.append(wide.type)
        if size := frame_bytes(kernel.arrays):
            frame = b.let(POINTER, f"alloca [{size} x i8], align {CACHE_LINE}")
        for array in kernel.arrays:
            if array.start is not None:
                self.values[array.node] = b.advance(frame, "i8", array.start)
                continue
            pointer = self.values[array.node] = self.parameter(POINTER, array.node.arg)
            shape = f"[{array.size.arg} x {self.stored(array.node.dtype)}]"
            alignment = max(array.alignment, self.target.vector_bytes)
            b.do(f"{pointer.name} = alloca {shape}, align {alignment}")
        first, end = self.parameter(I64, "first"), self.parameter(I64, "end")
        b.loop(first, end, (), self.run_block)
        if self.has_streamed:
            b.do("fence seq_cst")  # or other cores might not see those stores yet

        loads, arguments = [], []
        for slot, type in enumerate(slots):
            loads.append(f"  %at{slot} = getelementptr i64, ptr %args, i64 {slot}")
            loads.append(f"  %slot{slot} = load {type}, ptr %at{slot}")
            arguments.append(f"{type} %slot{slot}, ")
        return _MODULE.format(
            name=kernel.name,
            parameters=", ".join([*parameters, str(first), str(end)]),
            body="\n".join(b.lines),
            slots="\n".join(loads),
            arguments="".join(arguments),
            declarations="\n".join(b.declarations.values()),
        )

    def parameter(self, type: Type, hint: str) -> Value:
        return Value(type, f"%{self.b.names.like(hint)}")

    def narrow(self, slot: Value, dtype: DataType) -> Value:
        """A scalar argument, from the 8 bytes in which it travels."""
        if dtype.is_reduced:
            return llvm_ops.reduced_bits(self.b, slot, dtype)
        wide = DataType.Double if dtype.is_float else DataType.Int
        return llvm_ops.cast(self.b, slot, wide, dtype, self.elements[dtype])

    def run_block(self, number: Value, _: Sequence[Value]) -> Sequence[Value]:
        self.block_number = self.b.resize(number, self.elements[DataType.Index])
        self.block(self.kernel.body)
        return ()

    # Statements

    def block(self, body: Block) -> None:
        for stmt in body:
            if isinstance(stmt, For):
                self.loop(stmt)
            elif isinstance(stmt, If):
                self.branch(stmt)
            elif stmt.op is Op.STORE and stmt.arg == FILL:
                self.fill(*stmt.operands[:3])
            elif stmt.op is Op.STORE:
                self.store(*stmt.operands, bypass=stmt.arg)
            elif stmt.op is Op.PREFETCH:
                self.prefetch(stmt)
            elif stmt.op is not Op.VERSION:
                self.values[stmt] = self.compute(stmt)

    def branch(self, stmt: If) -> None:
        condition, outer = self.value(stmt.condition), self.values

        def arm(body: Block) -> None:
            self.values = dict(outer)  # it may restate a value, which must not outlast it
            self.block(body)

        self.b.branch(condition, partial(arm, stmt.body), partial(arm, stmt.otherwise))
        self.values = outer

    def loop(self, stmt: For) -> None:
        accumulators = stmt.accumulators
        distinct = {x.name: x for x in accumulators}

        def trip(index: Value, totals: Sequence[Value]) -> list[Value]:
            self.values[stmt.index] = index
            self.values.update(zip(distinct, totals))
            self.block(stmt.body)
            terms = [self.value(x.term) for x in distinct.values()]
            return [
                self.pointwise(x.op, x.term.dtype, (total, term)) if x.op else term
                for x, total, term in zip(distinct.values(), totals, terms)
            ]

        trips = self.value(stmt.trips)
        initial = [self.value(x.initial) for x in distinct.values()]
        outer = dict(self.values)  # the loop may shadow an open one over the same index
        first, runs = constant(trips.type, 0), bounds(stmt.trips)[0] > 0
        # A scalar loop is bound by its instructions, and is slower if they straddle two lines.
        is_scalar = not any(loops_in(stmt.body)) and all(x.lanes == 1 for x in roots(stmt.body))
        results = dict(zip(distinct, self.b.loop(first, trips, initial, trip, runs, is_scalar)))
        self.values = outer | {x.result: results[x.name] for x in accumulators}

    # Values

    def value(self, node: Node) -> Value:
        found = self.values.get(node)
        if found is None:
            found = self.values[node] = self.leaf(node)
        return found

    def leaf(self, node: Node) -> Value:
        type = Type(self.elements[node.dtype], node.lanes)
        match node.op:
            case Op.CONST:
                return llvm_ops.literal(type, node.dtype, node.arg)
            case Op.SPLAT | Op.PACK if all(operand.is_const for operand in node.operands):
                if len(node.operands) == 1:
                    return llvm_ops.literal(type, node.dtype, node.operands[0].arg)
                return Value(type, f"<{', '.join(str(self.value(x)) for x in node.operands)}>")
            case Op.HARDWARE:
                return self.block_number if node.arg == "blockIdx.x" else constant(type, 0)
        raise InternalError(f"a {node.op.name} node is used but not defined: linearize the kernel")

    def compute(self, node: Node) -> Value:
        b = self.b
        if node.op is Op.LOAD:
            return self.load(*node.operands)
        xs = [self.value(operand) for operand in inputs_of(node)]
        source = node.operands[0].dtype
        match node.op:
            case Op.WITHIN:
                return xs[0]
            case Op.WHERE:
                return b.select(xs[0], *map(partial(self.arm, node), node.operands[1:], xs[1:]))
            case Op.SCALE:
                return b.in_pieces(self.target.scale_lanes, partial(llvm_avx512.scale, b), *xs)
            case Op.CAST:
                return self.cast(xs[0], source, node.dtype)
            case Op.BITCAST:
                bits = b.convert("bitcast", self.to_stored(xs[0], source), self.stored(node.dtype))
                return self.from_stored(bits, node.dtype)
            case Op.WORDS:
                return llvm_dots.reinterpret(b, xs[0], 32)
            case Op.DOT:
                return llvm_dots.dot(b, self.target.dot, xs, node.arg)
            case Op.PACK:
                return b.pack(xs)
            case Op.SPLAT:
                return b.splat(xs[0], node.lanes)
            case Op.LANE:
                return b.lane(xs[0], node.arg)
            case Op.SHUFFLE if node.dtype is DataType.Bool:
                return b.shuffle(xs, node.arg)
            case Op.SHUFFLE:
                return masks.shuffle(b, self.target, xs, node.arg, node.dtype.itemsize)
            case Op.ALL:
                word = Type(f"i{xs[0].type.lanes}")
                return b.binary("icmp eq", b.let(word, f"bitcast {xs[0]} to {word}"), -1)
            case Op.PICK:
                return self.pick(node, *xs)
        return self.pointwise(node.op, source, xs)

    def pick(self, node: Node, table: Value, places: Value) -> Value:
        b, given = self.b, node.operands[1]
        is_known = not (given.free or reads_memory(given))
        if self.target.register_bytes == 64 and is_known and node.lanes > 1:
            # LLVM would work them out, and might then pick wrongly: see `masks`.
            places = masks.opaque(b, self.target, places, given.dtype.itemsize)
        if table.type == llvm_avx512.FLOATS and self.target.scale_lanes:
            return llvm_avx512.pick(b, table, places)
        # LLVM makes one permutation of these, where the machine has one.
        low = b.binary("and", places, next_power_of_two(table.type.lanes) - 1)
        each, type = (b.lane(low, k) for k in range(node.lanes)), Type(table.type.element)
        return b.pack([b.let(type, f"extractelement {table}, {x}") for x in each])

    def arm(self, choice: Node, arm: Node, value: Value) -> Value:
        """LLVM would mask a load by the choice, and it would then wait for the test's own loads."""
        test = choice.operands[0]
        is_plain = arm.op is Op.LOAD and gate_of(arm) is TRUE and arm.dtype is not DataType.Bool
        if is_plain and test.lanes > 1 and self.target.register_bytes == 64 and reads_memory(test):
            return masks.opaque(self.b, self.target, value, arm.dtype.itemsize)
        return value

    def cast(self, x: Value, source: DataType, dtype: DataType) -> Value:
        b, native, shuffled = self.b, self.target.bfloat16_lanes, self.target.shuffle_lanes
        if dtype is DataType.BFloat16 and _fills_floats(x, native):
            return llvm_avx512.to_bfloat16(b, x)
        if (source, dtype) == (DataType.BFloat16, DataType.Float) and fills(x.type.lanes, shuffled):
            return b.in_pieces(shuffled, partial(llvm_avx2.from_bfloat16, b), x)
        if DataType.Half in (source, dtype) and not self.target.has_half_casts:
            raise InternalError(f"{self.target.name} cannot cast Half: lowering must")
        return llvm_ops.cast(b, x, source, dtype, self.elements[dtype])

    def pointwise(self, op: Op, dtype: DataType, xs: Sequence[Value]) -> Value:
        b, lanes = self.b, self.target.scale_lanes
        if op in (Op.MIN, Op.MAX) and dtype.is_float:
            if _fills_floats(xs[0], lanes):
                return b.in_pieces(lanes, partial(llvm_avx512.extreme, b, op), *xs)
            # Given a constant, LLVM's own recipe is shorter: it knows which cases cannot arise.
            if not (self.target.has_extremes or any(x.is_constant for x in xs)):
                return llvm_ops.extreme_by_bits(b, op, *xs)
        return llvm_ops.pointwise(b, op, dtype, xs)

    # Memory. A Bool is a byte there, and an Index has 64 bits.

    def stored(self, dtype: DataType) -> str:
        return self.elements[dtype] if dtype.is_float else f"i{dtype.bits}"

    def to_stored(self, value: Value, dtype: DataType) -> Value:
        if dtype.is_float:
            return value
        return self.b.resize(value, self.stored(dtype), dtype.is_signed)

    def from_stored(self, value: Value, dtype: DataType) -> Value:
        if dtype is DataType.Bool:
            return self.b.binary("icmp ne", value, 0)
        return value if dtype.is_float else self.b.resize(value, self.elements[dtype])

    def address(self, memory: Node, offset: Node) -> Value:
        """Not `inbounds`: a masked access or a prefetch may start outside the buffer."""
        base, index = self.value(buffer_of(memory)), self.value(offset)
        instruction = f"getelementptr {self.stored(memory.dtype)}, {base}, {index}"
        return self.b.let(index.type.of("ptr"), instruction)

    def load(self, memory: Node, offset: Node, gate: Node, fallback: Node) -> Value:
        if gate is TRUE and offset.lanes > 1:
            return self.from_stored(self.load_each(memory, offset), memory.dtype)
        b, address = self.b, self.address(memory, offset)
        type = Type(self.stored(memory.dtype), fallback.lanes)
        plain = f"load {type}, {address}, align 1"
        if gate is TRUE and offset.lanes == 1:
            if memory.dtype is DataType.BFloat16 and fills(type.lanes, self.target.shuffle_lanes):
                return llvm_avx2.load_bfloat16(b, address, type.lanes)
            return self.from_stored(b.let(type, plain), memory.dtype)
        otherwise = self.to_stored(self.value(fallback), memory.dtype)

        def read(mask: Node) -> Value:
            if mask is TRUE and offset.lanes == 1:
                return b.let(type, plain)
            lanes = b.splat(self.value(mask), type.lanes)
            if offset.lanes == 1:
                return masks.load(b, self.target, address, lanes, otherwise, memory.dtype.itemsize)
            function = f"llvm.masked.gather.{type.mangled}.{address.type.mangled}"
            return b.call(type, function, address, lanes, otherwise)

        if gate.lanes > 1 or gate is TRUE:
            result = read(gate)
        else:
            loaded: list[Value] = []
            taken, skipped = b.branch(self.value(gate), lambda: loaded.append(read(TRUE)))
            result = b.phi((loaded[0], taken), (otherwise, skipped))
        return self.from_stored(result, memory.dtype)

    def load_each(self, memory: Node, offsets: Node) -> Value:
        """A lane at a time, since a gather instruction is up to half as slow again on a Zen 5."""
        b, base, type = self.b, self.value(buffer_of(memory)), Type(self.stored(memory.dtype))
        indices = (b.lane(self.value(offsets), which) for which in range(offsets.lanes))
        addresses = (b.let(POINTER, f"getelementptr {type}, {base}, {x}") for x in indices)
        return b.pack([b.let(type, f"load {type}, {x}, align 1") for x in addresses])

    def store(
        self, memory: Node, offset: Node, value: Node, gate: Node, *, bypass: Bypass | None
    ) -> None:
        b, address = self.b, self.address(memory, offset)
        stored = self.to_stored(self.value(value), memory.dtype)
        plain = f"store {stored}, {address}, align 1"
        stream = partial(self.stream, stored, address, memory.dtype.itemsize)
        if bypass and bypass.clear_of:
            b.branch(self.lies_clear(memory, bypass), stream, lambda: b.do(plain))
        elif bypass:
            stream()
        elif gate is TRUE and offset.lanes == 1:
            b.do(plain)
        elif gate.lanes == offset.lanes == 1:
            b.branch(self.value(gate), lambda: b.do(plain), is_rare=memory is FLAG)
        else:
            kind = "store" if offset.lanes == 1 else "scatter"
            function = f"llvm.masked.{kind}.{stored.type.mangled}.{address.type.mangled}"
            b.call(VOID, function, stored, address, b.splat(self.value(gate), value.lanes))

    def fill(self, memory: Node, offset: Node, value: Node) -> None:
        b, address, lanes = self.b, self.address(memory, offset), 8 // memory.dtype.itemsize
        element = self.to_stored(self.value(value.operands[0]), memory.dtype)
        word = b.let(I64, f"bitcast {b.splat(element, lanes)} to i64")
        registers = "={di},={cx},0,1,{ax},~{memory},~{dirflag}"
        operands = f"{address}, i64 {value.lanes // lanes}, {word}"
        b.do(f'call {{ptr, i64}} asm sideeffect "rep stosq", "{registers}"({operands})')

    def lies_clear(self, memory: Node, bypass: Bypass) -> Value:
        """The same in every trip, so LLVM takes it out of the loops."""
        b = self.b
        others = (x.node for x in self.kernel.buffers if x.node.arg in bypass.clear_of)
        own, *starts = (b.convert("ptrtoint", self.value(x), "i64") for x in (memory, *others))
        before = b.binary("sub", own, 1)  # an equal offset is harmless
        gaps = (b.binary("and", b.binary("sub", before, x), PAGE - 1) for x in starts)
        tests = [b.binary("icmp uge", gap, bypass.reach) for gap in gaps]
        return reduce(partial(b.binary, "and"), tests)

    def stream(self, value: Value, address: Value, itemsize: int) -> None:
        """A non-temporal store, a register at a time.

        Each is volatile, so that LLVM keeps their order: a core can fill only a few lines at once.

        LLVM makes a plain store of a vector of Half, or of one that has just been narrowed, and
        a line with both kinds of store is very slow. So an empty `asm` hides what the words were.
        """
        b, width, self.has_streamed = self.b, value.type.lanes, True
        lanes = min(width, self.target.vector_bytes // itemsize)
        for first in range(0, width, lanes):
            piece = value if lanes == width else b.shuffle([value], range(first, first + lanes))
            piece = masks.hidden(b, self.target, piece, itemsize)
            at = b.advance(address, value.type.element, first)
            b.do(f"store volatile {piece}, {at}, align {lanes * itemsize}, !nontemporal !{{i32 1}}")

    def prefetch(self, node: Node) -> None:
        addresses = self.address(*node.operands)
        locality = 2 if node.arg == Hint.read_later else 3  # 3 is the nearest cache
        is_write, is_data = node.arg == Hint.write, True
        hints = [constant(I32, hint) for hint in (is_write, locality, is_data)]
        for which in range(addresses.type.lanes):
            self.b.call(VOID, "llvm.prefetch.p0", self.b.lane(addresses, which), *hints)
