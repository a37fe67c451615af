"""A linearized kernel as header-free CUDA C++, for NVRTC, for nvcc and for people.

Arithmetic is scalar. A vector exists only on its way from or to memory, as one of CUDA's
built-in vector types, so that the access is one instruction; lanes narrower than 32 bits are
packed into words. A value that is used once, in its own scope, is printed at its use.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

from fuser.codegen.cuda import ops as cuda_ops
from fuser.codegen.cuda.atomics import atomic_helper, has_vector
from fuser.codegen.cuda.ops import HELPERS, TYPES, fill
from fuser.codegen.cuda.words import Words, rounds_a_float
from fuser.codegen.names import Names
from fuser.errors import InternalError
from fuser.lower.kernel import Block, For, If, Kernel, Stmt, buffer_of, inputs_of, is_leaf
from fuser.symbolic import TRUE, DataType, Node, Op
from fuser.target import WARP, Target

_LONGEST_INLINED = 56  # characters
# These stay where they are. In the arm of a `?:`, a trade would be reached by only some threads.
_FIXED = (Op.LOAD, Op.BUTTERFLY, Op.EXCHANGE, Op.MMA)

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept
    const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast requires return short signed sizeof static static_assert static_cast
    struct switch template this thread_local throw true try typedef typeid typename typeof union
    unsigned using virtual void volatile wchar_t while xor xor_eq
    blockDim blockIdx gridDim threadIdx warpSize
    linux unix stdin stdout stderr EOF INFINITY NAN NULL
"""
_VECTORS = {
    "float": "float",
    "double": "double",
    "int": "int",
    "long long": "longlong",
    "unsigned long long": "ulonglong",
}
_CALL = re.compile(r"(\w+)(?:<[\w, ]+>)?\(")
_RESERVED = frozenset(
    [
        *_KEYWORDS.split(),
        *HELPERS,
        *_CALL.findall(" ".join(row for rows in cuda_ops.ROWS.values() for row in rows.values())),
        *(
            f"{make}{v}{n}"
            for make in ("", "make_")
            for v in (*_VECTORS.values(), "uint")
            for n in "24"
        ),
    ]
)


def emit_cuda(kernel: Kernel, target: Target) -> str:
    """The source of `kernel`, whose body must be linearized."""
    printer = _Printer(kernel, target)
    code = printer.function()
    called = set(_CALL.findall(code))
    helpers = cuda_ops.helpers_for(target.name) | printer.helpers
    return "\n".join([*(helper for name, helper in helpers.items() if name in called), code])


def _inlinable(body: Block) -> set[Node]:
    """The values that have one use, by a plain statement of the scope that computes them."""
    uses: Counter[Node] = Counter()

    def visit(block: Block, terms: Sequence[Node]) -> None:
        local: set[Node] = set()
        operands = list(terms)
        for stmt in block:
            if isinstance(stmt, For):
                carried = stmt.accumulators
                operands += [stmt.trips] * 2 + [x.initial for x in carried]
                # A state's next members are all computed before any is replaced.
                visit(stmt.body, [x.term for x in carried] + [x.term for x in carried if not x.op])
            elif isinstance(stmt, If):
                operands.append(stmt.condition)
                visit(stmt.body, ())
                visit(stmt.otherwise, ())
            else:
                local.add(stmt)
                operands += inputs_of(stmt)
        for node, count in Counter(operands).items():
            uses[node] = max(uses[node], count if node in local else 2)

    visit(body, ())
    return {node for node, count in uses.items() if count == 1 and node.op not in _FIXED}


