"""Torch's min-cut partitioner, with our own answers to what is a view, what fuses and what may be recomputed."""

from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch._functorch import config, partitioners
from torch._prims import rng_prims
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

NodeTest = Callable[[Node], bool]

run_and_save_rng_state = rng_prims.run_and_save_rng_state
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

_PROHIBITIVE_SIZE = 1 << 60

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
    is_unsavable: NodeTest,
    amend_saved: Callable[..., list[Node]],
) -> tuple[GraphModule, GraphModule]:
    """Cut the graph without merging any nodes and without saving any view. `keep_order` applies to backward.

    `amend_saved(chosen, backward_nodes, is_forward)` has the last word on what is saved.
    """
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
    scope["_size_of"] = lambda node: _PROHIBITIVE_SIZE if is_unsavable(node) else partitioners._size_of(node)
    if keep_order:
        scope["reordering_to_mimic_autograd_engine"] = lambda backward: backward
    scope.update({name: _in_scope(scope[name], scope) for name in _CALL_CHAIN})
    choose = scope["choose_saved_values_set"]
    scope["choose_saved_values_set"] = lambda graph, passes, **budget: amend_saved(
        choose(graph, passes, **budget), passes.required_bw_nodes, passes.is_required_fw
    )
    with config.patch(_SETTINGS):
        return _in_scope(min_cut_rematerialization_partition, scope)(
            joint, joint_inputs, num_fwd_outputs=num_fwd_outputs, static_lifetime_input_indices=list(free_inputs)
        )


def _in_scope(function: Any, scope: dict[str, Any]) -> Callable[..., Any]:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def traced_in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def must_save(node: Node) -> None:
    """Forbid the partitioner to recompute this node in backward."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def keep_in_own_pass(node: Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward" if traced_in_backward(node) else "must_be_in_forward"
    node.meta.pop("recompute", None)


def keep_in_backward(node: Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward"
