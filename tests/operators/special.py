"""The numbers that random samples never hold: NaN, infinities, signed zeros, ties and extremes."""

import math

import torch

from .database import DTYPES, Sample

_NON_FINITE = (math.nan, math.inf, -math.inf)
_SCALARS = (0, 1, -1, 2, 3, -2, 70000, 2**40 + 1, 2**63, True, -0.0, 0.1, 0.5, -0.5, 2.5, 1e-9, 1e5, *_NON_FINITE)


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:  # Beyond these, eager's vector code and its scalar code disagree.
        parts = torch.tensor([0.0, 1.0, -0.5, 1e-3, -3.0, 21.0])
        return torch.complex(*torch.meshgrid(parts, parts, indexing="ij")).flatten().to(dtype)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        sizes = (0.0, limits.tiny / 4, 1e-3, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 6.0, 21.0, 100.0, 1000.0, limits.max)
        return torch.tensor([*sizes, *(-size for size in sizes), *_NON_FINITE], dtype=dtype)
    limits = torch.iinfo(dtype)
    numbers = (0, 1, -1, 2, -2, 3, -7, 63, 64, 2**24 + 1, -(2**31), 2**53 + 1, limits.max, limits.min + 1)
    return torch.tensor(numbers).to(dtype)


def grid(dtype, operands, *, repeats):
    """Every special value against every other.

    Eager computes the last few elements by other code than the rest. Two `repeats` of a lone operand's values reach
    both, and 32 only the vector code.
    """
    values = special_values(dtype)
    if operands == 1:
        return Sample("grid", (values.repeat(repeats),), {})
    return Sample("grid", tuple(each.clone() for each in torch.meshgrid(values, _divisors(dtype), indexing="ij")), {})


def promotions(dtype):
    """Special values against Python numbers, and against tensors of other types with and without dimensions."""
    values = special_values(dtype)
    others = {repr(number): number for number in _SCALARS}
    for name, other in (DTYPES | {"uint8": torch.uint8, "int32": torch.int32}).items():
        others[name] = _divisors(other)[:, None]
        others[f"0-d {name}"] = torch.tensor(0.1 if other.is_floating_point else 259).to(other)
    return [
        Sample(f"{side} {name}", args, {})
        for name, other in others.items()
        for side, args in (("by", (values, other)), ("from", (other, values)))
    ]


def _divisors(dtype):
    """One integer zero would make eager refuse a whole division."""
    values = special_values(dtype)
    return values if dtype.is_floating_point or dtype == torch.bool else values[1:]


def sprinkled(tensor, choices, *, extremes):
    """`tensor` with some special elements. Finite `extremes` would make a sum depend on its order."""
    pool = special_values(tensor.dtype)
    if tensor.is_floating_point() and not extremes:
        pool = torch.tensor([0.0, -0.0, 1.0, 1.0, choices.choice(_NON_FINITE)], dtype=tensor.dtype)
    generator = torch.Generator().manual_seed(choices.getrandbits(32))
    picks = pool[torch.randint(len(pool), tensor.shape, generator=generator)]
    is_special = torch.rand(tensor.shape, generator=generator) < 0.4
    mixed = torch.where(is_special.to(tensor.device), picks.to(tensor.device), tensor.detach())
    return mixed.requires_grad_(tensor.requires_grad)


def in_constant_rows(tensor):
    """`tensor` with one number in each slice along its first dimension."""
    first = tensor[(slice(None), *[slice(1)] * (tensor.ndim - 1))] if tensor.ndim > 1 else tensor.flatten()[0]
    return first.expand(tensor.shape).clone()


def scaled(tensor, *, is_tiny):
    """`tensor` at a magnitude that its type holds, although not that of its square."""
    limits = torch.finfo(tensor.dtype)
    return tensor * (limits.tiny if is_tiny else limits.max) ** 0.65
