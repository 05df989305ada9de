"""A schedule as the text of a Triton kernel.

Block sizes and the type of indices are compile-time parameters, so one text serves many of them. The variable
`row` of a `Block` is a tensor of positions, and `row_ok` says which of those exist.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...ir.expr import TRUE, Const, Expr, Load, Negative, Op, Position, Reduce, Scalar, Scan
from ...ir.index import Atom, Index, Lookup, Var, leaves_of
from ...ir.loops import (
    Active,
    Assert,
    Assign,
    Barrier,
    Bind,
    Block,
    Declare,
    If,
    Instruction,
    Let,
    Local,
    Loop,
    MultiplyBlocks,
    Perform,
    Read,
    Schedule,
    walk,
)
from ...ir.statements import Statement, Store, Update
from ...ir.traversal import lookups_in
from ...ir.values import Value
from ...schedule.monoids import combine
from ..printer import Printer
from . import operations
from .signature import Signature


class Source(NamedTuple):
    """A module's text, and the name of the kernel in it."""

    name: str
    text: str


def print_kernel(schedule: Schedule, signature: Signature) -> Source:
    name, printer = f"{schedule.kernel.name}_kernel", _TritonPrinter(schedule, signature)
    # `shift` is 0, unless several kernels share a launch and each counts its own programs.
    printer.line("program = (tl.program_id(0) + shift).to(INDEX)")
    printer.body(schedule.body)
    parameters = [*signature.names, "shift", *(f"{constant}: tl.constexpr" for constant in signature.constants)]
    functions = "\n\n".join([*printer.functions.values(), printer.function(name, parameters)])
    return Source(name, "\n\n".join([*operations.library_for(functions), functions]))


