"""Repairs what torch's partitioner leaves wrong: mandatory saves under a memory budget, and the values of RNG nodes."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import cast

from torch import SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...compat.min_cut import run_and_save_rng_state
from .recomputation import is_view


def with_mandatory_saves(
    chosen: Sequence[Node], backward: Iterable[Node], is_forward: Callable[[Node], bool]
) -> list[Node]:
    """The chosen values, and the results of `must_save` calls that backward would otherwise repeat.

    Under a small `activation_memory_budget` the partitioner skips its solver, which alone obeys that mark.
    """
    saved = [node for node in dict.fromkeys(chosen) if not isinstance(node.meta.get("val"), tuple | list)]
    seen, pending = set(saved), [node for node in backward if node.op != "output"]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        call = node
        while call.target is operator.getitem:
            call = call.all_input_nodes[0]
        is_marked = call.meta.get("recompute") == CheckpointPolicy.MUST_SAVE and is_forward(call)
        if is_marked and isinstance(node.meta.get("val"), Tensor | SymInt) and not is_view(node):
            saved.append(node)
        else:
            pending += node.all_input_nodes
    return saved


def restore_rng_values(forward: GraphModule, backward: GraphModule) -> None:
    """Give a `val` to the nodes with which a checkpoint saves and restores the generator, since torch does not."""
    calls = forward.graph.find_nodes(op="call_function", target=run_and_save_rng_state)
    states = [node for node in backward.graph.find_nodes(op="placeholder") if node.name.startswith("rng_state_output")]
    for call, saved_state in zip(calls, states, strict=True):
        state, result = sorted(call.users, key=lambda item: cast(int, item.args[1]))
        call.meta = result.meta | {"val": (state.meta["val"], result.meta["val"])}
        (replay,) = saved_state.users
        replay.meta = result.meta.copy()
