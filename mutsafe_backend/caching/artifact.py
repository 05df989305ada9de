"""What `aot_compile` saves: a compiled graph for this platform, and the graph itself for any other.

The format, version 1, is a pickled dict:

- `version`, and the `mode` and `options` that `torch.compile` was given;
- `graph`: Dynamo's graph, pickled as `graph_data` describes;
- `symbolic`, if it has dynamic sizes or floats: its fake inputs in torch's format, and the guards that compiling added;
- `compiled`: None, or the digest of a platform and what was compiled there. Only the same source reads the latter.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch.fx import GraphModule

from ..compat.aot import fake_mode_for, fake_of
from ..compat.caches import SerializableCallable, load_examples, new_fake_mode, note_example_values
from ..compat.calls import nested_nodes
from ..compat.compile_lock import compiling_during_a_call
from ..compat.dynamo import without_float_restarts
from ..compat.garbage import without_collection
from ..compat.inspection import held_tensors
from ..compat.operators import HigherOrderOperator, Operator, OperatorPacket, schemas_of
from ..compat.shape_guards import Knowledge
from ..errors import MutsafeError, UnsupportedError
from ..frontend.aot_graph import Function
from ..frontend.capture.admit import Admitted, admit
from ..frontend.capture.record import Traced
from ..frontend.capture.trace import separate_examples
from ..frontend.derivatives.autograd_functions import free_backward_bodies
from ..frontend.refusals import Refusals, Unrepresentable
from ..frontend.source import first_line, source_line
from ..options import Options, parse_options
from . import environment, pickling
from .entries import Entry
from .graph_cache import GraphCache
from .key import SELF_CONTAINED, Uncacheable, describe_inputs, digest
from .shelves import Bundle

VERSION = 1


class Compiler(Protocol):
    """What the backend sets up for one of Dynamo's graphs."""

    cache: GraphCache
    refusals: Refusals

    def __init__(self, graph: GraphModule, settings: Options) -> None: ...

    def note(self, text: str) -> None: ...

    def finish(self, admitted: Admitted | Unrepresentable) -> Function: ...


class StorableFunction(SerializableCallable):
    """A compiled graph that torch can save and load. A subclass supplies the compiler."""

    new_compiler: ClassVar[type[Compiler]]

    def __init__(self, contents: dict[str, Any] | Uncacheable, function: Function | None = None) -> None:
        self._contents, self._function = contents, function

    @classmethod
    def compile(
        cls, graph: GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any] | None
    ) -> "StorableFunction":
        settings = parse_options(mode, options)
        compiler, bundle = cls.new_compiler(graph, settings), Bundle()
        knowledge = Knowledge(fake_mode_for(*inputs).shape_env)
        free_backward_bodies(graph)  # Only now is the code of autograd functions at hand.
        try:
            portable = _portable(graph, mode, options)
            symbolic = pickling.dumps_examples(separate_examples(graph, inputs)) if knowledge.has_symbols else None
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
        if symbolic:
            portable["symbolic"] = symbolic, _guards_since(knowledge)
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
            self._function = torch.compiler.disable(self._load)(arguments)
        return self._function(*arguments)

    @without_collection()
    def _load(self, arguments: Sequence[Any]) -> Function:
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
            admitted = _compile_again(compiler, graph, arguments, *self._contents.get("symbolic", (b"", set())))
            return torch.compiler.disable(compiler.finish(admitted))
        module, rebuild, name, entries = pickling.loads(compiled[1])
        entry, stored = Entry.of(entries[name]), compiler.cache.stored("artifact", module, Bundle(entries))
        with compiling_during_a_call():
            examples = load_examples(entry.examples, new_fake_mode())
            traced = stored.load(entry, examples, compiler.refusals, discard=lambda: None)
        compiler.note("it is loaded from an artifact")
        return torch.compiler.disable(compiler.finish(Admitted(module, rebuild, traced)))


def _compile_again(
    compiler: Compiler, graph: GraphModule, arguments: Sequence[Any], symbolic: bytes, checked: set[str]
) -> Admitted | Unrepresentable:
    """Compile a stored graph without Dynamo, which cannot trace its own nested bodies.

    Torch goes on checking the guards of the first compilation, among which are the `checked` ones.
    """
    scratch, mode = (new_fake_mode(is_static=not symbolic) for _ in range(2))
    with compiling_during_a_call(scratch):
        fakes = (fake_of(each) if isinstance(each, torch.Tensor) else each for each in arguments)
        note_example_values(graph, load_examples(symbolic, scratch) if symbolic else list(fakes), scratch)
    with compiling_during_a_call(mode):
        inputs = load_examples(symbolic, mode) if symbolic else arguments
        knowledge = Knowledge(mode.shape_env)
        with without_float_restarts(mode):
            admitted = admit(graph, inputs, compiler.cache.compile, compiler.refusals)
        assert mode.shape_env
        mode.shape_env.freeze()
    if symbolic and (unchecked := _guards_since(knowledge) - checked):
        return Unrepresentable(
            f"here it needs the guard {min(unchecked)}, which its artifact lacks", first_line(graph.graph)
        )
    return admitted


def _guards_since(knowledge: Knowledge) -> set[str]:
    return set(map(str, knowledge.learnt_since()))


def _portable(graph: GraphModule, mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The part of an artifact that any platform and any later release can read."""
    if held := held_tensors(graph):
        raise Uncacheable(f"its graph holds the tensor {next(iter(held))}, of which it could only take a copy")
    for node in nested_nodes(graph):
        if isinstance(node.target, HigherOrderOperator) and node.target.name() not in SELF_CONTAINED:
            raise Uncacheable(f"{node.target.name()} finds its code in a table of this process, at {source_line(node)}")
    return {"version": VERSION, "mode": mode, "options": pickling.dumps(options), "graph": pickling.dumps(graph)}


def _platform(graph: GraphModule, options: Options) -> str:
    """A digest of all that must be as it was for the stored kernels to be used."""
    operators = {node.target for node in nested_nodes(graph) if isinstance(node.target, Operator | OperatorPacket)}
    schemas = {schema for each in operators for schema in schemas_of(each)}
    choices = options.target, options.strict, options.autotune, options.cudagraphs
    return digest(environment.platform(options), environment.global_settings(), environment.modes(), choices, schemas)
