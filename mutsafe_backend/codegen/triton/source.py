"""A kernel's text: which rows and columns a program takes, and the order of its work.

Block sizes and the type of indices are compile-time parameters, so one text serves many of them.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...ir.expr import TRUE, Expr, Load, Reduce, identity
from ...ir.index import Var
from ...ir.kernel import Kernel
from ...ir.statements import Check, Partial, Statement, Store, Update
from ...ir.traversal import lookups_in, postorder
from ..emitter import reduction_passes
from . import operations
from .body import Body
from .nest import Nest
from .reductions import Accumulator, SoftmaxAccumulator, padded, reduce_at_once, softmax_normalizers
from .signature import Signature, block_size
from .sweeps import SHORT_LOOP, Sweep


@dataclass(frozen=True)
class Source:
    name: str
    text: str


def write(nest: Nest, signature: Signature, sweep: Sweep) -> Source:
    name = f"{nest.kernel.name}_kernel"
    parameters = [*signature.names, "shift", *(f"{constant}: tl.constexpr" for constant in signature.constants)]
    lines = _Writer(nest, signature, sweep).write()
    function = "\n".join(["@triton.jit", f"def {name}({', '.join(parameters)}):", *lines, ""])
    return Source(name, "\n\n".join([*operations.library_for(function), function]))


class _Writer:
    def __init__(self, nest: Nest, signature: Signature, sweep: Sweep) -> None:
        self.nest, self.signature, self.sweep = nest, signature, sweep
        self.kernel, self.row, self.column = nest.kernel, nest.row, nest.column
        self.body = Body(nest, signature)
        self.partials: dict[Partial, Accumulator] = {}

    def write(self) -> list[str]:
        add, row, column = self.body.add, self.row, self.column
        # `shift` is 0, unless several kernels share a launch and each counts its own programs.
        add("program = (tl.program_id(0) + shift).to(INDEX)")
        if column and self.nest.tiled:
            add(f"tiles = ({self.length(column)} + COLS - 1) // COLS")
            self.place(column, "program % tiles * COLS")
            add("program = program // tiles")
        elif column and self.sweep.is_held:
            self.place(column, None)
        if self.nest.run:
            self.write_run(self.nest.run)
            return self.body.lines
        self.place(row, "program * ROWS")
        if self.sweep is Sweep.RAGGED:
            with self.body.nested(f"if program < {self.length(row)} // ROWS:"):
                add("row_ok = tl.full([ROWS], True, tl.int1)")
                self.write_rows()
        with self.body.nested("else:") if self.sweep is Sweep.RAGGED else contextlib.nullcontext():
            self.write_rows()
        return self.body.lines

    def write_run(self, run: int) -> None:
        """Loop over the program's run of rows, and store its partials."""
        body, is_held = self.body, self.sweep.is_held
        if is_held:
            self.compute(_roots(self.kernel.statements), unless=self.row)
        for partial in self.kernel.partials:
            axes = self.axes(partial)
            if is_held or self.column not in axes:
                is_long = run > SHORT_LOOP
                self.partials[partial] = Accumulator(body, partial.combiner, partial.body, axes, is_long=is_long)
        body.add(f"begin = program * {run}")
        body.add(f"end = tl.minimum(begin + {run}, {self.length(self.row)})")
        fetched = self.fetch("begin")
        with body.nested("for row_start in range(begin, end, ROWS):"):
            following = self.fetch("row_start + ROWS")
            body.names.update(fetched)
            self.place(self.row, "row_start", end="end", multiple_of=run)
            self.write_rows()
            for load, name in fetched.items():
                body.add(f"{name} = {following[load]}")
        for partial, accumulator in self.partials.items():
            total = accumulator.finish(self.row)
            pointer, mask = self.partial_target(partial)
            body.add(f"tl.store({pointer}, {total}, {mask})")

    def fetch(self, start: str) -> dict[Expr, str]:
        """Load what is read ahead for the block of rows at `start`, which may lie beyond the run's end."""
        if self.sweep is not Sweep.READ_AHEAD:
            return {}
        self.place(self.row, start, end="end", multiple_of=None)
        return {load: self.body.assign(self.body.load(load), "ahead") for load in self.nest.streams}

    def write_rows(self) -> None:
        """Everything for one block of rows."""
        statements = self.kernel.statements
        if self.sweep.is_held:
            # Warps meet in each reduction, and a load that came after one could not overlap those before it.
            self.compute(_loads_before_reductions(self.kernel))
            self.perform(statements)
            return
        by_element = [statement for statement in statements if self.column in self.axes(statement)]
        normalizers = {} if self.sweep is Sweep.LONG else softmax_normalizers(self.kernel)
        passes = [[r for r in each if r not in normalizers.values()] for each in reduction_passes(self.kernel)]
        passes = [reductions for reductions in passes if reductions]
        policies = _eviction_policies(self.nest, [*([r.body for r in each] for each in passes), _roots(by_element)])
        for reductions, policy in zip(passes, policies):
            self.body.evictions = policy
            self.write_pass(reductions, normalizers)
        self.body.evictions = policies[-1]
        self.compute(_roots(statements), unless=self.column)
        if by_element:
            with self.column_loop():
                self.perform(by_element)
        self.perform([statement for statement in statements if statement not in by_element])

    def write_pass(self, reductions: Sequence[Reduce], normalizers: Mapping[Reduce, Reduce]) -> None:
        assert self.column
        body, axes, is_long = self.body, self.nest.axes, self.sweep is Sweep.LONG
        terms = [node.body for node in reductions]
        self.compute(terms, unless=self.column)
        accumulators = [
            SoftmaxAccumulator(body, node.body, normalizers[node], axes)
            if node in normalizers
            else Accumulator(body, node.combiner, node.body, axes, is_long=is_long)
            for node in reductions
        ]
        with self.column_loop():
            self.compute(terms)
            for accumulator in accumulators:
                accumulator.step(self.column)
        for node, accumulator in zip(reductions, accumulators):
            body.names[node] = accumulator.finish(self.column)

    def perform(self, statements: Sequence[Statement]) -> None:
        """Evaluate all of the statements, and only then let any of them store."""
        self.compute(_roots(statements))
        for statement in statements:
            if isinstance(statement, Check):
                self.body.check(statement)
            elif isinstance(statement, Partial) and statement in self.partials:
                self.partials[statement].step(self.row)
            elif isinstance(statement, Partial):
                self.accumulate_in_memory(statement)
        stores = [s for s in statements if isinstance(s, Store) and not isinstance(s, Partial)]
        # The threads that load an element need not be the one that stores over it. A lone pointwise
        # store waits for its own loads, and nothing else depends on them.
        if stores and (len(self.kernel.statements) > 1 or (self.column and not self.nest.tiled)):
            self.body.add("tl.debug_barrier()")
        for store in stores:
            self.body.store(store, self.axes(store))

    def compute(self, roots: Iterable[Expr], *, unless: Var | None = None) -> None:
        """Compute `roots`, or as much of them as does not depend on the axis `unless`."""
        for node in self.body.missing(roots):
            if unless in node.loops:
                continue
            if isinstance(node, Reduce):
                assert self.column
                self.body.names[node] = reduce_at_once(self.body, node, self.column)
            else:
                self.body.compute(node)

    def accumulate_in_memory(self, partial: Partial) -> None:
        """A program that loops over its columns has no registers for their partials, so these stay in the result."""
        body, combiner = self.body, partial.combiner
        total = body.assign(body.reduce(combiner, padded(body, combiner, partial.body, self.row), self.row))
        pointer, mask = self.partial_target(partial)
        neutral = operations.constant(identity(combiner, partial.body.dtype))
        earlier = body.assign(f"tl.load({pointer}, {mask} & (row_start > begin), {neutral})")
        body.add("tl.debug_barrier()")
        body.add(f"tl.store({pointer}, {combiner}({earlier}, {total}), {mask})")
        body.add("tl.debug_barrier()")

    def partial_target(self, partial: Partial) -> tuple[str, str]:
        """The pointer and the mask for this program's part of the result."""
        body, columns = self.body, self.axes(partial)[1:]
        pointer = body.pointer(partial.result, partial.address, partial.body.dtype)
        pointer += f" + program * ({body.index(partial.result.layout.strides[0])})"
        return f"tl.broadcast_to({pointer}, {body.shape(columns)})", "col_ok" if columns else "None"

    def axes(self, statement: Statement) -> tuple[Var, ...]:
        return self.nest.axes if self.column in statement.loops else (self.row,)

    def length(self, axis: Var) -> str:
        return self.signature.lengths.get(axis, str(axis.extent))

    def place(self, axis: Var, start: str | None, *, end: str | None = None, multiple_of: int | None = 0) -> None:
        """Define a block of `axis`. Given an `end`, that is the axis's length or a multiple of `multiple_of`.

        With None for that, the block may start beyond the end.
        """
        size = block_size(axis)
        spread = "" if not self.column else "[:, None]" if axis is self.row else "[None, :]"
        self.body.add(f"{axis} = {f'{start} + ' if start else ''}tl.arange(0, {size}){spread}.to(INDEX)")
        inside, extent = f"{axis} < {end or self.length(axis)}", axis.extent
        if axis not in self.signature.lengths and isinstance(extent, int) and extent and multiple_of is not None:
            # Where the blocks fit exactly, Triton folds the mask away.
            inside = f"({inside}) | ({math.gcd(extent, multiple_of)} % {size} == 0)"
        self.body.add(f"{axis}_ok = {inside}")

    @contextlib.contextmanager
    def column_loop(self) -> Iterator[None]:
        assert self.column
        # Triton would count in uint32 up to a literal between 2**31 and 2**32.
        end = self.signature.lengths.get(self.column) or f"tl.full((), {self.column.extent}, INDEX)"
        with self.body.nested(f"for col_start in range(0, {end}, COLS):"):
            self.place(self.column, "col_start")
            yield


def _eviction_policies(nest: Nest, loops: Sequence[Iterable[Expr]]) -> list[dict[Load, str]]:
    """For each loop over the columns, given its roots: keep in the cache what a later loop loads again."""
    reductions = {node for node in nest.kernel.nodes if isinstance(node, Reduce)}
    loaded = [set(postorder(roots, reductions)) for roots in loops]
    policies: list[dict[Load, str]] = [{} for _ in loaded]
    for load in nest.streams:
        *earlier, last = [policy for policy, nodes in zip(policies, loaded) if load in nodes]
        for policy in earlier:
            policy[load], last[load] = "evict_last", "evict_first"
    return policies


def _loads_before_reductions(kernel: Kernel) -> list[Load]:
    late: set[Expr] = set()
    for node in kernel.nodes:
        if isinstance(node, Reduce) or not late.isdisjoint(node.children):
            late.add(node)
    return [load for load in kernel.loads if load not in late] if late else []


def _roots(statements: Iterable[Statement]) -> Iterator[Expr]:
    for statement in statements:
        yield statement.body
        if isinstance(statement, Store):
            yield from (lookup.source for lookup in lookups_in(statement.address))
        if isinstance(statement, Update) and statement.mask is not TRUE:
            yield statement.mask
