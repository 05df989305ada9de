"""Fixes that trace a call as other operators, so that its results have eager's shapes, types and random numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..compat.autograd import running_node_name
from ..compat.operators import Operator
from ..compat.tensor_state import looks_channels_last
from ..footprint import Footprint
from .strides import in_order

aten = torch.ops.aten
_SUM = 0  # The value of an embedding bag's `mode`.

_LIBRARY = torch.library.Library("mutsafe", "FRAGMENT")
_LIBRARY.define(
    "bernoulli_like(Tensor self, float p, *, Generator? generator=None) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
_LIBRARY.impl(
    "bernoulli_like", lambda x, p, **how: torch.empty_like(x).bernoulli_(p, **how), "CompositeExplicitAutograd"
)
torch.library.register_fake("mutsafe::bernoulli_like", lambda x, p, **how: torch.empty_like(x), lib=_LIBRARY)
bernoulli_like = torch.ops.mutsafe.bernoulli_like

_LIBRARY.define(
    "normal(Tensor mean, Tensor std, *, Generator? generator=None) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_LIBRARY.impl("normal", aten.normal.Tensor_Tensor, "CompositeExplicitAutograd")
torch.library.register_fake(
    "mutsafe::normal",
    lambda mean, std, **how: mean.new_empty(torch.broadcast_shapes(mean.shape, std.shape)),
    lib=_LIBRARY,
)


def unique(operator: Operator, named: dict[str, Any]) -> Any:
    """Count `dim` from the start, ask for every result, and put `dim` outermost in memory as eager does."""
    if named["dim"] is None:
        return NotImplemented
    rank = named["self"].ndim
    dim = named["dim"] % max(rank, 1)
    values, *others = operator(**named | {"dim": dim, "return_inverse": True, "return_counts": True})
    return in_order(values, [dim, *range(dim), *range(dim + 1, rank)]) if dim else values, *others


def embedding_bag(operator: Operator, named: dict[str, Any]) -> Any:
    """Empty the `offset2bag` result where the CPU takes its fast path."""
    weight, scales = named["weight"], named["per_sample_weights"]
    is_fast = named["mode"] == _SUM and named["padding_idx"] < 0
    if not (is_fast and weight.dtype == torch.bfloat16):
        return NotImplemented
    if weight.stride(1) != 1 or (scales is not None and scales.stride(0) != 1):
        return NotImplemented
    sums, bag_of_index, *others = operator(**named)
    return sums, aten.empty([0], dtype=bag_of_index.dtype, device=weight.device), *others


def batch_norm_with_update(operator: Operator, named: dict[str, Any]) -> Any:
    """Trace the plain batch norm, which is what the CPU runs, and add an empty reserve."""
    plain, named = aten._native_batch_norm_legit.default, named | {"training": True}
    if (results := norm_of_mixed_types(plain, named)) is NotImplemented:
        results = plain(**named)
    return *results, aten.empty([0], dtype=torch.uint8, device=named["input"].device)


def norm_of_mixed_types(operator: Operator, named: dict[str, Any]) -> Any:
    """Trace the norm in float32 and convert its first result, so that backward gets unrounded statistics."""
    x, data = named["input"], named.keys() & {"input", "grad_out"}
    parameter_types = {each.dtype for name, each in named.items() if isinstance(each, Tensor) and name not in data}
    if not (x.dtype in (torch.float16, torch.bfloat16) and parameter_types == {torch.float32}):
        return NotImplemented
    first, *others = operator(
        **named | {name: aten._to_copy(named[name], dtype=torch.float32) for name in sorted(data)}
    )
    return None if first is None else aten._to_copy(first, dtype=x.dtype), *others


def _power(base: Tensor, exponent: Any) -> Tensor:
    result = aten.pow.Tensor_Scalar(base, exponent)
    is_logical = base.dtype == torch.bool and isinstance(exponent, bool)
    return aten._to_copy(result, dtype=torch.bool) if is_logical else result


def power_of_bools(operator: Operator, named: dict[str, Any]) -> Any:
    bases, exponents = named["self"], named["exponent"]
    if isinstance(bases, Tensor):
        return _power(bases, exponents)
    if all(base.dtype != torch.bool for base in bases):
        return NotImplemented
    return list(map(_power, bases, exponents if isinstance(exponents, list) else [exponents] * len(bases)))


def bernoulli_in_place(operator: Operator, named: dict[str, Any]) -> Any:
    x = named["self"]
    return aten.copy_(x, bernoulli_like(x, named["p"], generator=named["generator"]))


def native_dropout(operator: Operator, named: dict[str, Any]) -> Any:
    return operator(**named | {"train": True}) if named["train"] is None else NotImplemented


def normal_of_mixed_types(operator: Operator, named: dict[str, Any]) -> Any:
    return NotImplemented if named["mean"].dtype == named["std"].dtype else torch.ops.mutsafe.normal(**named)


def roll(operator: Operator, named: dict[str, Any]) -> Any:
    """Join two slices for each dimension, as the CPU's kernel does."""
    x = named["self"]
    if not (named["dims"] and looks_channels_last(x.shape, x.stride())):
        return NotImplemented
    for shift, dim in zip(named["shifts"], named["dims"], strict=True):
        start = -shift % x.shape[dim]
        x = aten.cat([aten.slice(x, dim, start), aten.slice(x, dim, 0, start)], dim)
    return x


def shrink_backward(operator: Operator, named: dict[str, Any]) -> Any:
    """For symbolic sizes, use the backward of `hardtanh`, which takes them and treats a NaN alike."""
    grad, x, limit = named.values()
    if not free_symbols((grad, x)):
        return NotImplemented
    passed = aten.hardtanh_backward(grad, aten.clamp(x, -1, 1), -2, 2)
    return aten.masked_fill(passed, aten.le(aten.abs(x), limit), 0)


def copy_of_a_number(operator: Operator, named: dict[str, Any]) -> Any:
    x, source = named["self"], named["src"]
    if isinstance(source, Tensor):
        return NotImplemented
    is_whole = isinstance(source, int | torch.SymInt)
    dtype = torch.int64 if is_whole else torch.complex128 if isinstance(source, complex) else torch.float64
    return operator(x, aten.scalar_tensor(source, dtype=dtype, device=x.device))


def polygamma_in_place(operator: Operator, named: dict[str, Any]) -> Any:
    return aten.copy_(named["self"], aten.polygamma(named["n"], named["self"]))


def scatter_into_broadcast(operator: Operator, named: dict[str, Any]) -> Any:
    if not Footprint.of(named["self"]).may_overlap_itself():
        return NotImplemented
    return operator(**named | {"self": aten.clone.default(named["self"])})


def batch_norm_by_mode(x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *constants: float) -> Any:
    if training:
        return aten._native_batch_norm_legit.default(x, weight, bias, mean, var, True, *constants)
    return aten._native_batch_norm_legit_no_training.default(x, weight, bias, mean, var, *constants)


def zeros_in_scattered_products(operator: Operator, named: dict[str, Any]) -> Any:
    """Assert at run time that no two zeros go to one place, where torch's formula branches on that."""
    if not running_node_name().startswith(("ScatterReduceBackward", "IndexReduceBackward")):
        return NotImplemented
    message = "A product that two zeros are scattered into has no second derivative, which `create_graph=True` asks for"
    aten._assert_async.msg(aten.logical_not(named["self"]), message)
    return False
