"""Programs: a pure list of statements and library calls over immutable values.

A program is plain data. It names the functions that it calls, and refers to any other object as an `External`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .index import Symbol
from .statements import Check, Define, Statement, Store, Update
from .values import Host, Origin, Value, View

# Steps from an object to a part of it: a key to subscript with, or a method to call and its arguments.
Path: TypeAlias = tuple[int | str | tuple[Any, ...], ...]

EMPTY = "torch.empty_strided"  # The function of a call that defines a value with unspecified contents.
ONEDNN_PRODUCT = "mutsafe_backend.runtime.intrinsics.onednn_product"


@dataclass(frozen=True)
class External:
    """An object that has no name, such as a tensor constant, by its place in a table that travels beside the plan."""

    index: int


@dataclass(frozen=True)
class Named:
    """An argument that is an operator or a function, by its name."""

    name: str


@dataclass(frozen=True, eq=False)
class Returned:
    """Something that a call returns, found at `path` in its result.

    It is fresh memory, unless `borrows` names values whose memory it may share or may still be reading,
    as a collective does until its wait. Then each use of it is also a read of all of those values,
    and nothing is written over it.
    """

    item: View | Host | Symbol
    path: Path
    borrows: tuple[Value, ...] = ()
    is_inset: bool = False  # It has an offset in its storage, which anything written over it would inherit.


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """A call of a library function.

    Arguments are views, hosts, indices, plain constants, `Named`s, `External`s, and lists, tuples or dicts of those.

    `updates` maps each value that the call makes by writing to the value that it starts from. An
    argument that views one of the former is memory that holds the latter on entry, and the call
    may read and write its elements. It only reads all other views.
    """

    function: str | External  # Such as "aten.mm.default" or "operator.add".
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    returns: tuple[Returned, ...] = ()
    updates: Mapping[Value, Value] = field(default_factory=dict)
    origin: Origin
    ordered: bool = False  # It has an effect beyond its results: it is kept, in order with others like it.
    barrier: bool = False  # It defines or checks sizes, so nothing after it may run before it.
    reason: str = ""  # Why no kernel does its work.

    @functools.cached_property
    def operands(self) -> list[View | Host]:
        return [leaf for leaf in flatten((self.args, self.kwargs)) if isinstance(leaf, View | Host)]


Node: TypeAlias = Statement | Call


@dataclass(frozen=True, eq=False)
class Output:
    """A tensor that the program returns. An output listed twice is one tensor object."""

    view: View
    is_view: bool = False  # Whether autograd is to see it as a view of the tensor that owns the memory.


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    """One lowered AOT graph.

    Outputs share memory exactly when they view the same value. An output is an input's memory exactly
    when it views that input's final value: its entry in `obligations`, or else the input itself.
    """

    inputs: tuple[View | Host, ...]
    symbols: Mapping[Symbol, Path]  # Where in the list of inputs each is found.
    constants: Mapping[Value | Host, External]
    nodes: tuple[Node, ...]
    obligations: Mapping[Value, Value]  # Each updated input, and the value of its layout that it ends up holding.
    outputs: tuple[Any, ...]  # `Output`s, hosts, indices and constants.
    # Inputs that the program may treat as its own memory.
    donated: frozenset[Value] = frozenset()

    @property
    def given(self) -> list[Value]:
        """The values that exist on entry."""
        inputs = [item.value for item in self.inputs if isinstance(item, View)]
        return inputs + [item for item in self.constants if isinstance(item, Value)]

    @property
    def results(self) -> list[Value | Host]:
        """What the outputs refer to."""
        items = (output.view.value if isinstance(output, Output) else output for output in self.outputs)
        return [item for item in items if isinstance(item, Value | Host)]

    @property
    def left_to_caller(self) -> list[Value | Host]:
        """The results, and what the updated inputs end up holding."""
        return [*self.results, *self.obligations.values()]

    @property
    def given_hosts(self) -> list[Host]:
        return [item for item in (*self.inputs, *self.constants) if isinstance(item, Host)]

    @property
    def computed(self) -> set[Value]:
        """The values that statements define from scratch."""
        return {node.result for node in self.nodes if isinstance(node, Define)}

    @property
    def returned_by_calls(self) -> list[Returned]:
        return [returned for node in self.nodes if isinstance(node, Call) for returned in node.returns]


def flatten(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from flatten(branch)
    elif isinstance(tree, dict):
        yield from flatten(list(tree.values()))
    else:
        yield tree


def subject(item: View | Host) -> Value | Host:
    return item.value if isinstance(item, View) else item


def updates_of(node: Node) -> Mapping[Value, Value]:
    """The values that `node` makes by changing another, and those others."""
    if isinstance(node, Call):
        return node.updates
    return {node.result: node.destination} if isinstance(node, Update) else {}


def defined_by(node: Node) -> list[Value | Host]:
    if isinstance(node, Call):
        return [*node.updates, *(subject(r.item) for r in node.returns if not isinstance(r.item, Symbol))]
    return [node.result] if isinstance(node, Store) else []


def used_by(node: Node) -> list[Value | Host]:
    if isinstance(node, Call):
        read = [item for item in map(subject, node.operands) if item not in node.updates]
    else:
        read = [*(load.value for load in node.loads), *node.hosts]
    return list(dict.fromkeys((*read, *updates_of(node).values())))


def has_effect(node: Node) -> bool:
    """Whether it runs even if nothing uses its results, and in order with others like it."""
    return isinstance(node, Check) or (isinstance(node, Call) and node.ordered)


def producers_of(nodes: Iterable[Node]) -> dict[Value | Host, Node]:
    return {item: node for node in nodes for item in defined_by(node)}


Readers: TypeAlias = Mapping[Value | Host, set[Node | None]]


def readers_in(program: Program) -> Readers:
    """The nodes that use each value. None stands for the caller."""
    readers: defaultdict[Value | Host, set[Node | None]] = defaultdict(set)
    for item in program.left_to_caller:
        readers[item].add(None)
    for node in program.nodes:
        for item in used_by(node):
            readers[item].add(node)
    return readers
