"""Reads PTX text into one flat list of instructions, with names resolved and calls inlined."""

import re
from typing import NamedTuple

import numpy as np

from .errors import Unsupported

# Where each state space lies among generic addresses: far above any tensor.
CONSTANTS, PARAMETERS, SHARED, LOCAL = (i << 56 for i in (1, 2, 3, 4))

_IGNORED = re.compile(r"//.*|^\s*\.(?:loc|file|pragma)\s.*", re.MULTILINE)
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([$\w]+)\s*\(([^)]*)\)([^{;]*)([{;])")
_VARIABLE = re.compile(
    r"(\.extern\s+)?\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?\.([bsuf])(\d+)\s+"
    r"(?:\.ptr[\s.\w]*?\.align\s+\d+\s+)?([$\w]+)(?:\[(\d*)\])?(?:\s*=\s*\{?([^};]*))?"
)
_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,\s]+")
_SPECIAL = re.compile(r"%(?:n?tid|n?ctaid)\.[xyz]|%laneid")


class Register(NamedTuple):
    name: str  # unique in the kernel
    bits: int  # 1 for a predicate
    negated: bool = False


class Address(NamedTuple):
    base: Register | int
    offset: int


class Instruction(NamedTuple):
    guard: Register | None
    opcode: str
    operands: list  # of Register, Address, Label, int (a literal's bits), or a list of these
    text: str


class Scope:
    """The names of one pair of braces."""

    def __init__(self, parent, suffix):
        self.parent, self.suffix = parent, suffix
        self.names, self.labels = {}, {}
        self.families = {}  # "%r" gives the bits of %r0, %r1, ...

    def find(self, name):
        if name in self.names:
            return self.names[name]
        if bits := self.families.get(name.rstrip("0123456789")):
            self.names[name] = Register(name + self.suffix, bits)
            return self.names[name]
        return self.parent and self.parent.find(name)

    def declare_registers(self, statement):
        kind, names = re.fullmatch(r"\.reg\s+\.(\w+)\s+(.*)", statement, re.DOTALL).groups()
        bits = 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bsuf"))
        for name, count in re.findall(r"([%$\w]+)(<\d+>)?", names):
            if count:
                self.families[name] = bits
            else:
                self.names[name] = Register(name + self.suffix, bits)


class Label(NamedTuple):
    scope: Scope
    name: str

    def position(self):
        """The index of its instruction, which is known once all the text has been read."""
        scope = self.scope
        while scope and self.name not in scope.labels:
            scope = scope.parent
        if not scope:
            raise Unsupported(f"the name {self.name}")
        return scope.labels[self.name]


class Kernel:
    """The one entry of a PTX module."""

    def __init__(self, text):
        self.instructions = []
        self.parameters = []  # the offset and size of each
        self.sizes = dict.fromkeys(("param", "shared", "local"), 0)  # without dynamic shared memory
        self.constants = bytearray()  # the module's variables
        self._scopes = 0
        outside, self._functions = _split(_IGNORED.sub("", text.split(".section")[0]))
        (entry,) = [found for found in self._functions.values() if found.is_entry]
        self.name, self.directives = entry.name, entry.directives
        cluster = re.search(r"\.reqnctapercluster (\d+), 1, 1\b", entry.directives)
        self.cluster = cluster and int(cluster[1])  # its blocks, if the kernel has clusters
        self._module = self._scope(None)
        # Dynamic shared memory comes after the static, which the entry's body may add to.
        static = [x for x in _VARIABLE.finditer(entry.body) if x[2] == "shared"]
        for variable in sorted([*static, *_VARIABLE.finditer(outside)], key=lambda x: bool(x[1])):
            self._declare(variable, self._module)
        for variable in _VARIABLE.finditer(entry.parameters):
            self._declare(variable, self._module, is_of_entry=True)
        self._read(entry.body, self._scope(self._module))
        self.instructions.append(Instruction(None, "exit", [], "the end"))

    def _scope(self, parent):
        self._scopes += 1
        return Scope(parent, f"@{self._scopes}")

    def _declare(self, variable, scope, is_of_entry=False):
        _, space, alignment, _, bits, name, count, values = variable.groups()
        width = int(bits) // 8
        size, alignment = width * (1 if count is None else int(count or 0)), int(alignment or width)
        if space in ("global", "const"):
            self.constants += bytes(-len(self.constants) % 16)
            scope.names[name] = CONSTANTS + len(self.constants)
            numbers = [_literal(x.strip()) % 2**64 for x in values.split(",")] if values else []
            data = np.array(numbers, np.uint64).astype(f"u{width}").tobytes()
            self.constants += data.ljust(size, b"\0")
            return
        start = 0
        if space == "param":  # those of a call are local memory, found by a generic address
            space, start = ("param", PARAMETERS) if is_of_entry else ("local", LOCAL)
        offset = -(-self.sizes[space] // alignment) * alignment
        scope.names[name], self.sizes[space] = start + offset, offset + size
        if is_of_entry:
            self.parameters.append((offset, size))

    def _read(self, body, scope):
        outermost = scope
        for brace, label, statement in _STATEMENT.findall(body):
            if brace:
                scope = self._scope(scope) if brace == "{" else scope.parent
            elif label:
                scope.labels[label] = len(self.instructions)
            elif statement.startswith(".reg"):
                scope.declare_registers(statement)
            elif variable := _VARIABLE.match(statement):
                if variable[2] != "shared":
                    self._declare(variable, scope)
            elif statement.startswith("."):
                raise Unsupported(f"the directive `{statement}`")
            elif statement:
                self._add(statement, scope)
        outermost.labels["return"] = len(self.instructions)

    def _add(self, statement, scope):
        guard, opcode, rest = _INSTRUCTION.match(statement).groups()
        if opcode in ("call", "call.uni") and not guard:
            self._inline(rest, scope)
            return
        if opcode == "ret":
            opcode, rest = "bra", "return"
        operands = [_operand(text, scope) for text in _OPERAND.findall(rest)]
        guard = guard and _operand(guard, scope)
        self.instructions.append(Instruction(guard, opcode, operands, statement))

    def _inline(self, call, caller):
        """The callee's parameters become other names for the caller's variables."""
        results, name, arguments = re.match(r"(\(.*?\))?[\s,]*([$\w]+)(.*)", call, re.S).groups()
        if name not in self._functions:
            raise Unsupported(f"a call of {name}, which the module does not define")
        function, scope = self._functions[name], self._scope(self._module)
        formal = [x[6] for x in _VARIABLE.finditer(f"{function.results} {function.parameters}")]
        actual = re.findall(r"[$\w]+", f"{results or ''} {arguments}")
        scope.names |= zip(formal, map(caller.find, actual), strict=True)
        self._read(function.body, scope)


class _Function(NamedTuple):
    is_entry: bool
    results: str
    name: str
    parameters: str
    directives: str
    body: str


def _split(text):
    """The text outside the functions, and the functions by name."""
    outside, functions, position = "", {}, 0
    while head := _FUNCTION.search(text, position):
        outside, position = outside + text[position : head.start()], head.end()
        if head[6] == ";":  # only a declaration
            continue
        depth = 1
        for brace in re.compile("[{}]").finditer(text, position):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                break
        body, position = text[position : brace.start()], brace.end()
        functions[head[3]] = _Function(head[1] == "entry", *head.groups("")[1:5], body)
    return outside + text[position:], functions


def _literal(text):
    if text[:2] in ("0f", "0d"):
        return int(text[2:], 16)
    if not re.fullmatch(r"-?(0x[0-9a-fA-F]+|0|[1-9]\d*)U?", text):
        raise Unsupported(f"the literal {text}")
    return int(text.rstrip("U"), 0)


def _operand(text, scope):
    if (found := scope.names.get(text)) is not None:
        return found
    if text[0] == "{" or "|" in text:
        return [_operand(part, scope) for part in re.findall(r"[^{}|,\s]+", text)]
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return Address(_operand(base, scope), _literal(offset) if offset else 0)
    if text[0] == "!":
        return _operand(text[1:], scope)._replace(negated=True)
    if text[0] in "-0123456789":
        return _literal(text)
    if (found := scope.find(text)) is not None:
        return found
    if text == "_":  # takes a result that is not wanted
        return Register(text, 64)
    if _SPECIAL.fullmatch(text):
        return Register(text, 32)
    return Label(scope, text)
