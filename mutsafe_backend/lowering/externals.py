"""The table that keeps live Python objects out of a program."""

from typing import Any

import torch

from ..ir.index import Symbolic
from ..ir.program import External, Named, Output
from ..ir.values import Host, View
from ..runtime.names import name_of

_CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class Externals:
    """The objects that a program refers to as `External`s, in order."""

    def __init__(self) -> None:
        self.objects: list[Any] = []

    def add(self, item: Any) -> External:
        self.objects.append(item)
        return External(len(self.objects) - 1)

    def as_data(self, item: Any) -> Any:
        """An argument or an output, with each live object in it replaced by its name or by a place in the table."""
        if type(item) in _CONSTANTS or isinstance(item, View | Host | Symbolic | Output | External):
            return item
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self.as_data, item))
        if isinstance(item, dict):
            return {self.as_data(key): self.as_data(each) for key, each in item.items()}
        return Named(name) if (name := name_of(item)) else self.add(item)
