"""The entry point that torch.compile calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from .options import parse_options


def mutsafe(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    settings = parse_options(mode, options)
    raise NotImplementedError(settings)
