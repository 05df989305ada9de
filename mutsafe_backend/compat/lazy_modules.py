"""How a lazy module makes its parameters on its first call."""

from collections.abc import Mapping, Sequence
from typing import Any


def awaits_first_call(module: object) -> bool:
    return "_initialize_hook" in vars(module)


def initialize(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Does what a first call with these arguments does before `forward`."""
    module._infer_parameters(module, args, kwargs)
