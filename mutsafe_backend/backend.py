"""The entry point that torch.compile calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from .graph.admit import admit
from .graph.decompose import decompose
from .graph.half import BoxedFunction, Half
from .graph.mutations import check_mutations, updated_inputs
from .graph.trace import trace
from .options import Options, parse_options


def mutsafe(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    settings = parse_options(mode, options)
    compile_graph = partial(trace, compile_half=partial(_compile_half, settings))
    return admit(graph, inputs, compile_graph, strict=settings.strict)


def _compile_half(settings: Options, half: Half) -> BoxedFunction:
    module = decompose(half.module, settings.decompositions, fuses=lambda node: False)
    check_mutations(module, stage=f"{half.kind} graph after decomposition", updates=updated_inputs(half.module))

    def run(inputs: list[Any]) -> Sequence[Any]:
        arguments = inputs.copy()
        inputs.clear()
        return module(*arguments)

    return run
