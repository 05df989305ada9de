"""The entry point that torch.compile calls, and the ten stages in order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from .checker import check_plan
from .codegen.launcher import build_launcher
from .codegen.targets import Targets
from .diagnostics.record import Compilation, publish
from .errors import PlanError, warn
from .graph.admit import admit
from .graph.decompose import decompose
from .graph.half import BoxedFunction, Half
from .graph.mutations import check_mutations, updated_inputs
from .graph.source import source_line
from .graph.trace import trace
from .ir.plan import Plan
from .lowering import fuses, lower
from .options import Options, parse_options
from .schedule import CPU, GPU, Fused, assign_storage, fuse


def mutsafe(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    settings = parse_options(mode, options)
    compile_graph = partial(trace, compile_half=partial(_compile_half, settings))  # Stages 2 and 3.
    return admit(graph, inputs, compile_graph, strict=settings.strict)  # Stage 1.


def _compile_half(settings: Options, half: Half) -> BoxedFunction:
    """Stages 4 to 10."""
    targets = Targets(settings)
    module = decompose(half.module, settings.decompositions, fuses=partial(fuses, emitter_for=targets.choose))
    check_mutations(module, stage=f"{half.kind} graph after decomposition", updates=updated_inputs(half.module))
    program = lower(module, targets.choose, source_line, lambda body: _compile_half(settings, Half("subgraph", body)))
    fused = fuse(program, lambda device: GPU if targets.choose(device) == "triton" else CPU)
    plan = _checked_plan(fused, strict=settings.strict)
    launcher = build_launcher(plan, targets.emitter, trusts_inputs=half.kind in ("inference", "forward"))
    publish(Compilation(half, module, program, fused, plan, launcher))
    return launcher.run


def _checked_plan(fused: Fused, *, strict: bool) -> Plan:
    plan = assign_storage(fused)
    if (fault := check_plan(plan)) and not strict:
        warn(f"copying in place of writing in place, because of this {PlanError(fault)}")
        plan = assign_storage(fused, in_place=False)
        fault = check_plan(plan)
    if fault:
        raise PlanError(fault)
    return plan
