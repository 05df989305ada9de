"""Stage 4: decompose one half, after the cut."""

import copy
from collections.abc import Callable

from torch.fx import GraphModule, Node

from ..options import Decompositions


def decompose(module: GraphModule, user_table: Decompositions, *, fuses: Callable[[Node], bool]) -> GraphModule:
    return GraphModule(module, copy.deepcopy(module.graph))
