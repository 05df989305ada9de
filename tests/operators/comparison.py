"""Tells two observations of a case apart."""

import math
from dataclasses import dataclass

import torch

# Relative, and absolute below 1.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class Difference:
    aspect: str
    detail: str
    traceback: str = ""


def differences(case, expected, actual, reference=None, *, values=True):
    """With a float64 `reference`, numbers may differ from eager's if they are no further from it."""
    wanted, got = _parts(expected), _parts(actual)
    if list(wanted) != list(got):
        yield Difference("structure", f"eager {list(wanted)}, compiled {list(got)}")
        return
    exact = _parts(reference) if reference else {}
    has_values = values and "empty" not in case.operator and not case.operator.startswith("resize")
    for name in wanted:
        at_nan = _gradient_at_nan(name, expected)
        found = _part_differences(case, name, wanted[name], got[name], exact.get(name), at_nan, has_values=has_values)
        for aspect, detail in found:
            yield Difference(aspect, f"{name}: {detail}")
    if _sharing(wanted) != _sharing(got):
        yield Difference("aliasing", f"eager {_sharing(wanted)}, compiled {_sharing(got)}")


def _parts(observation):
    kinds = {"result": observation.results, "input": observation.inputs, "gradient": observation.gradients}
    return {f"{kind} {n}": part for kind, parts in kinds.items() for n, part in enumerate(parts)}


def _gradient_at_nan(name, observation):
    """The elements of this part that are a unary operator's gradient at NaN."""
    if name.startswith("gradient") and len(observation.inputs) == 1:
        return _numbers(observation.inputs[0]).isnan()
    return torch.tensor(False)


def _part_differences(case, name, wanted, got, exact, at_nan, *, has_values):
    if not (isinstance(wanted, torch.Tensor) and isinstance(got, torch.Tensor)):
        if repr(wanted) != repr(got):
            yield "structure", f"eager {wanted!r:.60}, compiled {got!r:.60}"
        return
    if _type(wanted) != _type(got):
        yield "type", f"eager {_type(wanted)}, compiled {_type(got)}"
        return
    if has_values:
        yield from _value_differences(case, wanted, got, exact, at_nan, is_result=name.startswith("result"))
    # Autograd restrides a gradient as it accumulates it.
    if _has_memory(wanted) and not name.startswith("gradient") and _layout(wanted) != _layout(got):
        yield "strides", f"eager {_layout(wanted)}, compiled {_layout(got)}"
    elif name.startswith("input") and _has_memory(wanted):
        if bool(wanted._version) != bool(got._version):
            yield "version", f"eager {wanted._version}, compiled {got._version}"
        if has_values and not torch.equal(_surroundings(wanted), _surroundings(got)):
            yield "surroundings", "the storage around it differs"


def _type(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.layout, tensor.device, tensor.requires_grad


def _numbers(tensor):
    tensor = tensor.detach().to_dense().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()


def _value_differences(case, wanted, got, exact, at_nan, *, is_result):
    wanted, got = _numbers(wanted), _numbers(got)
    if wanted.dtype not in _TOLERANCES:
        yield from _described("values", wanted != got, wanted, got)
        return
    unit, signs = _largest(wanted) if case.is_scaled else 1, is_result and case.is_elementwise
    wrong = _error(got, wanted, unit) > max(_TOLERANCES[dtype] for dtype in (wanted.dtype, *case.mixed_types))
    if wrong.any() and isinstance(exact, torch.Tensor) and (exact := _numbers(exact)).shape == wanted.shape:
        wrong &= _further_than_eager(wanted, got, exact, unit)
    yield from _described("gradient at NaN", wrong & at_nan, wanted, got)
    wrong &= ~at_nan
    for aspect, places in {
        "values": wrong & wanted.isfinite() & got.isfinite(),
        "non-finite for finite": wrong & wanted.isfinite() & ~got.isfinite(),
        "finite for non-finite": wrong & ~wanted.isfinite() & got.isfinite(),
        "kind of non-finite": wrong & ~wanted.isfinite() & ~got.isfinite(),
        "signed zeros": signs & (wanted == 0) & (got == 0) & (wanted.signbit() != got.signbit()),
    }.items():
        yield from _described(aspect, places, wanted, got)


def _further_than_eager(wanted, got, exact, unit):
    exact = torch.where(exact.to(wanted.dtype).isinf(), exact * math.inf, exact)
    eagers = _error(wanted, exact, unit)
    # Where eager is infinitely wrong, only the right number is better.
    allowed = torch.where(eagers.isinf(), _TOLERANCES[wanted.dtype], eagers.nan_to_num(posinf=0).max())
    return _error(got, exact, unit) > allowed


def _largest(numbers):
    """The largest finite magnitude, or else the least that has full precision."""
    return max([torch.finfo(numbers.dtype).tiny, *numbers[numbers.isfinite()].double().abs().tolist()])


def _error(got, wanted, unit):
    """Relative, and below `unit` relative to that."""
    got, wanted = got.double(), wanted.double()
    error = ((got - wanted).abs() / wanted.abs().clamp(min=unit)).nan_to_num(math.inf, math.inf)
    return error.masked_fill((got == wanted) | (got.isnan() & wanted.isnan()), 0)


def _described(aspect, wrong, wanted, got):
    if places := wrong.nonzero().flatten().tolist():
        shown = "; ".join(f"at {n} eager {wanted[n].item():.8g}, compiled {got[n].item():.8g}" for n in places[:3])
        yield aspect, f"{len(places)} of {len(wrong)} differ: {shown}"


def _has_memory(part):
    return isinstance(part, torch.Tensor) and part.layout == torch.strided and part.numel() > 0


def _layout(tensor):
    return [
        stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.stride())
    ], tensor.storage_offset()


def _surroundings(tensor):
    """The bytes of its storage, with its own elements blanked."""
    memory, width = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage().clone()), tensor.itemsize
    strides = [stride * width for stride in tensor.stride()]
    memory.as_strided([*tensor.shape, width], [*strides, 1], tensor.storage_offset() * width).zero_()
    return memory


def _sharing(parts):
    """For each part, the first on its storage and the first that is the same object."""
    storages, objects = {}, {}
    firsts = {
        name: (storages.setdefault(part.untyped_storage().data_ptr(), name), objects.setdefault(id(part), name))
        for name, part in parts.items()
        if _has_memory(part) and not name.startswith("gradient")
    }
    return {name: first for name, first in firsts.items() if first != (name, name)}
