"""PTX text to a listing: functions, their instructions, and what each name stands for.

Operands stay text, since their meaning depends on the instruction. Each instruction keeps the
scope it was written in, because inline assembly reuses register and label names inside braces.
"""

from __future__ import annotations

import math
import re
from collections import ChainMap, Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fuser.sim.faults import SimulatorError, Unsupported
from fuser.sim.ptx.types import TYPES, DType, Value, uniform

ALIGNMENT = 256  # of every frame and table: more than any declaration asks for
CARRY = "carry flag"  # the register behind add.cc and addc, under a name that PTX cannot spell
_DYNAMIC_ALIGNMENT = 1024  # the most that swizzled tiles ask for
_GAP = 16  # left before each variable, so that a small overrun lands in none


class Register(NamedTuple):
    number: int
    dtype: DType


class Label(NamedTuple):
    position: int  # of the next instruction


class Variable(NamedTuple):
    """Named bytes. The offset is within a frame, or a layout of the variable's space."""

    name: str
    space: str  # "local", "param", "shared", "global" or "const"
    offset: int
    size: int


class Location(NamedTuple):
    """A place in the CUDA source."""

    file: int
    line: int
    column: int


Scope = ChainMap[str, Register | Label | Variable]


class Instruction(NamedTuple):
    line: int
    text: str
    guard: str | None  # "%p1" or "!%p1"
    opcode: str
    operands: list[str]
    scope: Scope
    function: str
    number: int  # in the module, from 1
    origin: tuple[Location, ...]  # its own place, then the calls through which it was inlined

    def __str__(self) -> str:
        return _locate(self.line, self.text)


@dataclass
class Layout:
    """Variables laid out one after another."""

    variables: list[Variable] = field(default_factory=list)
    size: int = 0

    def add(self, name: str, space: str, size: int, alignment: int) -> Variable:
        offset = round_up(self.size + _GAP, alignment)
        self.variables.append(Variable(name, space, offset, size))
        self.size = offset + size
        return self.variables[-1]


@dataclass
class Function:
    """A kernel or a device function. Only a kernel's own parameters lie outside its frame."""

    name: str
    is_kernel: bool
    parameters: list[Variable] = field(default_factory=list)
    results: list[Variable] = field(default_factory=list)
    frame: Layout = field(default_factory=Layout)
    registers: list[Register] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    bounds: dict[str, tuple[int, ...]] = field(default_factory=dict)  # such as "maxntid"

    @cached_property
    def mentions(self) -> Counter[str]:
        """How often the instructions spell each name."""
        return Counter(re.findall(r"[\w$%]+", " ".join(each.text for each in self.instructions)))


