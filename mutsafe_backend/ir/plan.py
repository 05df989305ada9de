"""Plans: all that a compiled graph does, in order, with every value assigned to memory.

A plan is plain data, like its program. The launcher prints its steps as they stand, so what the checker has
proved of a plan holds of what runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .kernel import Kernel
from .program import EMPTY, Call, External, Program, defined_by
from .statements import Statement, roots_of
from .traversal import postorder
from .values import Host, Origin, Value, View

# The calls that can leave their result in a buffer of the plan's, each with the function that takes it as `out=`.
# For `EMPTY`, allocating that buffer is all there is to do.
OUT_FORMS: Mapping[str | External, str | None] = {
    "aten.mm.default": "torch.mm",
    "aten.addmm.default": "torch.addmm",
    "aten.bmm.default": "torch.bmm",
    EMPTY: None,
}


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """A block of memory, made for the value `first`: an input, a call's result, or a new allocation.

    Distinct buffers share no memory that is written, but for what a call's result borrows. All
    values in a buffer have their address 0 at its start.
    """

    name: str
    first: Value

    def __repr__(self) -> str:
        return self.name


Placement: TypeAlias = Mapping[Value, Buffer]


@dataclass(frozen=True, eq=False)
class Allocate:
    """A step that gives a buffer new memory, in the layout of its first value."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Free:
    """A step that drops the plan's references to buffers and hosts, which no later step may name.

    Memory outlives this while the caller or a borrowing result refers to it, since tensors are reference-counted.
    """

    items: tuple[Buffer | Host, ...]


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a kernel. An `Update` only writes its own elements, so its buffer must hold its destination."""

    kernel: Kernel
    memory: Placement  # For each of `kernel.values`.

    @property
    def origin(self) -> Origin:
        return self.kernel.origins[-1]


@dataclass(frozen=True, eq=False)
class Batch:
    """A step that runs launches on one device, in any order or at once. See also `Kernel.runs_alone`."""

    launches: tuple[Launch, ...]


@dataclass(frozen=True, eq=False)
class Invoke:
    """A step that runs a call. The buffer of each value in `call.updates` must hold the value that it starts from."""

    call: Call
    memory: Placement  # For each value that it views, returns or updates.
    out: bool = False  # Whether its one result goes to an allocated buffer. Otherwise results bring their own memory.

    @property
    def origin(self) -> Origin:
        return self.call.origin

    @property
    def only_allocates(self) -> bool:
        """Whether the allocation of its result has left it nothing to do."""
        return self.out and not OUT_FORMS[self.call.function]


@dataclass(frozen=True, eq=False)
class Copy:
    """A step that copies the elements of `value.layout` from one buffer to the same addresses in another."""

    value: Value
    source: Buffer
    target: Buffer
    reason: str
    origin: Origin


Step: TypeAlias = Allocate | Free | Batch | Invoke | Copy
Work: TypeAlias = Launch | Invoke | Copy


@dataclass(frozen=True, eq=False)
class Plan:
    """The steps that carry out `program`, which gives the interface and the meaning."""

    program: Program
    entry: Placement  # For each of `program.given`.
    steps: tuple[Step, ...]
    exit: Placement  # For each value in `program.results`.
    # The donated inputs that the steps write over. On entry, each is cloned if anybody else still holds it.
    taken: frozenset[Buffer] = frozenset()

    @property
    def work(self) -> list[Work]:
        """The launches, calls and copies, in order."""
        return [work for step in self.steps for work in work_in(step)]

    def __getstate__(self) -> tuple[Any, ...]:
        """The fields, after every expression from the leaves up, so that pickle never recurses down a deep one."""
        fused = (statement for work in self.work if isinstance(work, Launch) for statement in work.kernel.statements)
        statements = (node for node in (*self.program.nodes, *fused) if isinstance(node, Statement))
        return list(postorder(roots_of(statements))), vars(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(state[1])


def work_in(step: Step) -> Sequence[Work]:
    if isinstance(step, Batch):
        return step.launches
    return (step,) if isinstance(step, Invoke | Copy) else ()


def buffers_of(work: Work) -> list[Buffer]:
    return [work.source, work.target] if isinstance(work, Copy) else list(work.memory.values())


def hosts_of(work: Work) -> list[Host]:
    """The hosts that a launch or a call takes or returns."""
    if isinstance(work, Launch):
        return [scalar.host for scalar in work.kernel.scalars]
    items = (*work.call.operands, *defined_by(work.call)) if isinstance(work, Invoke) else ()
    return [item for item in items if isinstance(item, Host)]


def written_by(work: Work) -> list[Buffer]:
    """The buffers that a launch or a copy stores to, or that a call updates."""
    if isinstance(work, Launch):
        return [work.memory[store.result] for store in work.kernel.stores]
    return [work.target] if isinstance(work, Copy) else [work.memory[value] for value in work.call.updates]


def returned_by(step: Invoke) -> list[Buffer]:
    """The buffers of a call's results."""
    return [step.memory[each.item.value] for each in step.call.returns if isinstance(each.item, View)]
