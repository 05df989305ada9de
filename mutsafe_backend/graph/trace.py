"""Stage 2: trace forward and backward into one pure graph, with nothing decomposed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch.fx import GraphModule

from ..compat.aot import aot_autograd
from .half import BoxedFunction, Half


def trace(
    graph: GraphModule, inputs: Sequence[Any], *, compile_half: Callable[[Half], BoxedFunction]
) -> Callable[..., Any]:
    def compile_module(kind: Any, module: GraphModule, example_inputs: Sequence[Any]) -> BoxedFunction:
        run = compile_half(Half(kind, module))
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return aot_autograd(
        inference_compiler=partial(compile_module, "inference"),
        fw_compiler=partial(compile_module, "forward"),
        bw_compiler=partial(compile_module, "backward"),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(graph, inputs)
