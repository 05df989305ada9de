"""Operators that torch would trace with the wrong shape, type or numbers, spelled so that the trace is true.

Each function takes the operator and its arguments by name, and returns NotImplemented if the call is traced rightly.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols

from ...compat.functionalization import by_name
from ...compat.operators import Operator
from ...compat.refused_types import eager_result_type
from ...compat.tensor_state import looks_channels_last
from ..capture.layouts import in_order
from ..refusals import Unrepresentable

aten = torch.ops.aten
_SUM = 0  # The value of an embedding bag's `mode`.

# Torch's pure form of `bernoulli_` draws for a contiguous tensor, which puts the numbers in other places.
_LIBRARY = torch.library.Library("mutsafe", "FRAGMENT")
_LIBRARY.define(
    "bernoulli_like(Tensor self, float p, *, Generator? generator=None) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
_LIBRARY.impl(
    "bernoulli_like", lambda x, p, **how: torch.empty_like(x).bernoulli_(p, **how), "CompositeExplicitAutograd"
)
torch.library.register_fake("mutsafe::bernoulli_like", lambda x, p, **how: torch.empty_like(x), lib=_LIBRARY)

# A sample has the type of its mean, and torch's fake kernel promotes that with the deviation's.
_LIBRARY.define(
    "normal(Tensor mean, Tensor std, *, Generator? generator=None) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_LIBRARY.impl("normal", aten.normal.Tensor_Tensor, "CompositeExplicitAutograd")
torch.library.register_fake(
    "mutsafe::normal",
    lambda mean, std, **how: mean.new_empty(torch.broadcast_shapes(mean.shape, std.shape)),
    lib=_LIBRARY,
)


def _unique(operator: Operator, named: dict[str, Any]) -> Any:
    """The shapes are wrong if `dim` counts from the end, and for results that are not asked for."""
    if named["dim"] is None:
        return NotImplemented
    rank = named["self"].ndim
    dim = named["dim"] % max(rank, 1)
    values, *others = operator(**named | {"dim": dim, "return_inverse": True, "return_counts": True})
    return in_order(values, [dim, *range(dim), *range(dim + 1, rank)]) if dim else values, *others


def _embedding_bag(operator: Operator, named: dict[str, Any]) -> Any:
    """The CPU's fast sum leaves the bag of each index for backward to find. Torch overlooks that for bfloat16."""
    weight, scales = named["weight"], named["per_sample_weights"]
    is_fast = named["mode"] == _SUM and named["padding_idx"] < 0 and weight.device.type == "cpu"
    if not (is_fast and weight.dtype == torch.bfloat16):
        return NotImplemented
    if weight.stride(1) != 1 or (scales is not None and scales.stride(0) != 1):
        return NotImplemented
    sums, bag_of_index, *others = operator(**named)
    return sums, aten.empty([0], dtype=bag_of_index.dtype, device=weight.device), *others


def _batch_norm_with_update(operator: Operator, named: dict[str, Any]) -> Any:
    """On the CPU it is the plain batch norm, whose statistics may have half precision."""
    if (device := named["input"].device).type != "cpu":
        return NotImplemented
    results = call_with_meta_fixups(aten._native_batch_norm_legit.default, (), named | {"training": True})
    return *results, aten.empty([0], dtype=torch.uint8, device=device)


def _norm_of_mixed_types(operator: Operator, named: dict[str, Any]) -> Any:
    """Given half precision and float32 parameters, as under autocast, the CPU keeps its statistics in float32.

    The fake kernels give them the input's type, which would round what backward is given.
    """
    x, data = named["input"], named.keys() & {"input", "grad_out"}
    parameter_types = {each.dtype for name, each in named.items() if isinstance(each, Tensor) and name not in data}
    if not (x.is_cpu and x.dtype in (torch.float16, torch.bfloat16) and parameter_types == {torch.float32}):
        return NotImplemented
    first, *others = operator(
        **named | {name: aten._to_copy(named[name], dtype=torch.float32) for name in sorted(data)}
    )
    return None if first is None else aten._to_copy(first, dtype=x.dtype), *others


def _power(base: Tensor, exponent: Any) -> Tensor:
    """A bool to the power of a bool stays one."""
    result = aten.pow.Tensor_Scalar(base, exponent)
    is_logical = base.dtype == torch.bool and isinstance(exponent, bool)
    return aten._to_copy(result, dtype=torch.bool) if is_logical else result


def _powers(operator: Operator, named: dict[str, Any]) -> Any:
    bases, exponents = named["self"], named["exponent"]
    if all(base.dtype != torch.bool for base in bases):
        return NotImplemented
    return list(map(_power, bases, exponents if isinstance(exponents, list) else [exponents] * len(bases)))


def _bernoulli_(operator: Operator, named: dict[str, Any]) -> Any:
    x = named["self"]
    return aten.copy_(x, torch.ops.mutsafe.bernoulli_like(x, named["p"], generator=named["generator"]))


