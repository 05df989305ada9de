"""What `aot_compile` saves: a compiled graph for this platform, and the graph itself for any other.

The format, version 1, is a pickled dict:

- `version`, and the `mode` and `options` that `torch.compile` was given;
- `graph`: Dynamo's graph, pickled as `graph_data` describes, and `is_dynamic`;
- `compiled`: None, or the digest of a platform and what was compiled there. Only the same source reads the latter.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch.fx import GraphModule

from ..compat.aot import plain_function
from ..compat.caches import SerializableCallable, load_examples, new_fake_mode
from ..compat.calls import nested_nodes
from ..compat.compile_lock import compiling_during_a_call
from ..compat.inspection import held_tensors
from ..compat.operators import HigherOrderOperator, Operator, OperatorPacket, schemas_of
from ..errors import MutsafeError, UnsupportedError
from ..frontend.capture.admit import Admitted, admit
from ..frontend.capture.record import Traced
from ..frontend.capture.trace import separate_examples
from ..frontend.refusals import Refusals, Unrepresentable
from ..frontend.source import source_line
from ..options import Options, parse_options
from ..runtime.garbage import without_collection
from . import environment, pickling
from .entries import Entry
from .graph_cache import GraphCache
from .key import SELF_CONTAINED, Uncacheable, describe_inputs, digest
from .shelves import Bundle

VERSION = 1

Function = Callable[..., Any]


class Compiler(Protocol):
    """What the backend sets up for one of Dynamo's graphs."""

    cache: GraphCache
    refusals: Refusals

    def __init__(self, graph: GraphModule, settings: Options) -> None: ...

    def note(self, text: str) -> None: ...

    def finish(self, admitted: Admitted | Unrepresentable) -> Function: ...


class StorableFunction(SerializableCallable):
    """A compiled graph that torch can save and load. A subclass supplies the backend."""

    backend: ClassVar[Function]
    new_compiler: ClassVar[type[Compiler]]

    def __init__(self, contents: dict[str, Any] | Uncacheable, function: Function | None = None) -> None:
        self._contents, self._function = contents, function

    @classmethod
    def compile(
        cls, graph: GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any] | None
    ) -> "StorableFunction":
        settings = parse_options(mode, options)
        compiler, bundle = cls.new_compiler(graph, settings), Bundle()
        try:
            portable = _portable(graph, inputs, mode, options)  # Before stage 1, which edits the graph.
        except Uncacheable as reason:
            return cls(reason, compiler.finish(admit(graph, inputs, compiler.cache.compile, compiler.refusals)))
        names: list[str | None] = []

        def compile_graph(module: GraphModule, inputs: Sequence[Any], refusals: Refusals) -> Traced:
            examples = separate_examples(module, inputs)
            try:
                describe_inputs(inputs, examples)
            except Uncacheable as reason:
                compiler.note(f"its artifact holds no kernels, because {reason}")
                return compiler.cache.compile_only(module, inputs, refusals)
            stored = compiler.cache.stored("artifact", module, bundle)
            traced = stored.compile(inputs, examples, refusals, ahead=True)
            names.append(stored.name)
            return traced

        admitted, compiled = admit(graph, inputs, compile_graph, compiler.refusals), None
        if isinstance(admitted, Admitted) and any(names):
            parts = pickling.dumps((admitted.module, admitted.rebuild, names[0], dict(bundle)))
            compiled = _platform(graph, settings), parts
        return cls({**portable, "compiled": compiled}, compiler.finish(admitted))

    @classmethod
    def serialize_compile_artifacts(cls, fn: "StorableFunction") -> bytes:
        if isinstance(fn._contents, Uncacheable):
            raise UnsupportedError(f"a compiled function cannot be saved, because {fn._contents}")
        return pickle.dumps(fn._contents, protocol=5)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "StorableFunction":
        contents = pickle.loads(data)
        if contents["version"] > VERSION:
            raise MutsafeError(f"this artifact has format {contents['version']}; it needs a later release of mutsafe")
        return cls(contents)

    def __call__(self, *arguments: Any) -> Any:
        if self._function is None:  # Only a call shows the settings, such as the grad mode, that it runs under.
            self._function = torch.compiler.disable(self._load)()
        return self._function(*arguments)

    @without_collection()
    def _load(self) -> Function:
        assert isinstance(self._contents, dict)
        mode, options, compiled = (self._contents[name] for name in ("mode", "options", "compiled"))
        try:
            graph, options = pickling.loads(self._contents["graph"]), pickling.loads(options)
        except (LookupError, ImportError, AttributeError) as error:
            raise MutsafeError(f"an artifact needs code that has not been imported or defined: {error}") from error
        settings = parse_options(mode, options)
        compiler = self.new_compiler(graph, settings)
        if not compiled or compiled[0] != _platform(graph, settings) or settings.dump_dir:
            compiler.note("its artifact has no kernels for this platform and these settings, so it is compiled again")
            backend, dynamic = type(self).backend, self._contents["is_dynamic"] or None
            return torch.compile(plain_function(graph), backend=backend, mode=mode, options=options, dynamic=dynamic)
        module, rebuild, name, entries = pickling.loads(compiled[1])
        entry, stored = Entry.of(entries[name]), compiler.cache.stored("artifact", module, Bundle(entries))
        with compiling_during_a_call():
            examples = load_examples(entry.examples, new_fake_mode())
            traced = stored.load(entry, examples, compiler.refusals, discard=lambda: None)
        compiler.note("it is loaded from an artifact")
        return torch.compiler.disable(compiler.finish(Admitted(module, rebuild, traced)))


def _portable(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The part of an artifact that any platform and any later release can read."""
    if held := held_tensors(graph):
        raise Uncacheable(f"its graph holds the tensor {next(iter(held))}, of which it could only take a copy")
    for node in nested_nodes(graph):
        if isinstance(node.target, HigherOrderOperator) and node.target.name() not in SELF_CONTAINED:
            raise Uncacheable(f"{node.target.name()} finds its code in a table of this process, at {source_line(node)}")
    return {
        **{"version": VERSION, "mode": mode, "options": pickling.dumps(options), "graph": pickling.dumps(graph)},
        "is_dynamic": any(isinstance(each, torch.SymInt) for each in inputs),
    }


def _platform(graph: GraphModule, options: Options) -> str:
    """A digest of all that must be as it was for the stored kernels to be used."""
    operators = {node.target for node in nested_nodes(graph) if isinstance(node.target, Operator | OperatorPacket)}
    schemas = {schema for each in operators for schema in schemas_of(each)}
    choices = options.target, options.strict, options.autotune, options.cudagraphs
    return digest(environment.platform(options), environment.global_settings(), environment.modes(), choices, schemas)