@dataclass
class Listing:
    functions: dict[str, Function] = field(default_factory=dict)
    tables: Layout = field(default_factory=Layout)  # the module's .global and .const variables
    shared: Layout = field(default_factory=Layout)  # of all its functions
    dynamic: list[str] = field(default_factory=list)  # the names of dynamic shared memory
    instructions: list[Instruction] = field(default_factory=list)  # of all its functions
    files: dict[int, str] = field(default_factory=dict)  # the names of its sources
    initializers: list[tuple[Variable, DType, list[str]]] = field(default_factory=list)

    @property
    def dynamic_offset(self) -> int:
        """Every .extern .shared name stands for this address, after all static variables."""
        return round_up(self.shared.size + _GAP, _DYNAMIC_ALIGNMENT)

    def shared_with(self, dynamic_bytes: int) -> Layout:
        if not self.dynamic:
            return self.shared
        variable = Variable(self.dynamic[0], "shared", self.dynamic_offset, dynamic_bytes)
        return Layout([*self.shared.variables, variable], variable.offset + dynamic_bytes)


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<open>\{) | (?P<close>\})
      | (?P<label>[\w$%]+)\s*:
      | (?P<location>\.loc\b[^\n]*) | (?P<file>\.file\b[^\n]*)
      | (?P<remark>\.(?:version|target|address_size)\b[^\n]* | \.pragma[^;]*; | \.section[^}]*\})
      | (?P<prototype>(?:\.\w+\s+)?\.func\b[^{;]*;)
      | (?P<header>(?:\.\w+\s+)?\.(?:entry|func)\b[^{;]*)\{
      | (?P<declaration>\.[^;]*);
      | (?P<instruction>[@a-z][^;]*);
      | (?P<unknown>\S[^\n]*)
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(
    r"""\.(?P<kind>entry|func)\s* (?:\((?P<results>[^)]*)\))?\s*
        (?P<name>[\w$]+)\s* (?:\((?P<parameters>[^)]*)\))?""",
    re.VERBOSE,
)
_DECLARATION = re.compile(
    r"(?P<directives>(?:\.align\s+\d+\s*|\.\w+\s*)+)(?P<names>[^=]+)(?:=(?P<values>.*))?", re.DOTALL
)
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_LOCATION = re.compile(r"\s(\d+)\s+(\d+)\s+(\d+)")
_FILE = re.compile(r'(\d+)\s+"([^"]*)"')
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")


def read(ptx: str) -> Listing:
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
    reader = _Reader()
    line, counted = 1, 0
    for match in _STATEMENT.finditer(text):
        kind = str(match.lastgroup)
        line += text.count("\n", counted, match.start(kind))
        counted = match.start(kind)
        try:
            reader.accept(kind, match[kind], line)
        except Unsupported as error:
            raise SimulatorError(f"{error}\n  {_locate(line, match[kind])}") from None
    if reader.function is not None:
        raise SimulatorError(f"the PTX ends inside {reader.function.name}: pass the whole module")
    listing = reader.listing
    for name in listing.dynamic:  # only now is the end of the static variables known
        reader.scope[name] = Variable(name, "shared", listing.dynamic_offset, 0)
    return listing


class _Reader:
    """The function and scope that the next statement belongs to."""

    def __init__(self) -> None:
        self.listing = Listing()
        self.function: Function | None = None
        self.scope: Scope = ChainMap()
        self.origin: tuple[Location, ...] = ()
        self.origins: dict[Location, tuple[Location, ...]] = {}  # the latest for each place

    def accept(self, kind: str, text: str, line: int) -> None:
        function = self.function
        if kind == "instruction" and function and (parts := _INSTRUCTION.match(text)):
            guard, opcode, rest = parts.groups()
            operands = _OPERAND.findall("".join(rest.split()))
            place = function.name, len(self.listing.instructions) + 1, self.origin
            instruction = Instruction(line, text, guard, opcode, operands, self.scope, *place)
            function.instructions.append(instruction)
            self.listing.instructions.append(instruction)
        elif kind == "location" and (places := _LOCATION.findall(text)):
            self._move_to(*(Location(*map(int, place)) for place in places[:2]))
        elif kind == "file" and (file := _FILE.search(text)):
            self.listing.files[int(file[1])] = file[2]
        elif kind == "label" and function:
            self.scope[text] = Label(len(function.instructions))
        elif kind == "open" and function:
            self.scope = self.scope.new_child()
        elif kind == "close" and function:
            self.scope = self.scope.parents
            if len(self.scope.maps) == 1:
                self.function = None
        elif kind == "declaration":
            self._declare(text, function.frame if function else self.listing.tables)
        elif kind == "header" and (header := _HEADER.search(text)):
            self._begin_function(header)
        elif kind not in ("remark", "prototype"):
            raise Unsupported("this is not a PTX statement, or it is out of place")

    def _move_to(self, place: Location, call: Location | None = None) -> None:
        callers = self.origins.get(call, (call,)) if call else ()
        self.origin = self.origins[place] = (place, *callers)

    def _begin_function(self, header: re.Match[str]) -> None:
        function = Function(header["name"], is_kernel=header["kind"] == "entry")
        self.function = self.listing.functions[function.name] = function
        self.scope = self.scope.new_child()
        self.origin = ()
        self._add_register(function, CARRY, TYPES["pred"])
        layout = Layout() if function.is_kernel else function.frame
        space = "param" if function.is_kernel else "local"
        for group, found in (("parameters", function.parameters), ("results", function.results)):
            for text in re.findall(r"\.[^,]+", header[group] or ""):
                self._declare(text, layout, space)
                found.append(layout.variables[-1])
        for bound, extents in re.findall(
            r"\.(maxntid|reqntid|minnctapersm)([\d\s,]+)", header.string
        ):
            function.bounds[bound] = tuple(map(int, extents.split(",")))

    def _declare(self, text: str, layout: Layout, parameter_space: str = "local") -> None:
        parts = _DECLARATION.fullmatch(text)
        words = re.findall(r"\w+", parts["directives"]) if parts else []
        if parts and words[:2] == ["extern", "shared"]:
            self.listing.dynamic += re.findall(r"([\w$]+)\s*(?:\[\s*\]\s*)?(?:,|$)", parts["names"])
            return
        space = next((word for word in words if word not in ("visible", "weak")), "")
        dtype = next((TYPES[word] for word in words if word in TYPES), None)
        spaces = "shared", *(("reg", "local", "param") if self.function else ("global", "const"))
        if space == "shared":
            layout = self.listing.shared
        if not parts or dtype is None or space not in spaces or {"v2", "v4"} & set(words):
            raise Unsupported(
                "the simulator knows only scalar .reg, and .local, .param, .global, .const and "
                ".shared variables: run this kernel on a GPU"
            )
        for name in "".join(parts["names"].split()).split(","):
            if space == "reg" and self.function:
                stem, _, count = name.rstrip(">").partition("<")
                for each in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                    self._add_register(self.function, each, dtype)
                continue
            stem, *extents = name.replace("]", "").split("[")
            size = dtype.itemsize * math.prod(map(integer, extents))
            alignment = int(words[words.index("align") + 1]) if "align" in words else 1
            home = parameter_space if space == "param" else space
            variable = layout.add(stem, home, size, max(alignment, dtype.itemsize))
            self.scope[stem] = variable
            if parts["values"]:
                values = re.findall(r"[^\s{},]+", parts["values"])
                self.listing.initializers.append((variable, dtype, values))

    def _add_register(self, function: Function, name: str, dtype: DType) -> None:
        self.scope[name] = register = Register(len(function.registers), dtype)
        function.registers.append(register)


def integer(text: str) -> int:
    digits = text.removesuffix("U")
    try:
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    except ValueError:
        raise Unsupported(f"{text!r} is neither a declared name nor a number") from None


def literal(text: str, dtype: DType) -> Value:
    """A constant operand. Floats are usually spelled by their bits: 0f3F800000, 0d3FF0..."""
    if text[:2].lower() in ("0f", "0d"):
        value = uniform(integer("0x" + text[2:]), TYPES["f32" if text[1] in "fF" else "f64"])
        return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)
    if dtype.kind == "f" and re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", text, re.IGNORECASE):
        return np.array([float(text)], dtype)
    return uniform(integer(text), dtype)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _locate(line: int, text: str) -> str:
    return f"PTX line {line}: {' '.join(text.split())}"