def _normal(operator: Operator, named: dict[str, Any]) -> Any:
    return NotImplemented if named["mean"].dtype == named["std"].dtype else torch.ops.mutsafe.normal(**named)


def _roll(operator: Operator, named: dict[str, Any]) -> Any:
    """The CPU joins two slices, which keeps channels last. The fake result is always contiguous."""
    x = named["self"]
    if not (x.is_cpu and named["dims"] and looks_channels_last(x.shape, x.stride())):
        return NotImplemented
    for shift, dim in zip(named["shifts"], named["dims"], strict=True):
        start = -shift % x.shape[dim]
        x = aten.cat([aten.slice(x, dim, start), aten.slice(x, dim, 0, start)], dim)
    return x


def _channel_shuffle(operator: Operator, named: dict[str, Any]) -> Any:
    """On CUDA it permutes and calls `contiguous`, which copies nothing if no channel moves."""
    x = named["self"]
    if x.is_cuda and x.ndim > 2 and named["groups"] in (1, x.shape[1]) and x.is_contiguous():
        raise Unrepresentable(f"{operator} moves no channel, and on CUDA then returns its input's memory undeclared")
    return NotImplemented


def _shrink_backward(operator: Operator, named: dict[str, Any]) -> Any:
    """Its fake kernel refuses symbolic sizes. The backward of `hardtanh` treats a NaN alike, and takes them."""
    grad, x, limit = named.values()
    if not free_symbols((grad, x)):
        return NotImplemented
    passed = aten.hardtanh_backward(grad, aten.clamp(x, -1, 1), -2, 2)
    return aten.masked_fill(passed, aten.le(aten.abs(x), limit), 0)


def _copy_(operator: Operator, named: dict[str, Any]) -> Any:
    """Its source may be a number, although the schema says a tensor."""
    x, source = named["self"], named["src"]
    if isinstance(source, Tensor):
        return NotImplemented
    is_whole = isinstance(source, int | torch.SymInt)
    dtype = torch.int64 if is_whole else torch.complex128 if isinstance(source, complex) else torch.float64
    return operator(x, aten.scalar_tensor(source, dtype=dtype, device=x.device))


def _polygamma_(operator: Operator, named: dict[str, Any]) -> Any:
    """Functionalization has no rule for it."""
    return aten.copy_(named["self"], aten.polygamma(named["n"], named["self"]))


_NORMS = (
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
    aten.native_group_norm.default,
    aten.native_group_norm_backward.default,
    aten.native_batch_norm.default,
    aten.native_batch_norm_backward.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._batch_norm_no_update.default,
)
_SPELLINGS: dict[Operator, Callable[[Operator, dict[str, Any]], Any]] = {
    **dict.fromkeys(_NORMS, _norm_of_mixed_types),
    aten.unique_consecutive.default: _unique,
    aten.unique_dim.default: _unique,
    aten._embedding_bag.default: _embedding_bag,
    aten._batch_norm_with_update.default: _batch_norm_with_update,
    aten.pow.Tensor_Scalar: lambda _, named: _power(named["self"], named["exponent"]),
    aten.bernoulli_.float: _bernoulli_,
    aten.normal.Tensor_Tensor: _normal,
    aten.roll.default: _roll,
    aten.channel_shuffle.default: _channel_shuffle,
    aten.hardshrink_backward.default: _shrink_backward,
    aten.softshrink_backward.default: _shrink_backward,
    aten.copy_.default: _copy_,
    aten.polygamma_.default: _polygamma_,
    aten._foreach_pow.Scalar: _powers,
    aten._foreach_pow.ScalarList: _powers,
}


def call_with_meta_fixups(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    spelling = _SPELLINGS.get(operator)
    result = spelling(operator, by_name(operator, args, kwargs)) if spelling else NotImplemented
    return _with_eager_type(operator, args, kwargs) if result is NotImplemented else result


def _with_eager_type(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Given floats of several types, fake kernels promote them where some real ones return the first operand's.

    Such a call is traced on operands of one type, for which both agree, and its result is converted.
    """
    result = operator(*args, **kwargs)
    types = {each.dtype for each in (*args, *kwargs.values()) if _is_float(each)}
    if len(types) < 2 or not _is_float(result):
        return result
    wanted = eager_result_type(operator, args, kwargs)
    if wanted in (None, result.dtype):
        return result
    if torch.Tag.nondeterministic_seeded in operator.tags:  # It would draw other numbers in another type.
        raise Unrepresentable(f"torch traces {operator} as returning {result.dtype}, but it returns {wanted}")
    widest = functools.reduce(torch.promote_types, types)
    named = by_name(operator, args, kwargs)
    promoted = {name: aten._to_copy(each, dtype=widest) for name, each in named.items() if _is_float(each)}
    return aten._to_copy(operator(**named | promoted), dtype=wanted)


def _is_float(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()