class _TritonPrinter(Printer):
    indent = "    "

    def __init__(self, schedule: Schedule, signature: Signature) -> None:
        super().__init__()
        self._schedule, self._signature = schedule, signature
        blocks = sorted((node for node in walk(schedule.body) if isinstance(node, Block)), key=lambda node: node.side)
        self._blocks = {node.var: node for node in blocks}
        self._sides = range(blocks[-1].side + 1)
        self._eviction: str | None = None
        self.functions: dict[str, str] = {}  # The combiners of scans.
        self.names[TRUE] = operations.constant(TRUE)  # As the mask of an access, it is left unsaid.

    def function(self, name: str, parameters: Iterable[str]) -> str:
        return "\n".join(["@triton.jit", f"def {name}({', '.join(parameters)}):", *self.lines, ""])

    def evaluate(self, instruction: Instruction) -> None:
        self._eviction = instruction.eviction if isinstance(instruction, Let) else None
        super().evaluate(instruction)

    def instruction(self, node: Instruction) -> None:
        match node:
            case Block():
                self._block(node)
            case Loop(_, (axis,)):
                start, stop, step = map(self._index, (axis.start, axis.stop, axis.step))
                # Triton would count in uint32 up to a literal between 2**31 and 2**32.
                stop = f"tl.full((), {stop}, INDEX)" if isinstance(axis.stop, int) else stop
                with self.scope(f"for {axis.var} in range({start}, {stop}, {step}):"):
                    self.body(node.body)
            case If(condition):
                with self.scope(f"if {self.names[condition]}:"):
                    self.body(node.body)
            case Bind(name, index):
                self.line(f"{name} = {self._index(index)}")
            case Declare(local, Const() as initial):
                self.line(f"{self.local(local)} = {operations.constant(initial, self._shape(local.axes))}")
            case Assign(targets, values):
                for target, value in zip(targets, values):
                    self.line(f"{self.local(target.local)} = {self.names[value]}")
            case Perform(statements):
                for statement in statements:
                    self._statement(statement)
            case MultiplyBlocks(result, left, right):
                total, operands = self.local(result), f"{self.local(left)}, {self.local(right)}"
                self.line(f'{total} = tl.dot({operands}, {total}, input_precision="ieee")')
            case Barrier():
                self.line("tl.debug_barrier()")
            case _:
                assert isinstance(node, Let), node

    def _block(self, node: Block) -> None:
        var, width = node.var, node.width
        spread = "" if len(self._sides) == 1 else ("[:, None]", "[None, :]")[node.side]
        start = f"{self._index(node.start)} + " if node.start != 0 else ""
        self.line(f"{var} = {start}tl.arange(0, {width}){spread}.to(INDEX)")
        inside = f"{var} < {self._index(node.stop)}"
        if node.stop - node.start == width:
            inside = f"tl.full({self._shape([var])}, True, tl.int1)"
        elif node.multiple_of:
            inside = f"({inside}) | ({node.multiple_of} % {width} == 0)"  # Where blocks fit, Triton folds it away.
        self.line(f"{var}_ok = {inside}")
        with self.scope():
            self.body(node.body)

    def _statement(self, statement: Statement) -> None:
        body = self.names[statement.body]
        if isinstance(statement, Assert):
            excused = "".join(f" | ~{mask}" for mask in self._bounds(statement.loops))
            message = re.sub(r"[^\w ,.:()\[\]-]", " ", statement.message, flags=re.ASCII)
            return self.line(f'tl.device_assert({body}{excused}, "check {statement.number}: {message}")')
        assert isinstance(statement, Store)
        pointer = self._pointer(statement.result, statement.address, statement.body.dtype)
        if not statement.loops or not self._blocks.keys() & statement.loops <= set(leaves_of(statement.address)):
            pointer = f"tl.broadcast_to({pointer}, {self._shape(statement.loops)})"
        mask, combiner = (statement.mask, statement.combiner) if isinstance(statement, Update) else (TRUE, None)
        arguments = f"{pointer}, {body}, {self._mask(statement.loops, statement.address, mask) or None}"
        self.line(
            operations.atomic(combiner, statement.body.dtype, arguments) if combiner else f"tl.store({arguments})"
        )

    def expression(self, node: Expr) -> str:
        match node:
            case Active(var):
                return f"{var}_ok"
            case Const():
                text = operations.constant(node)
            case Scalar():
                text = self._signature.scalars[node] + (" != 0" if node.dtype == torch.bool else "")
            case Position(index):
                text = f"({self._index(index)}).to(tl.int64)"
            case Negative(index):
                text = f"{self._index(index)} < 0"
            case Read(local):
                text = self.local(local)
            case Load():
                text = self._load(node)
            case Reduce(combiner, (var,), body):
                text = f"tl.reduce({self._along(var, body)}, {self._blocks[var].side}, {combiner}, keep_dims=True)"
            case Scan(_, Var() as var, body):
                text = f"tl.associative_scan({self._along(var, body)}, 1, {self._combiner(node)})"
            case _:
                assert isinstance(node, Op), node
                text = operations.operation(node, [self.names[arg] for arg in node.args])
        return self._define(text)

    def _along(self, var: Var, node: Expr) -> str:
        """`node` with a lane for each position of `var`. A constant has none, which Triton cannot reduce or scan."""
        name = self.names[node]
        return name if var in node.loops else f"tl.broadcast_to({name}, {self._shape([*node.loops, var])})"

    def _define(self, text: str, prefix: str = "t") -> str:
        name = self.fresh(prefix)
        self.line(f"{name} = {text}")
        return name

    def _combiner(self, scan: Scan) -> str:
        """Prints the scan's combiner as a function, and returns the name of that."""
        name, operands = f"{scan.combiner}_{operations.type_name(scan.dtype)[3:]}", ("a", "b")
        a, b = (Read(Local(operand, scan.dtype), 0) for operand in operands)
        printer, (result,) = (
            _TritonPrinter(self._schedule, self._signature),
            combine(scan.combiner, [a], [b]),
        )
        printer.names.update(zip((a, b), operands))
        printer.evaluate(Let((result,)))
        printer.line(f"return {printer.names[result]}")
        self.functions[name] = printer.function(name, operands)
        return name

    def _load(self, node: Load) -> str:
        pointer = self._pointer(node.value, node.address, node.dtype)
        mask = self._mask(node.loops, node.address, node.mask)
        if node in self._schedule.replicated:
            pointer += f" + tl.full({self._shape(list(self._blocks)[:1])}, 0, INDEX)"
        elif mask and not any(leaf in self._blocks for leaf in leaves_of(node.address)):
            pointer += f" + tl.full({self._shape(())}, 0, INDEX)"  # A mask may be a block only if the pointer is.
        policy = self._eviction and f'eviction_policy="{self._eviction}"'
        return f"tl.load({', '.join(filter(None, (pointer, mask, policy)))})"

    def _pointer(self, value: Value, address: Index, dtype: torch.dtype) -> str:
        base = self._signature.pointers[value]
        if dtype != self._signature.element_types[value]:
            base += f".to(tl.pointer_type({operations.type_name(dtype)}))"
        offset = self._index(address)
        return base if address == 0 else f"{base} + {offset if offset.isalnum() else f'({offset})'}"

    def _mask(self, axes: Iterable[Var], address: Index, condition: Expr) -> str:
        in_range = [f"{self._lookup(lookup)}_ok" for lookup in lookups_in(address)]
        return " & ".join([*self._bounds(axes), *in_range, *([] if condition is TRUE else [self.names[condition]])])

    def _bounds(self, axes: Iterable[Var]) -> list[str]:
        return [f"{axis}_ok" for axis in self._blocks if axis in axes]

    def _shape(self, axes: Iterable[Var]) -> str:
        widths: dict[int, Index] = {node.side: node.width for var, node in self._blocks.items() if var in axes}
        return f"[{', '.join(str(widths.get(side, 1)) for side in self._sides)}]"

    def _index(self, index: Index) -> str:
        def spelled(leaf: Atom) -> str:
            return self._lookup(leaf) if isinstance(leaf, Lookup) else self._signature.symbols.get(leaf) or str(leaf)

        return operations.INDICES.format(index, spelled)

    def _lookup(self, lookup: Lookup) -> str:
        source = self.names[lookup.source]
        if (key := (source, lookup.extent)) not in self.names:
            name = self.names[key] = self._define(f"{source}.to(INDEX)", "at")
            self.line(f"{name}_ok = ({source} >= 0) & ({source} < {self._index(lookup.extent)})")
        return self.names[key]
