"""Why a plan cannot be captured, as far as the plan itself shows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..compat import cuda_graphs
from ..compat.higher_order import triton_kernel_mutation
from ..compat.operators import Operator
from ..compat.schemas import by_name, draws_random_numbers, is_builtin
from ..frontend.aot_graph import AOTGraph
from ..ir.index import Symbol
from ..ir.plan import Invoke, Launch, Plan
from ..ir.program import EMPTY, Call, External, Output, flatten
from ..ir.values import Host, Value, View
from ..runtime.names import resolve

aten = torch.ops.aten

_NUMBERS = (int, float, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)
_TRANSFERS = (aten._to_copy.default, aten.copy.default, aten.copy_.default)
# Their seed is a CPU tensor in a plain launch and a GPU tensor in a capture, and each backward reads only its own kind.
_SEEDED_ON_THE_HOST = (
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
    aten._efficient_attention_forward.default,
    aten._efficient_attention_backward.default,
)


class Uncapturable(Exception):
    """Raised when a plan cannot be captured. The message completes "it is launched plainly, because ..."."""


def gpu_of(aot_graph: AOTGraph, plan: Plan, externals: Sequence[Any]) -> torch.device:
    """The one GPU that the plan works on. Raises Uncapturable unless a graph can do all of that work."""
    values = [*plan.program.given, *(value for call in calls_of(plan) for value in _values(call))]
    values += [value for work in plan.work if isinstance(work, Launch) for value in work.memory]
    gpus = {value.device for value in values if _is_on_gpu(value)}
    if len(gpus) != 1:
        raise Uncapturable("it uses several GPUs" if gpus else "it has no CUDA tensors")
    if all(isinstance(work, Invoke) and work.call.function == EMPTY for work in plan.work):
        raise Uncapturable("it launches nothing")
    for call in calls_of(plan):
        if reason := _obstacle_in(call, externals):
            raise Uncapturable(f"{call.origin.operator} {reason}, at {call.origin.source}")
    _require_scalars_on_the_host(aot_graph, plan, values, externals)
    return gpus.pop()


def calls_of(plan: Plan) -> Iterator[Call]:
    return (step.call for step in plan.steps if isinstance(step, Invoke))


def callee(call: Call) -> Any:
    """The function that a call names. None if it has no name, and so is no operator."""
    return resolve(call.function) if isinstance(call.function, str) else None


def is_random(call: Call) -> bool:
    return draws_random_numbers(callee(call), call.args, call.kwargs)


def _obstacle_in(call: Call, externals: Sequence[Any]) -> str | None:
    function = callee(call)
    if function is torch.empty_strided or function is triton_kernel_mutation:
        return None
    if not isinstance(function, Operator):  # Arithmetic on numbers is fixed by the numbers.
        return "runs in Python" if _values(call) else None
    is_known = is_builtin(function) or function.name() == "mutsafe::bernoulli_like"
    if not is_known or function is aten._print.default:
        return "may do work on the host, which a replay would leave out"
    opaque = (externals[each.index] for each in flatten((call.args, call.kwargs)) if isinstance(each, External))
    if any(isinstance(each, torch.Generator) for each in opaque):
        return "draws from a generator of its own"
    if function in _SEEDED_ON_THE_HOST and by_name(function, call.args, call.kwargs)["dropout_p"] != 0:
        return "keeps the seed of its dropout on the host"
    if not any(map(_is_on_gpu, _values(call))):
        return "draws random numbers on the host" if is_random(call) else None
    if function in _TRANSFERS and not all(map(_is_on_gpu, _values(call))):
        return "copies between the host and the GPU"
    if torch.Tag.data_dependent_output in function.tags or any(isinstance(r.item, Symbol) for r in call.returns):
        return "makes the host wait for a result"
    return None


def _require_scalars_on_the_host(
    aot_graph: AOTGraph, plan: Plan, values: list[Value], externals: Sequence[Any]
) -> None:
    """Raises Uncapturable unless the host computes only from numbers that each call compares.

    A capture fixes whatever the host computes.
    """
    program = plan.program
    for node, item in zip(aot_graph.module.graph.find_nodes(op="placeholder"), program.inputs):
        if isinstance(item, Host) and not isinstance(node.meta.get("val"), _NUMBERS):
            raise Uncapturable(f"its input {node.name} is neither a plain tensor nor a number")
    for held, constant in program.constants.items():
        if isinstance(held, Host):
            raise Uncapturable(f"it holds a {type(externals[constant.index]).__name__}, which is no plain tensor")
    results = (each.view.value for each in program.outputs[: aot_graph.results] if isinstance(each, Output))
    for verb, subjects in (("writes", program.obligations), ("returns", set(results) - set(program.given))):
        if on_host := [value for value in subjects if not _is_on_gpu(value)]:
            raise Uncapturable(f"it {verb} {on_host[0].name}, which is on the host")
    if large := [value for value in values if not _is_on_gpu(value) and value.layout.numel not in (0, 1)]:
        raise Uncapturable(f"it uses {large[0].name}, which is on the host and no scalar")


def _is_on_gpu(value: Value) -> bool:
    return cuda_graphs.is_gpu(value.device)


def _values(call: Call) -> list[Value]:
    items = (*call.operands, *(each.item for each in call.returns))
    return [item.value for item in items if isinstance(item, View)]