class _Printer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.target = target
        self.index = DataType.Int32 if kernel.index_bits == 32 else DataType.Int
        self.rows = cuda_ops.ROWS | {DataType.Index: cuda_ops.INDEX_ROWS[self.index]}
        self.inlinable = _inlinable(kernel.body)
        self.names = Names(_RESERVED)
        self.values: dict[Node, str] = {}
        self.words = Words(self.value, lambda x: x in self.values, self.inlinable, target.name)
        self.helpers: dict[str, str] = {}  # those that are written for this kernel
        self.lines: list[str] = []
        self.defined: dict[int, str] = {}  # the variables of plain values, by line
        self.depth = 1
        self.loops = 0  # that are open
        self.scopes = itertools.count()

    def function(self) -> str:
        kernel, parameters = self.kernel, []
        # NVRTC makes the loads through such a pointer `.nc`, which no wait holds back.
        restrict = "" if kernel.is_dependent else " __restrict__"
        if kernel.is_dependent:
            self.line('asm volatile("griddepcontrol.wait;" ::: "memory");')
        for buffer in kernel.buffers:
            name = self.values[buffer.node] = self.names.like(buffer.node.arg)
            const = "" if buffer.written else "const "
            parameters.append(f"{const}{_stored(buffer.node.dtype)}*{restrict} {name}")
        for scalar in kernel.scalars:
            name = self.values[scalar] = self.names.like(scalar.arg[0])
            if scalar.dtype is DataType.Index and self.index is DataType.Int32:
                narrow, name = name, self.names.like(f"{name}_wide")
                self.line(f"int {narrow} = (int){name};")
            parameters.append(f"{TYPES[scalar.dtype]} {name}")
        for array in kernel.arrays:
            name = self.values[array.node] = self.names.like(array.node.arg)
            alignment = max(array.alignment, array.node.dtype.itemsize)
            space = f"alignas({alignment}){' __shared__' * array.shared}"
            self.line(f"{space} {_stored(array.node.dtype)} {name}[{array.size.arg}];")
        self.block(kernel.body)
        bounds = ", ".join(str(x) for x in (math.prod(kernel.block), kernel.resident) if x)
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {kernel.name}('
        listed = ",".join(f"\n    {parameter}" for parameter in parameters)
        return "\n".join([f"{head}{listed}) {{", *self.used_lines(), "}\n"])

    def used_lines(self) -> list[str]:
        """All but the values that nothing reads, because a word was made without them."""
        kept, read = [], set()
        for at, line in reversed(list(enumerate(self.lines))):
            if at not in self.defined or self.defined[at] in read:
                kept.append(line)
                read.update(re.findall(r"\w+", line))
        return kept[::-1]

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def concrete(self, dtype: DataType) -> DataType:
        return self.index if dtype is DataType.Index else dtype

    # Statements

    def block(self, body: Block) -> None:
        first = 2 * next(self.scopes)
        cell_sets = itertools.cycle((first, first + 1))
        for exchanges, run in itertools.groupby(body, _is_exchange):
            if exchanges:
                self.exchange([x for x in run if isinstance(x, Node)], next(cell_sets))
                continue
            for stmt in run:
                self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, For):
            self.loop(stmt)
        elif isinstance(stmt, If):
            self.branch(stmt)
        elif stmt.op is Op.STORE:
            self.store(*stmt.operands)
        elif stmt.op is Op.VERSION:
            if any(x.shared and x.node is buffer_of(stmt) for x in self.kernel.arrays):
                self.barrier()
        elif stmt.op is not Op.PREFETCH:  # a hint for CPUs
            self.define(stmt)

    def exchange(self, nodes: list[Node], cell_set: int) -> None:
        """Neighbouring exchanges share a barrier: a butterfly lies between any that cannot."""
        thread, warps = _thread_number(self.kernel.block), math.prod(self.kernel.block) // WARP
        posted = {x.operands[0]: "" for x in nodes}
        for place, value in enumerate(posted):
            cells = posted[value] = self.names.numbered("cells")
            post = f"post<{self.type(value)}, {warps}, {cell_set}, {place}>"
            self.line(f"const {self.type(value)}* {cells} = {post}({self.value(value)}, {thread});")
        self.barrier()
        for x in nodes:
            group, at = x.arg
            cell = f"{{0}} % {group}" if at is None else str(at)
            if group < warps:  # the block has several rows
                cell = f"{{0}} / {WARP * group} * {group} + {cell}"
            cell = fill(cell, thread)
            self.values[x] = self.names.numbered("v")
            self.line(f"{self.type(x)} {self.values[x]} = {posted[x.operands[0]]}[{cell}];")
        if self.loops:
            self.barrier()

    def barrier(self) -> None:
        if not self.lines or self.lines[-1].strip() != "__syncthreads();":
            self.line("__syncthreads();")

    def nested(self, body: Block) -> None:
        self.depth += 1
        self.block(body)
        self.depth -= 1

    def branch(self, stmt: If) -> None:
        self.line(f"if ({self.value(stmt.condition)}) {{")
        outer = dict(self.values)  # an arm may restate a value, which must not outlast it
        self.nested(stmt.body)
        if stmt.otherwise:
            self.line("} else {")
            self.values = dict(outer)
            self.nested(stmt.otherwise)
        self.line("}")
        self.values = outer

    def loop(self, stmt: For) -> None:
        accumulators = stmt.accumulators
        distinct = {x.name: x for x in accumulators}
        totals = {name: self.names.numbered("acc") for name in distinct}
        for name, x in distinct.items():
            self.line(f"{self.type(name)} {totals[name]} = {self.value(x.initial)};")
        outer = dict(self.values)  # the loop may shadow an open one over the same index
        self.values |= totals
        index = self.values[stmt.index] = self.names.like(stmt.index.arg)
        test = fill("{0} < {1}", index, self.value(stmt.trips))
        self.line("#pragma unroll 1")  # lowering has unrolled all that the schedule wants
        self.line(f"for ({self.type(stmt.index)} {index} = 0; {test}; ++{index}) {{")
        self.loops += 1
        self.nested(stmt.body)
        self.loops -= 1
        for name, x in distinct.items():
            total, term = totals[name], self.value(x.term)
            following = fill(self.row(x.op, name.dtype), total, term) if x.op else term
            self.line(f"  {total} = {following};")
        self.line("}")
        self.values = outer | {x.result: totals[x.name] for x in accumulators}

    def define(self, node: Node) -> None:
        """Give `node` a variable, unless its text can stand at its uses."""
        text = self.compute(node)
        is_trivial = node.op is Op.LANE or text.isidentifier()
        rounds = rounds_a_float(node)  # left at its use, where it may pair up with another
        short = (
            node.lanes == 1
            and node.op is not Op.POINTER
            and (rounds or len(text) <= _LONGEST_INLINED)
        )
        if not (is_trivial or (short and node in self.inlinable)):
            name = self.names.numbered(self.prefix(node))
            if node.op not in _FIXED:
                self.defined[len(self.lines)] = name
            self.line(f"{self.type(node)} {name} = {text};")
            text = name
        self.values[node] = text

    def prefix(self, node: Node) -> str:
        if node.op is Op.LOAD:
            return f"{self.values[buffer_of(node.operands[0])]}_"
        return {DataType.Index: "i", DataType.Bool: "p"}.get(node.dtype, "v")

    # Values

    def type(self, node: Node) -> str:
        if node.op is Op.POINTER:
            return f"const {_stored(node.dtype)}*"
        if node.lanes == 1:
            return TYPES[self.concrete(node.dtype)]
        size = node.lanes * node.dtype.itemsize
        if size & (size - 1) or size > self.target.vector_bytes:
            raise InternalError(
                f"{self.target.name} has no vector of {node.lanes} {node.dtype.name}"
            )
        if node.dtype.itemsize >= 4:
            return f"{_VECTORS[TYPES[node.dtype]]}{node.lanes}"
        return {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}[size]

    def row(self, op: Op, dtype: DataType) -> str:
        row = self.rows.get(dtype, {}).get(op)
        if row is None:
            raise InternalError(f"CUDA has no {op.name} of {dtype.name}: lowering must expand it")
        return row

    def value(self, node: Node) -> str:
        if node in self.values:
            return self.values[node]
        if node.op is Op.CONST:
            return cuda_ops.literal(self.concrete(node.dtype), node.arg)
        if node.op is Op.HARDWARE:
            return f"({self.type(node)}){node.arg}"
        if node.op in (Op.SPLAT, Op.PACK) and is_leaf(node):
            return self.compute(node)
        raise InternalError(f"a {node.op.name} node is used but not defined: linearize the kernel")

    def compute(self, node: Node) -> str:
        match node.op:
            case Op.LOAD if node.arg is not None:
                helper = "load_ahead_in_order" if self.kernel.is_dependent else "load_ahead"
                return f"{helper}(&{self.load(*node.operands)})".replace("&*", "")
            case Op.LOAD:
                return self.load(*node.operands)
            case Op.PACK:
                return self.pack(node, node.operands)
            case Op.SPLAT:
                return self.pack(node, node.operands * node.lanes)
            case Op.LANE:
                return self.lane(node.operands[0], node.arg)
            case Op.WITHIN:
                return self.value(node.operands[1])
            case Op.MMA | Op.PAIRED_FMA | Op.PERMUTE:
                return self.words.call(node)
        if node.lanes > 1 or node.op is Op.SHUFFLE:
            raise InternalError(f"CUDA arithmetic is scalar, but {node.op.name} is on a vector")
        source = node.operands[0].dtype
        is_widening = (node.op, source, node.dtype) == (Op.CAST, DataType.BFloat16, DataType.Float)
        if is_widening and (text := self.words.widened(node.operands[0])):
            return text
        if node.op in (Op.WHERE, Op.POINTER):
            row = "{0} ? {1} : {2}"
        elif node.op is Op.WORDS:
            row = "(int){0}"
        elif node.op is Op.DOT:
            row = f"dp4a_{''.join('us'[signed] for signed in node.arg)}({{1}}, {{2}}, {{0}})"
        elif node.op is Op.BUTTERFLY:
            threads = f"0x{(1 << min(math.prod(self.kernel.block), WARP)) - 1:x}u"
            if node.dtype is DataType.Float:
                row = f"shuffle_xor<{threads}, {node.arg}>({{0}})"
            else:
                row = f"__shfl_xor_sync({threads}, {{0}}, {node.arg})"
        elif node.op is Op.EXP and node.arg:
            row = cuda_ops.exp_row(*node.arg)
        elif node.op is Op.CAST:
            row = cuda_ops.cast_row(self.concrete(source), self.concrete(node.dtype))
        elif node.op is Op.BITCAST:
            row = cuda_ops.bitcast_row(self.concrete(source), self.concrete(node.dtype))
        else:
            row = self.row(node.op, source)
        return fill(row, *map(self.value, node.operands))

    # Vectors

    def lane(self, vector: Node, which: int) -> str:
        text, dtype = self.value(vector), vector.dtype
        if vector.lanes == 1:
            return text
        word, byte = (which, 0) if dtype.itemsize >= 4 else divmod(which * dtype.itemsize, 4)
        if vector.lanes * dtype.itemsize > 4:
            text += f".{'xyzw'[word]}"
        if dtype.itemsize < 4:
            shifted = fill(f"{{0}} >> {8 * byte}", text) if byte else text
            text = fill(f"({_stored(dtype)}){{0}}", shifted)
        return self.from_stored(text, dtype)

    def pack(self, vector: Node, lanes: Sequence[Node]) -> str:
        if len(lanes) == 1:
            return self.value(lanes[0])
        step = max(4 // vector.dtype.itemsize, 1)
        words = [self.words.word(lanes[at : at + step]) for at in range(0, len(lanes), step)]
        if len(words) == 1:
            return words[0]
        gap = "\n" + "  " * (self.depth + 2) if sum(map(len, words)) > _LONGEST_INLINED else ""
        separator = f",{gap}" if gap else ", "
        return f"make_{self.type(vector)}({gap}{separator.join(words)})"

    # Memory. A Bool is a byte there, and an Index has 64 bits.

    def from_stored(self, text: str, dtype: DataType) -> str:
        if dtype is DataType.Bool:
            return fill("{0} != 0", text)
        return text if self.concrete(dtype).bits == dtype.bits else fill("(int){0}", text)

    def place(self, memory: Node, offset: Node, gate: Node, value: Node, const: str = "") -> str:
        if offset.lanes > 1 or gate.lanes > 1:
            raise InternalError("a CUDA access must be dense, with one gate for all of its lanes")
        array = buffer_of(memory)
        is_array = any(x.node is array for x in self.kernel.arrays)
        if value.lanes > 1 and (is_array or self.index is DataType.Int):
            # Given the address of an element, NVRTC splits some of these, and not in every compile.
            at = fill(f"{{0}} >> {value.lanes.bit_length() - 1}", self.value(offset))
            return f"(({const}{self.type(value)}*){self.value(array)})[{at}]"
        element = f"{self.value(array)}[{self.value(offset)}]"
        return element if value.lanes == 1 else f"*({const}{self.type(value)}*)&{element}"

    def load(self, memory: Node, offset: Node, gate: Node, fallback: Node) -> str:
        text = self.place(memory, offset, gate, fallback, "const ")
        if fallback.lanes == 1:
            text = self.from_stored(text, memory.dtype)
        if gate is TRUE:
            return text
        return fill("{0} ? {1} : {2}", self.value(gate), text, self.value(fallback))

    def store(self, memory: Node, offset: Node, value: Node, gate: Node) -> None:
        guard = "" if gate is TRUE else f"if ({self.value(gate)}) "
        op = next((x.atomic for x in self.kernel.buffers if x.node is memory), None)
        if op is None:
            self.line(f"{guard}{self.place(memory, offset, gate, value)} = {self.value(value)};")
            return
        dtype, first = value.dtype, f"&{self.value(memory)}[{self.value(offset)}]"
        if has_vector(dtype, value.lanes, self.target):
            name, self.helpers[name] = atomic_helper(op, dtype, value.lanes, self.type(value))
            self.line(f"{guard}{name}({first}, {self.value(value)});")
            return
        name, self.helpers[name] = atomic_helper(op, dtype, 1, TYPES[dtype])
        for at in range(value.lanes):
            self.line(f"{guard}{name}({first}{f' + {at}' * bool(at)}, {self.lane(value, at)});")


def _is_exchange(stmt: Stmt) -> bool:
    return isinstance(stmt, Node) and stmt.op is Op.EXCHANGE


def _thread_number(block: Sequence[int]) -> str:
    steps = (1, block[0], block[0] * block[1])
    terms = (f"{step} * threadIdx.{x}" for x, step, n in zip("xyz", steps, block) if n > 1)
    return " + ".join(term.removeprefix("1 * ") for term in terms)


def _stored(dtype: DataType) -> str:
    return "unsigned char" if dtype is DataType.Bool else TYPES[dtype]
