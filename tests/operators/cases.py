"""The ways in which each sample is run."""

import random
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import special
from .database import DTYPES, OPERATORS, Reach, Sample, operand_count, samples_of
from .program import observe

# One float of another type than the rest, rows of one number, and floats whose squares underflow or overflow.
EDGE_VARIANTS = tuple(kind + form for kind in ("mixed", "constant", "tiny", "huge") for form in ("", "_gradient"))
COMMON_VARIANTS = ("plain", "strided", "in_place", "gradient", "out", "special", "special_gradient", "promotion")
VARIANTS = COMMON_VARIANTS + EDGE_VARIANTS
_ON_SPECIAL_VALUES = ("special", "promotion", "constant", "tiny", "huge")


@dataclass(frozen=True)
class Case:
    operator: str
    dtype: str
    variant: str
    sample: Sample

    @property
    def name(self):
        return f"{self.operator} {self.dtype} {self.variant} [{self.sample.name}]"

    @property
    def function(self):
        entry = OPERATORS[self.operator]
        return entry.inplace_variant if self.variant == "in_place" else entry.op

    @property
    def differentiates(self):
        return self.variant.endswith("gradient")

    @property
    def mixed_types(self):
        return {each.dtype for each in _floats(self.sample)} if self.variant.startswith("mixed") else set()

    @property
    def is_scaled(self):
        return self.variant.startswith(("tiny", "huge"))

    @property
    def is_elementwise(self):
        return operand_count(OPERATORS[self.operator]) is not None or self.operator.startswith("_foreach")


def cases_of(operator, settings):
    """The cases that eager accepts, at most `settings.limit` for each dtype and variant."""
    entry = OPERATORS[operator]
    for dtype in settings.dtypes:
        if DTYPES[dtype] not in entry.supported_dtypes("cpu"):
            continue
        samples = samples_of(entry, DTYPES[dtype], settings.seed)
        lowered = _reach(Case(operator, dtype, "plain", sample) for sample in samples[:: len(samples) // 4 + 1])
        if settings.lowered_only and not any(lowered):
            continue
        for variant in settings.variants:
            # Library routines may hang or crash on special values, and are eager's own anyway.
            if variant.startswith(_ON_SPECIAL_VALUES) and not (lowered and all(lowered)):
                continue
            choices = random.Random(f"{settings.seed} {operator} {dtype} {variant}")
            candidates = _candidates(entry, DTYPES[dtype], variant, samples, settings.seed, choices)
            cases = (_varied(Case(operator, dtype, variant, sample), choices) for sample in candidates)
            yield from islice(islice(filter(_eager_accepts, cases), settings.first, None), settings.limit)


def _candidates(entry, dtype, variant, samples, seed, choices):
    operands = operand_count(entry)
    if (variant == "in_place" and entry.inplace_variant is None) or (variant == "out" and not entry.supports_out):
        return []
    if variant == "promotion":
        samples = [_with_keywords(entry, dtype, each) for each in special.promotions(dtype) if operands == 2]
    if variant.endswith("gradient"):
        if not (entry.supports_autograd and (dtype.is_floating_point or dtype.is_complex)):
            return []
        samples = samples_of(entry, dtype, seed, requires_grad=True)
    samples = choices.sample(samples, len(samples))
    if variant in EDGE_VARIANTS:
        samples = [each for each in samples if len(_floats(each)) > variant.startswith("mixed")]
    if variant.startswith("special") and operands:
        grid = special.grid(dtype, operands, repeats=2 if variant == "special" else 32)
        args = tuple(each.requires_grad_(variant == "special_gradient") for each in grid.args)
        samples.insert(0, _with_keywords(entry, dtype, replace(grid, args=args)))
    return samples


def _floats(sample):
    tensors = (each for each in tree_leaves((sample.args, sample.kwargs)) if isinstance(each, torch.Tensor))
    return [each for each in tensors if each.is_floating_point() and each.layout == torch.strided and each.numel()]


def _at_an_edge(case, tensor, choices):
    """`tensor` as one of the `EDGE_VARIANTS` has it."""
    plain = tensor.detach()
    if case.variant.startswith("mixed"):
        changed = plain.to(choices.choice([t for t in DTYPES.values() if t.is_floating_point and t != plain.dtype]))
    elif case.variant.startswith("constant"):
        changed = special.in_constant_rows(plain)
    else:
        changed = special.scaled(plain, is_tiny=case.variant.startswith("tiny"))
    return changed.requires_grad_(tensor.requires_grad)


def _with_keywords(entry, dtype, sample):
    """Some entries differ only in the keywords that their samples carry, as the kinds of division do."""
    return replace(sample, kwargs=entry.sample_kwargs("cpu", dtype, sample.args[0])[0])


def _varied(case, choices):
    floats = _floats(case.sample) if case.variant in EDGE_VARIANTS else []
    chosen = choices.choice(floats) if case.variant.startswith("mixed") else next(iter(floats), None)

    def vary(tensor):
        if tensor is chosen:
            return _at_an_edge(case, tensor, choices)
        if tensor.layout != torch.strided:
            return tensor
        if case.variant == "strided" or (case.variant in ("in_place", "gradient") and choices.random() < 0.5):
            return _non_contiguous(tensor, choices)
        # Other integers may be indices.
        is_data = tensor.is_floating_point() or case.is_elementwise or tensor is case.sample.args[0]
        if case.variant.startswith("special") and case.sample.name != "grid" and is_data:
            return special.sprinkled(tensor, choices, extremes=case.is_elementwise)
        return tensor

    args, kwargs = tree_map_only(torch.Tensor, vary, (case.sample.args, case.sample.kwargs))
    if case.variant == "out" and _eager_accepts(case):
        results = [_inside_a_buffer(result) for result in observe([case])[0].results]
        kwargs["out"] = results[0] if len(results) == 1 else tuple(results)
    return replace(case, sample=replace(case.sample, args=args, kwargs=kwargs))


def _non_contiguous(tensor, choices):
    """The same elements with the dimensions in another order, or with gaps and an offset, or both."""
    order = choices.sample(range(tensor.ndim), tensor.ndim)
    if tensor.ndim in (4, 5) and choices.random() < 0.5:
        order = [0, *range(2, tensor.ndim), 1]
    step = 2 if order == sorted(order) else choices.choice((1, 2))
    memory = torch.ones([*(tensor.shape[dim] for dim in order), step], dtype=tensor.dtype)
    view = memory[..., -1].permute([order.index(dim) for dim in range(tensor.ndim)])
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _inside_a_buffer(result):
    if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
        return result
    return torch.ones(result.numel() + 2, dtype=result.dtype)[1:-1].view(result.shape)


def _eager_accepts(case):
    try:
        observe([case])
    except Exception:
        return False
    return True


def _reach(cases):
    reach = Reach()
    for case in filter(_eager_accepts, cases):
        observe([case], reach.watching)
    return reach.lowered
