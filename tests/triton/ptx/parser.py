"""Reads PTX into functions, which are lists of instructions."""

import re
from dataclasses import dataclass, field

_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{")
_TABLE = re.compile(r"^\.global \.align \d+ \.b8 (\S+)\[(\d+)\](?: = \{(.*)\})?;", re.M)
_LOCAL = re.compile(r"\.local \.align \d+ \.b8\s+(\w+)\[(\d+)\]")
_STATEMENT = re.compile(r"([\w$]+):(?!:)|(?:@(!?%?\w+)\s+)?([a-z.][\w.:]*)\s*([^;]*);")
_OPERAND = re.compile(r"[{(]([^})]*)[})]|\[\s*([^\s+\]]+)\s*(?:\+\s*(-?\d+))?\s*\]|([^\s,]+)")
_TYPE = re.compile(r"pred|[bus]\d+(x2)?|b?f\d+(x2)?")


@dataclass(frozen=True)
class Address:
    base: str
    offset: int


@dataclass(frozen=True)
class Instruction:
    """`@guard name.modifiers.types operands`. An operand is a word, an Address or a tuple of words."""

    guard: str | None
    name: str
    modifiers: frozenset
    types: tuple
    operands: tuple


@dataclass
class Function:
    parameters: list
    instructions: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)


@dataclass
class Module:
    entry: Function
    functions: dict
    tables: dict  # The bytes of each constant array.
    locals: dict  # The size of each array that every thread has for itself.


def parse(ptx):
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx.split(".section")[0], flags=re.M)
    headers = list(_FUNCTION.finditer(text))
    ends = [header.start() for header in headers[1:]] + [len(text)]
    functions = {header[2]: _function(header[3], text[header.end() : end]) for header, end in zip(headers, ends)}
    (entry,) = (functions[header[2]] for header in headers if header[1] == "entry")
    tables = {
        name: bytes(map(int, re.findall(r"\d+", contents))).ljust(int(size), b"\0")
        for name, size, contents in _TABLE.findall(text)
    }
    return Module(entry, functions, tables, {name: int(size) for name, size in _LOCAL.findall(text)})


def _function(parameters, body):
    function = Function([declaration.split()[-1] for declaration in parameters.split(",") if declaration.strip()])
    for label, guard, opcode, operands in _STATEMENT.findall(body):
        if label:
            function.labels[label] = len(function.instructions)
        elif not opcode.startswith("."):
            name, *rest = opcode.split(".")
            types = tuple(filter(_TYPE.fullmatch, rest))
            modifiers = frozenset(rest).difference(types)
            function.instructions.append(Instruction(guard or None, name, modifiers, types, _operands(operands)))
    return function


def _operands(text):
    return tuple(
        word or (Address(base, int(offset or 0)) if base else tuple(re.findall(r"[^\s,]+", vector)))
        for vector, base, offset, word in _OPERAND.findall(text)
    )
