"""The straight-line parts of a kernel: expressions, loads, stores and checks, over whole blocks."""

import contextlib
import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator

import torch

from ...ir.expr import TRUE, Combiner, Const, Expr, Load, Negative, Op, Position, Scalar
from ...ir.index import Atom, Index, Lookup, Var, leaves_of
from ...ir.statements import Check, Store, Update
from ...ir.traversal import lookups_in, postorder
from ...ir.values import Value
from . import operations
from .nest import Nest
from .signature import Signature, block_size


class Body:
    """Lines of text, and the names that they have given to expressions.

    An axis `row` is a block of positions, `ROWS` their number, and `row_ok` says which of them exist.
    """

    def __init__(self, nest: Nest, signature: Signature) -> None:
        self._nest, self._signature = nest, signature
        self.lines: list[str] = []
        self.names: ChainMap[Expr, str] = ChainMap()
        self._lookups: ChainMap[Lookup, str] = ChainMap()
        self.evictions: dict[Load, str] = {}
        self._numbers = itertools.count()

    def add(self, line: str) -> None:
        self.lines.append("    " * len(self.names.maps) + line)

    def assign(self, text: str, prefix: str = "t") -> str:
        name = f"{prefix}{next(self._numbers)}"
        self.add(f"{name} = {text}")
        return name

    @contextlib.contextmanager
    def nested(self, header: str) -> Iterator[None]:
        """What is computed inside a loop or a branch is forgotten after it."""
        self.add(header)
        self.names, self._lookups = self.names.new_child(), self._lookups.new_child()
        yield
        self.names, self._lookups = self.names.parents, self._lookups.parents

    def shape(self, axes: Iterable[Var]) -> str:
        chosen = set(axes)
        sizes = [block_size(axis) if axis in chosen else "1" for axis in self._nest.axes]
        return f"[{', '.join(sizes)}]"

    def compute(self, node: Expr) -> None:
        """Name `node`, whose children have names."""
        match node:
            case Const():
                text = operations.constant(node)
            case Scalar():
                text = self._signature.scalars[node] + (" != 0" if node.dtype == torch.bool else "")
            case Position(index):
                text = f"({self.index(index)}).to(tl.int64)"
            case Negative(index):
                text = f"{self.index(index)} < 0"
            case Load():
                text = self.load(node)
            case _:
                assert isinstance(node, Op), node
                text = operations.operation(node, [self.names[arg] for arg in node.args])
        self.names[node] = self.assign(text)

    def missing(self, roots: Iterable[Expr]) -> list[Expr]:
        """What is still to be computed for `roots`, in order."""
        roots = list(roots)
        nodes = list(postorder(roots, self.names))
        # As the mask of an access, TRUE is left unsaid.
        is_used = any(isinstance(node, Op) and TRUE in node.args for node in nodes) or TRUE in roots
        return [node for node in nodes if node is not TRUE or is_used]

    def index(self, index: Index) -> str:
        leaves: dict[Atom, str] = {axis: axis.name for axis in self._nest.axes}
        leaves.update(self._signature.symbols.items())
        leaves.update((lookup, self._lookup(lookup)) for lookup in lookups_in(index))
        return operations.INDICES.format(index, leaves)

    def pointer(self, value: Value, address: Index, dtype: torch.dtype) -> str:
        base = self._signature.pointers[value]
        if dtype != self._signature.element_types[value]:
            base += f".to(tl.pointer_type({operations.type_name(dtype)}))"
        offset = self.index(address)
        return base if address == 0 else f"{base} + {offset if offset.isalnum() else f'({offset})'}"

    def reduce(self, combiner: Combiner, block: str, axis: Var) -> str:
        return f"tl.reduce({block}, {self._nest.axes.index(axis)}, {combiner}, keep_dims=True)"

    def check(self, statement: Check) -> None:
        number = self._nest.kernel.checks.index(statement)
        excused = "".join(f" | ~{mask}" for mask in self._bounds(statement.loops))
        message = re.sub(r"[^\w ,.:()\[\]-]", " ", statement.message, flags=re.ASCII)
        self.add(f'tl.device_assert({self.names[statement.body]}{excused}, "check {number}: {message}")')

    def store(self, statement: Store, axes: tuple[Var, ...]) -> None:
        pointer = self.pointer(statement.result, statement.address, statement.body.dtype)
        if not set(axes) <= set(leaves_of(statement.address)):
            pointer = f"tl.broadcast_to({pointer}, {self.shape(axes)})"
        mask, combiner = (statement.mask, statement.combiner) if isinstance(statement, Update) else (TRUE, None)
        arguments = f"{pointer}, {self.names[statement.body]}, {self._mask(axes, statement.address, mask)}"
        self.add(operations.atomic(combiner, statement.body.dtype, arguments) if combiner else f"tl.store({arguments})")

    def load(self, node: Load) -> str:
        pointer = self.pointer(node.value, node.address, node.dtype)
        mask = self._mask(node.loops, node.address, node.mask)
        if node.loops == {self._nest.column} and not self._nest.contiguous_rows:
            # Each row loads its own copy from the cache, or Triton passes one around in shared memory.
            pointer += " + tl.full([ROWS, 1], 0, INDEX)"
        elif mask and not any(isinstance(leaf, Var) for leaf in leaves_of(node.address)):
            pointer += f" + tl.full({self.shape(())}, 0, INDEX)"  # A mask may be a block only if the pointer is.
        policy = f'eviction_policy="{self.evictions[node]}"' if node in self.evictions else ""
        return f"tl.load({', '.join(filter(None, (pointer, mask, policy)))})"

    def _mask(self, axes: Iterable[Var], address: Index, condition: Expr) -> str:
        in_range = [f"{self._lookup(lookup)}_ok" for lookup in lookups_in(address)]
        return " & ".join([*self._bounds(axes), *in_range, *([] if condition is TRUE else [self.names[condition]])])

    def _bounds(self, axes: Iterable[Var]) -> list[str]:
        chosen = set(axes)
        return [f"{axis}_ok" for axis in self._nest.axes if axis in chosen]

    def _lookup(self, lookup: Lookup) -> str:
        if lookup not in self._lookups:
            source = self.names[lookup.source]
            name = self._lookups[lookup] = self.assign(f"{source}.to(INDEX)", "at")
            self.add(f"{name}_ok = ({source} >= 0) & ({source} < {self.index(lookup.extent)})")
        return self._lookups[lookup]
