"""The entry point that torch.compile calls, and the ten stages in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from .bufferize import assign_storage, batch_launches, place_lifetimes
from .checker import check_plan
from .codegen.launcher import build_launcher
from .codegen.targets import Targets
from .compat import cuda_graphs
from .compat.grad_calls import trace_autograd_grad
from .compat.registry import allow_repeated_registration
from .cudagraphs import Replayer
from .diagnostics.journal import Journal, Show
from .diagnostics.record import Compilation
from .diagnostics.verify.verifier import Verifier
from .errors import PlanError, warn
from .frontend.aot_graph import AOTGraph, BoxedFunction
from .frontend.capture.admit import admit
from .frontend.capture.trace import trace
from .frontend.decompose.driver import decompose
from .frontend.derivatives.inner_gradients import may_trace
from .frontend.guards.runtime_wrappers import unless_batched
from .frontend.passes.mutation_check import check_mutations, updated_inputs
from .frontend.refusals import Refusals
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
    settings = parse_options(mode, options)
    journal = Journal(graph, settings)
    verifier = Verifier(graph, journal.graph, settings)
    refusals = Refusals(journal.refused, strict=settings.strict)

    def compile_aot_graph(aot_graph: AOTGraph) -> BoxedFunction:
        return unless_batched(aot_graph, _compile_aot_graph(settings, journal, verifier, aot_graph), refusals)

    # Stages 2 and 3.
    compile_graph = partial(trace, compile_aot_graph=compile_aot_graph, fusible=FUSIBLE, passes=journal.joint_passes)
    return verifier.checked(admit(graph, inputs, compile_graph, refusals))  # Stage 1.


trace_autograd_grad(mutsafe, may_trace)


def _compile_aot_graph(settings: Options, journal: Journal, verifier: Verifier, aot_graph: AOTGraph) -> BoxedFunction:
    def compile_body(body: GraphModule) -> BoxedFunction:
        return _compile_aot_graph(settings, journal, verifier, AOTGraph("subgraph", body))

    progress = journal.begin(aot_graph)
    targets, stage = Targets(settings, progress.rewrites), progress.stage
    is_fused = partial(fuses, emitter_for=targets.choose)
    module = stage(4, decompose(aot_graph.module, settings.decompositions, fuses=is_fused, strict=settings.strict))
    updates = updated_inputs(aot_graph.module)
    check_mutations(module, stage=f"{aot_graph.kind} graph after decomposition", updates=updates)  # Stage 5.
    program, externals = lower(module, targets.choose, source_line, compile_body, _donated(aot_graph, settings))
    stage(6, program)
    fused = stage(7, fuse(program, targets.machine, progress.passes(7)))
    plan = stage(9, _checked_plan(fused, targets.machine, progress.passes(8), strict=settings.strict))
    launcher = stage(10, build_launcher(plan, externals, targets.emitter, trusts_inputs=aot_graph.is_guarded))
    replayer = None
    if settings.cudagraphs:
        replayer = Replayer(replace(aot_graph, module=module), plan, launcher, progress.not_captured)
    compilation = Compilation(aot_graph, module, program, fused, plan, launcher, journal.graph, replayer)
    return verifier.watched(progress.finish(compilation))


def _donated(aot_graph: AOTGraph, settings: Options) -> frozenset[int]:
    """The inputs that may be written over: none in a GPU's backward, if a captured forward holds what it saves."""
    examples = (node.meta.get("val") for node in aot_graph.module.graph.find_nodes(op="placeholder"))
    is_lent = settings.cudagraphs and any(
        isinstance(each, Tensor) and cuda_graphs.is_gpu(each.device) for each in examples
    )
    return frozenset() if is_lent else aot_graph.donated


def _checked_plan(fused: Fused, machines: Machines, show: Show, *, strict: bool) -> Plan:
    """Runs stages 8 and 9. A rejected plan gives way to one that copies everything and batches nothing."""
    show("assign_storage", plan := assign_storage(fused))
    show("batch_launches", plan := batch_launches(plan, machines))
    show("place_lifetimes", plan := place_lifetimes(plan))
    if (fault := check_plan(plan)) and not strict:
        warn(f"copying in place of writing in place, because of this {PlanError(fault)}")
        plan = place_lifetimes(assign_storage(fused, in_place=False))
        fault = check_plan(plan)
    if fault:
        raise PlanError(fault)
    return plan
