"""Storage offsets that are passed to library calls.

They were traced for one place in a storage. At run time the tensor may lie elsewhere: in a caller's buffer,
or wherever the plan has put it. So each is moved by as much as its tensor has moved.
"""

from typing import Any

import torch
from torch.fx import Node

from ..compat.fakes import values_of
from ..compat.higher_order import auto_functionalized_v2
from ..compat.operators import bind_arguments
from ..compat.schemas import STORAGE_READERS
from ..ir.program import Returned
from ..ir.values import Host, View
from ..runtime.intrinsics import real_offset
from .builder import Builder
from .sizes import Sizes

_SUFFIX = "_storage_offset"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def with_real_offsets(b: Builder, sizes: Sizes, node: Node, arguments: Arguments) -> Arguments:
    def moved(offset: Any, tensor: Any, traced_tensor: torch.Tensor) -> Any:
        if offset is None or not isinstance(tensor, View):
            return offset
        host, start = Host(f"{node.name}.offset{len(b.nodes)}"), sizes.index(traced_tensor.storage_offset())
        b.call(real_offset, (offset, start, tensor), returns=(Returned(host, ()),), reason="it finds an offset")
        return host

    target: Any = node.target
    args, kwargs = arguments[0], dict(arguments[1])
    if target in STORAGE_READERS:
        (*others, offset), kwargs = bind_arguments(target, args, kwargs)
        args = (*others, moved(offset, others[0], values_of(node.args[0])))
    elif target is auto_functionalized_v2:
        for name in [name for name in kwargs if name.startswith("_") and name.endswith(_SUFFIX)]:
            base = kwargs[f"{name.removesuffix(_SUFFIX)}_base_index"]
            kwargs[name] = moved(kwargs[name], kwargs["_all_bases"][base], values_of(node.kwargs["_all_bases"])[base])
    return args, kwargs
