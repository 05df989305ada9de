"""Looks a graph up before stage 2, and stores it after stage 10."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from ..codegen.launcher import Launcher
from ..compat.aot import fake_mode_for
from ..compat.caches import are_caches_disabled, tracing_settings
from ..compat.inspection import is_under_transform
from ..compat.shape_guards import Knowledge
from ..cudagraphs import Replayer
from ..frontend.aot_graph import BoxedFunction
from ..frontend.capture.record import Traced
from ..frontend.capture.trace import Stages, Tracing, separate_examples, trace
from ..frontend.refusals import Refusals
from ..options import Options
from . import environment
from .entries import Entry, StoredGraph, name_for
from .key import Uncacheable, describe_inputs, digest, without_held_tensors
from .pickling import lines_of
from .shelves import DiskShelf, Shelf


class GraphCache:
    """The cache as one of Dynamo's graphs sees it. Without `may_load` it only stores, so that the stages are seen."""

    def __init__(self, options: Options, stages: Stages, note: Callable[[str], None], *, may_load: bool) -> None:
        self._options, self._stages, self._note, self._may_load = options, stages, note, may_load
        self._shelf = DiskShelf()
        self._runners: dict[int, Launcher | Replayer | str] = {}
        self._functions: list[BoxedFunction] = []  # Kept alive, so that no other object takes the id of one.
        self._graphs: list[StoredGraph] = []

    def register(self, function: BoxedFunction, runner: Launcher | Replayer | str) -> None:
        """Say what is stored for a compiled function, or, as text, why it may not be."""
        self._runners[id(function)] = runner
        self._functions.append(function)

    def compile(self, module: GraphModule, inputs: Sequence[Any], refusals: Refusals) -> Traced:
        """Stages 2 to 10, unless their result is stored."""
        examples = separate_examples(module, inputs)
        knowledge = Knowledge(fake_mode_for(*examples).shape_env)
        try:
            key = self._key(module, inputs, examples, knowledge)
        except Uncacheable as reason:
            self._note(f"it is not cached, because {reason}")
            return self.compile_only(module, inputs, refusals)
        self._graphs.append(stored := self.stored(key, module, self._shelf))
        names = self._shelf.names_under(key) if knowledge.has_symbols else [name_for(key, ())]
        for name in names if self._may_load else ():
            try:
                entry = (contents := self._shelf.read(name)) and Entry.of(contents)
                if not entry or not knowledge.holds([*entry.conditions, *entry.sizes]):
                    continue
                traced = stored.load(entry, examples, refusals, self.discard)
            except Exception as error:  # Whatever is wrong with it, compiling mends that.
                self._note(f"its entry in the cache cannot be read ({error!r})")
                self._graphs[-1] = stored = self.stored(key, module, self._shelf)
            else:
                knowledge.assume(entry.conditions)
                self._note(f"it is loaded from the cache (key {key})")
                return traced
        self._note(f"it is compiled for the cache (key {key})")
        return stored.compile(inputs, examples, refusals, ahead=False)

    def compile_only(self, module: GraphModule, inputs: Sequence[Any], refusals: Refusals) -> Traced:
        return trace(Tracing(self._stages, refusals), module, inputs, separate_examples(module, inputs))

    def stored(self, key: str, module: GraphModule, shelf: Shelf) -> StoredGraph:
        return StoredGraph(key, module, shelf, self._stages, self._runners, self._note)

    def discard(self) -> None:
        """Remove this graph's entries, which have been found wrong."""
        for stored in self._graphs:
            if stored.name:
                self._shelf.remove(stored.name)

    def _key(self, module: GraphModule, inputs: Sequence[Any], examples: Sequence[Any], knowledge: Knowledge) -> str:
        if are_caches_disabled():
            raise Uncacheable("`torch.compiler.config.force_disable_caches` is set")
        if is_under_transform():
            raise Uncacheable("it runs under compiled autograd or a torch.func transform")
        if self._options.decompositions:
            raise Uncacheable("no key can see the code behind the option `decompositions`")
        options = vars(dataclasses.replace(self._options, verify=0, dump_dir=None))
        settings = environment.global_settings(), environment.modes(), tracing_settings()
        bare, held = without_held_tensors(module, inputs)
        graph, given = (bare, lines_of(module)[1]), (held, describe_inputs(inputs, examples), str(knowledge))
        # In parts, so that the log shows which of them two processes disagree on.
        parts = map(digest, (graph, given, options, settings, environment.platform(self._options)))
        return ".".join(part[:24] for part in parts)
