"""Torch's min-cut partitioner, with our own answers to what is a view, what fuses and what may be recomputed."""

import operator
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, cast

from functorch.compile import min_cut_rematerialization_partition
from torch import SymInt, Tensor
from torch._functorch import config, partitioners
from torch._prims.rng_prims import run_and_save_rng_state
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

NodeTest = Callable[[Node], bool]

is_checkpointed: NodeTest = partitioners.must_recompute
_STOCK = partitioners.get_default_op_list()
recomputable_in_torch: NodeTest = _STOCK.is_recomputable
fusible_in_torch: NodeTest = _STOCK.is_fusible

_SETTINGS = {
    "cse": False,
    "recompute_views": True,
    "graphsafe_rng_functionalization": False,  # It draws from generators of its own, and so not eager's numbers.
    "activation_offload_separate_stream": False,  # A graph runs on the caller's stream.
}

# The functions that lead from the partitioner's entry point to its lists of operators.
_CALL_CHAIN = ("choose_saved_values_set", "solve_min_cut")


def wrapped_function() -> str | None:
    """The name of a function of the partitioner that other code has replaced, and that our answers would not reach."""
    functions = {name: getattr(partitioners, name) for name in _CALL_CHAIN}
    functions["min_cut_rematerialization_partition"] = min_cut_rematerialization_partition
    scopes = {name: each.__globals__ if type(each) is FunctionType else None for name, each in functions.items()}
    return next((name for name, scope in scopes.items() if scope is not vars(partitioners)), None)


def min_cut(
    joint: GraphModule,
    joint_inputs: Any,
    *,
    num_fwd_outputs: int,
    free_inputs: Sequence[int],
    keep_order: bool,
    is_view: NodeTest,
    is_fusible: NodeTest,
    is_recomputable: NodeTest,
) -> tuple[GraphModule, GraphModule]:
    """Cut the graph without merging any nodes and without saving any view. `keep_order` applies to backward."""
    kinds = SimpleNamespace(
        **vars(_STOCK),
        is_view=is_view,
        is_fusible=is_fusible,
        is_recomputable=is_recomputable,
        is_random=_STOCK.is_random,
        is_compute_intensive=_STOCK.is_compute_intensive,
    )
    # The lists have no parameter, and patching torch's module would reach other backends and threads.
    # So its functions run with a private copy of their globals.
    scope: dict[str, Any] = vars(partitioners) | {"get_default_op_list": lambda: kinds}
    if keep_order:
        scope["reordering_to_mimic_autograd_engine"] = lambda backward: backward
    scope.update({name: _in_scope(scope[name], scope) for name in _CALL_CHAIN})
    choose = scope["choose_saved_values_set"]
    scope["choose_saved_values_set"] = lambda graph, passes, **budget: _with_mandatory_saves(
        choose(graph, passes, **budget), passes, is_view
    )
    with config.patch(_SETTINGS):
        forward, backward = _in_scope(min_cut_rematerialization_partition, scope)(
            joint, joint_inputs, num_fwd_outputs=num_fwd_outputs, static_lifetime_input_indices=list(free_inputs)
        )
    _give_values_to_replayed_draws(forward, backward)
    return forward, backward


def _with_mandatory_saves(chosen: Sequence[Node], passes: Any, is_view: NodeTest) -> list[Node]:
    """The chosen values, and the results of `must_save` calls that backward would otherwise repeat.

    Under a small `activation_memory_budget` the partitioner skips its solver, which alone obeys that mark.
    """
    saved = [node for node in dict.fromkeys(chosen) if not isinstance(node.meta.get("val"), tuple | list)]
    seen, pending = set(saved), [node for node in passes.required_bw_nodes if node.op != "output"]
    while pending:
        call = node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        while call.target is operator.getitem:
            call = call.args[0]
        is_marked = call.meta.get("recompute") == CheckpointPolicy.MUST_SAVE and passes.is_required_fw(call)
        if is_marked and isinstance(node.meta.get("val"), Tensor | SymInt) and not is_view(node):
            saved.append(node)
        else:
            pending += node.all_input_nodes
    return saved


def _give_values_to_replayed_draws(forward: GraphModule, backward: GraphModule) -> None:
    """The partitioner leaves no `val` on the nodes with which a checkpoint saves and restores the generator."""
    draws = forward.graph.find_nodes(op="call_function", target=run_and_save_rng_state)
    states = [node for node in backward.graph.find_nodes(op="placeholder") if node.name.startswith("rng_state_output")]
    for draw, saved_state in zip(draws, states, strict=True):
        state, result = sorted(draw.users, key=lambda item: cast(int, item.args[1]))
        draw.meta = result.meta | {"val": (state.meta["val"], result.meta["val"])}
        (replay,) = saved_state.users
        replay.meta = result.meta.copy()


def _in_scope(function: Any, scope: dict[str, Any]) -> Callable[..., Any]:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def traced_in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def must_save(node: Node) -> None:
    """Forbid backward to compute this node again."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def keep_in_own_pass(node: Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward" if traced_in_backward(node) else "must_be_in_forward"
    node.meta.pop("recompute", None)
