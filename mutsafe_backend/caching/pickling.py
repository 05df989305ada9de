"""Pickles what a compilation has made: plans and kernels, operators by name, and source lines by their place."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..codegen.launcher import Launcher
from ..compat.aot import fake_mode_for
from ..compat.caches import HopSchema, dump_examples
from ..compat.calls import nested_nodes
from ..compat.garbage import without_collection
from ..compat.operators import HigherOrderOperator, Operator, OperatorPacket
from ..compat.tensor_state import FakeTensor
from ..cudagraphs import Replayer
from ..frontend.source import SourceLine, source_line
from ..runtime.names import name_of, resolve
from .graph_data import graph_data, rebuilt
from .key import Uncacheable

# What stands for each compiled function, by the function's id: its launcher or replayer, or why it may not be stored.
Runners = Mapping[int, Launcher | Replayer | str]

_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RecursionError)
_OF_THIS_PROCESS = (
    *(FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Generator, torch.ScriptObject),
    HopSchema,  # Torch pickles only its text.
)


def lines_of(module: GraphModule) -> tuple[list[str], list[int]]:
    """The distinct source lines of a graph, and which of them each node has. Only the latter is part of a key."""
    places: dict[str, int] = {}
    pattern = [places.setdefault(source_line(node), len(places)) for node in nested_nodes(module)]
    return list(places), pattern


def dumps(item: Any, lines: Sequence[str] = (), runners: Runners | None = None) -> bytes:
    """Raises Uncacheable if the item holds what would not mean the same in another process."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, lines, runners or {}).dump(item)
    except _UNPICKLABLE as error:
        raise Uncacheable(f"a part of it cannot be pickled ({error})") from error
    return stream.getvalue()


def dumps_examples(examples: Sequence[Any]) -> bytes:
    """Fake inputs, with all that is known of their sizes by now. Raises Uncacheable if torch cannot pickle them."""
    try:
        return dump_examples(examples, fake_mode_for(*examples).shape_env)
    except (*_UNPICKLABLE, AssertionError) as error:
        raise Uncacheable(f"its inputs cannot be pickled ({error})") from error


@without_collection()
def loads(data: bytes, lines: Sequence[str] = ()) -> Any:
    """Messages then name `lines` in place of those that `dumps` was given, so a program may move or gain comments."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return (
                lines.__getitem__ if (module, name) == (__name__, _line.__name__) else super().find_class(module, name)
            )

    return Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, lines: Sequence[str], runners: Runners) -> None:
        super().__init__(stream, protocol=5)
        self._places, self._runners = {line: place for place, line in enumerate(lines)}, runners

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is SourceLine and item in self._places:
            return _line, (self._places[item],)
        if not callable(item) and not issubclass(kind, _OF_THIS_PROCESS):
            return NotImplemented
        match self._runners.get(id(item), item):
            case str(reason):
                raise Uncacheable(reason)
            case Launcher() as launcher:
                return getattr, (launcher, "run")
            case Replayer() as replayer if replayer is not item:
                return _itself, (replayer,)
            case GraphModule():
                return rebuilt, graph_data(item)
            case Operator() | HigherOrderOperator():
                return resolve, (name_of(item),)
            case OperatorPacket():
                return resolve, (str(item),)
        if issubclass(kind, _OF_THIS_PROCESS):
            raise Uncacheable(f"it holds a {kind.__name__}, which belongs to this process")
        return NotImplemented


def _line(place: int) -> str:
    """The name under which `loads` is asked for a source line."""
    raise pickle.UnpicklingError("only `loads` knows the lines")


def _itself(item: Any) -> Any:
    return item
