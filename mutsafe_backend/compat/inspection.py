"""What diagnostics and caches need of torch: Dynamo's bookkeeping, a hook on every operator, and tensors rebuilt."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd, utils
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

from .autograd import saved_tensor_hooks
from .operators import Operator
from .tensor_state import copy_lazy_bits

_MODULE_STEP = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
_NTH_KEY = re.compile(r"list\(dict\.keys\([\w.]+\)\)\[(\d+)\]")
_VARIABLE = re.compile(r"\b[LG]\['(\w+)'\]")


def captured_graphs() -> int:
    """How many graphs Dynamo has handed to any backend."""
    return utils.counters["stats"]["unique_graphs"]


def held_tensors(graph: GraphModule) -> dict[str, Tensor]:
    """The graph's own tensors. AOTAutograd makes them inputs, in this order, before the others."""
    return dict([*graph.named_parameters(remove_duplicate=False), *graph.named_buffers(remove_duplicate=False)])


def input_names(graph: GraphModule) -> list[str]:
    """The held tensors and then the inputs of Dynamo's graph, as the program spells them: `self.fc.weight`."""
    sources = getattr(graph, "_param_name_to_source", None) or {}
    named = [(name, sources.get(name)) for name in held_tensors(graph)]
    named += [(node.name, getattr(node, "_dynamo_source", None)) for node in graph.graph.find_nodes(op="placeholder")]
    return [name if source is None else _spelling(source.name) for name, source in named]


def _spelling(name: str | Callable[[], str]) -> str:
    text = _VARIABLE.sub(r"\1", _MODULE_STEP.sub(r".\1", name() if callable(name) else name))
    return _NTH_KEY.sub(r"\1", text.replace("fn.__self__", "self"))


def preserved_versions(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tuple(each for each in tensors if not each.is_inference()))


def is_under_transform() -> bool:
    """Whether compiled autograd or a `torch.func` transform is at work."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or compiled_autograd.compiled_autograd_enabled
        or compiled_autograd.in_compiled_autograd_region
    )


@contextlib.contextmanager
def outside_saved_tensor_hooks() -> Iterator[None]:
    """Hide what autograd saves meanwhile from an enclosing checkpoint, which counts saved tensors."""
    autograd, suspended = torch._C._autograd, []
    while hooks := saved_tensor_hooks():
        suspended.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            autograd._push_saved_tensors_default_hooks(*hooks)


class AfterEachOperator(TorchDispatchMode):
    """A dispatch mode that calls `hook(name, args, result, writes)`. `writes` says that the schema declares a write."""

    supports_higher_order_operators = True

    def __init__(self, hook: Callable[[str, Sequence[Any], Any, bool], None]) -> None:
        super().__init__()
        self._hook = hook

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(func, Operator):
            self._hook(func.name(), args, result, False)
        elif torch.Tag.inplace_view not in func.tags:
            self._hook(func.overloadpacket.__name__, args, result, func._schema.is_mutable)
        return result


def with_type_and_bits_of(original: Tensor, plain: Tensor) -> Tensor:
    """Give `plain` the subclass of `original`, and its lazy conjugation and negation."""
    copy_lazy_bits(plain, original)
    return plain if type(original) is Tensor else Tensor._make_subclass(type(original), plain)


def rewrapped(wrapper: Any, replace: Callable[[Any], Any]) -> Tensor:
    """A tensor subclass like `wrapper`, around other inner tensors."""
    names, context = wrapper.__tensor_flatten__()
    inner = {name: replace(getattr(wrapper, name)) for name in names}
    return type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())
