"""Traces one function into a pure graph, and gives access to torch's stock decompositions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._refs  # Registers most of the stock decompositions.
from torch._decomp import decomposition_table as stock_decompositions
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

__all__ = ["LazyGraphModule", "stock_decompositions", "trace_pure", "tree_flatten", "tree_leaves", "tree_map"]


def trace_pure(
    function: Callable[..., Any], inputs: Sequence[Any], substitute: Callable[[Any], Callable[..., Any]]
) -> tuple[GraphModule, list[int]]:
    """The graph of `function` with its writes made functional, and the positions of the inputs that it wrote.

    Functionalization sees `substitute(operator)` in place of each operator. A fake mode must be active.
    """
    written: list[int] = []

    def watched(*arguments: Any) -> Any:
        with _Substituting(substitute):
            result = function(*arguments)
        written.extend(position for position, argument in enumerate(arguments) if _was_written(argument))
        return result

    with _use_lazy_graph_module(True):
        module = make_fx(dispatch_functionalize(watched, FunctionalTensorMode()), decomposition_table={})(*inputs)
    module.graph.eliminate_dead_code()
    return module, written


def _was_written(value: Any) -> bool:
    return isinstance(value, FunctionalTensor) and (
        torch._functionalize_has_data_mutation(value.elem)  # type: ignore[attr-defined]
        or torch._functionalize_has_metadata_mutation(value.elem)
        or torch._functionalize_was_storage_changed(value.elem)
    )


class _Substituting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, substitute: Callable[[Any], Callable[..., Any]]) -> None:
        super().__init__()
        self.substitute = substitute

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.substitute(func)(*args, **(kwargs or {}))
