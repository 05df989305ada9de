"""The entry point that torch.compile calls, and the ten stages in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from .bufferize import assign_storage, batch_launches, place_lifetimes
from .caching.artifact import StorableFunction
from .caching.graph_cache import GraphCache
from .checker import check_plan
from .codegen.launcher import build_launcher
from .codegen.targets import Targets
from .compat import cuda_graphs
from .compat.caches import is_compiling_ahead_of_time
from .compat.garbage import without_collection
from .compat.grad_calls import trace_autograd_grad
from .compat.registry import allow_repeated_registration
from .cudagraphs import Replayer
from .diagnostics.journal import Journal, Show
from .diagnostics.record import Compilation
from .diagnostics.verify.verifier import Verifier
from .errors import PlanError, warn
from .frontend.aot_graph import AOTGraph, BoxedFunction
from .frontend.capture.admit import Admitted, admit
from .frontend.capture.trace import Stages
from .frontend.decompose.driver import decompose
from .frontend.derivatives.inner_gradients import may_trace
from .frontend.guards.calls import guarded
from .frontend.passes.mutation_check import check_mutations, updated_inputs
from .frontend.refusals import Refusals, Unrepresentable
from .frontend.source import source_line
from .fusion import Fused, fuse
from .ir.plan import Plan
from .lowering import FUSIBLE, fuses, lower
from .machine import Machines
from .options import Options, parse_options

allow_repeated_registration("mutsafe")


def mutsafe(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    with without_collection():
        if is_compiling_ahead_of_time():
            return Artifact.compile(graph, inputs, mode, options)
        compiler = _Compiler(graph, parse_options(mode, options))
        # Stage 1 hands the graph on to the cache, which has stages 2 and 3 trace and partition it if it is new.
        return compiler.finish(admit(graph, inputs, compiler.cache.compile, compiler.refusals))


trace_autograd_grad(mutsafe, may_trace)


class _Compiler:
    """The stages, the cache and the diagnostics of one of Dynamo's graphs."""

    def __init__(self, graph: GraphModule, settings: Options) -> None:
        self._graph, self._settings = graph, settings
        self._journal = journal = Journal(graph, settings)
        self.refusals = Refusals(journal.refused, strict=settings.strict)
        stages = Stages(self._compile, FUSIBLE, journal.joint_passes)
        self.cache = GraphCache(settings, stages, journal.note, may_load=not journal.is_watched)
        self._verifier = Verifier(graph, journal.graph, settings, self.cache.discard)

    def note(self, text: str) -> None:
        self._journal.note(text)

    def finish(self, admitted: Admitted | Unrepresentable) -> Callable[..., Any]:
        function = guarded(self._graph, admitted, self.cache.compile, self.refusals)
        return self._verifier.checked(function, admitted.traced.effects if isinstance(admitted, Admitted) else None)

    @without_collection()  # Backward is compiled later.
    def _compile(self, aot_graph: AOTGraph) -> BoxedFunction:
        shortfalls: list[str] = []
        compilation = _compile_aot_graph(self._settings, self._journal, self._compile, aot_graph, shortfalls)
        function = self._verifier.watched(compilation)
        # Another process would not repeat the warning, and may not have the cause for it.
        self.cache.register(function, shortfalls[0] if shortfalls else compilation.replayer or compilation.launcher)
        return function


class Artifact(StorableFunction):
    """What `aot_compile` gets from this backend. Saved artifacts name this class, so it stays here."""

    new_compiler = _Compiler


def _compile_aot_graph(
    settings: Options,
    journal: Journal,
    compile_part: Callable[[AOTGraph], BoxedFunction],
    aot_graph: AOTGraph,
    shortfalls: list[str],
) -> Compilation:
    """Stages 4 to 10. Whatever falls short of what was asked is warned of, and added to `shortfalls`."""

    def compile_body(body: GraphModule) -> BoxedFunction:
        return compile_part(AOTGraph("subgraph", body))

    def complain(shortfall: str) -> None:
        shortfalls.append(shortfall)
        warn(shortfall)

    progress = journal.begin(aot_graph)
    targets, stage, strict = Targets(settings, progress.rewrites), progress.stage, settings.strict
    is_fused = partial(fuses, emitter_for=targets.choose)
    module = decompose(aot_graph.module, settings.decompositions, fuses=is_fused, strict=strict, warn=complain)
    stage(4, module)
    updates = updated_inputs(aot_graph.module)
    check_mutations(module, stage=f"{aot_graph.kind} graph after decomposition", updates=updates)  # Stage 5.
    program, externals = lower(module, targets.choose, source_line, compile_body, _donated(aot_graph, settings))
    stage(6, program)
    fused = stage(7, fuse(program, targets.machine, progress.passes(7)))
    plan = stage(9, _checked_plan(fused, targets.machine, progress.passes(8), complain, strict=strict))
    launcher = stage(10, build_launcher(plan, externals, targets.emitter, trusts_inputs=aot_graph.is_entry))
    shortfalls += targets.problems
    replayer = None
    if settings.cudagraphs:
        replayer = Replayer(replace(aot_graph, module=module), plan, launcher, progress.not_captured)
    return progress.finish(Compilation(aot_graph, module, program, fused, plan, launcher, journal.graph, replayer))


def _donated(aot_graph: AOTGraph, settings: Options) -> frozenset[int]:
    """The inputs that may be written over: none in a GPU's backward, if a captured forward holds what it saves."""
    is_lent = settings.cudagraphs and any(
        isinstance(each, Tensor) and cuda_graphs.is_gpu(each.device) for each in aot_graph.examples
    )
    return frozenset() if is_lent else aot_graph.donated


def _checked_plan(fused: Fused, machines: Machines, show: Show, warn: Callable[[str], None], *, strict: bool) -> Plan:
    """Runs stages 8 and 9. A rejected plan gives way to one that copies everything and batches nothing."""
    show("assign_storage", plan := assign_storage(fused))
    show("batch_launches", plan := batch_launches(plan, machines))
    show("place_lifetimes", plan := place_lifetimes(plan))
    if (fault := check_plan(plan)) and not strict:
        warn(f"copying in place of writing in place, because of this PlanError: {fault}")
        plan = place_lifetimes(assign_storage(fused, in_place=False))
        fault = check_plan(plan)
    if fault:
        raise PlanError(fault)
    return plan
