"""Compares a compiled call with eager in everything that a caller can see."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compat.tensor_state import storage_key
from ..formatting import error_summary
from .copies import has_memory
from .observation import Observation, observe
from .rounding import Tolerance

_GROSS = 0.1  # A relative error that only cancellation or chaos can explain.


@dataclass(frozen=True)
class Comparison:
    expected: Observation
    difference: str | None  # The first difference, in plain words.
    all_noise: Sequence[str] = ()  # Tensors that differ grossly, but no more than eager's own under other rounding.
    is_repeatable: bool = True  # If not, `difference` is between two runs of eager, and proves nothing.
    order: int = 0  # Of the highest derivatives that were compared.


def compare(
    eager: Callable[..., Any], compiled: Callable[..., Any], inputs: Mapping[str, Any], order: int = 1
) -> Comparison:
    """Runs both functions on copies of the named inputs, and takes derivatives up to `order`, as far as eager can."""
    first = expected = observe(eager, inputs, order=order)
    while expected.backward_error:
        order -= 1
        expected = observe(eager, inputs, order=order)
    tolerance = Tolerance(
        expected.values,
        lambda seed: observe(eager, inputs, order=order, seed=seed).values,
        before=expected.overwritten,
    )
    difference = next(_differences(expected, observe(compiled, inputs, order=order), tolerance), None)
    all_noise = [name for name, deviation in tolerance.excused.items() if deviation.mean > _GROSS]
    if difference or tolerance.excused:
        # What changes from run to run would pass for a fault of the compiler's, or else for rounding.
        again, rigid = observe(eager, inputs, order=order), Tolerance(expected.tensors, lambda _: {}, _GROSS)
        own = itertools.chain(_differences(expected, again, tolerance), _values(expected.tensors, again.tensors, rigid))
        if change := next(own, None):
            return Comparison(first, change.replace("compiled", "a second eager run"), is_repeatable=False)
    return Comparison(first, difference, all_noise, order=order)


def _differences(expected: Observation, actual: Observation, tolerance: Tolerance) -> Iterator[str]:
    """Yields the differences between two observations, of which only the first may be taken.

    Each test assumes that the earlier ones found nothing, as a comparison of values assumes equal shapes.
    """
    if expected.error or actual.error:
        if not actual.error and expected.error:
            yield f"eager raises {error_summary(expected.error)}, but compiled returns"
        elif not expected.error and actual.error:
            yield f"eager returns, but compiled raises {error_summary(actual.error)}"
        return
    if actual.backward_error:
        yield f"eager's backward works, but compiled raises {error_summary(actual.backward_error)}"
    if not all(map(torch.equal, expected.random_state, actual.random_state)):
        yield "compiled does not draw the random numbers that eager draws: the generator ends in another state"
    yield from _structure(expected.values | expected.plain_results, actual.values | actual.plain_results)
    yield from _values(expected.tensors | expected.surroundings, actual.values, tolerance)
    for name, wanted in expected.plain_results.items():
        if not _is_same_plain_value(wanted, got := actual.plain_results[name]):
            yield f"{name} differs: eager has {wanted!r}, compiled has {got!r}"
    yield from _aliasing(expected.tensors, actual.tensors)
    for name, wanted in expected.tensors.items():
        yield from _layout(name, wanted, actual.tensors[name])
    for name in expected.written:
        if name not in actual.written:
            yield f"compiled does not move the version counter of {name} as eager does, so autograd misses the write"
    yield from _values(expected.gradients, actual.gradients, tolerance)


def _structure(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> Iterator[str]:
    for name in {**expected, **actual}:
        wanted, got = (_kind(side[name]) if name in side else "nothing" for side in (expected, actual))
        if wanted != got:
            yield f"{name} differs: eager has {wanted}, compiled has {got}"


def _kind(item: Any) -> str:
    if not isinstance(item, Tensor):
        return "None" if item is None else f"a value of type {type(item).__name__}"
    shape = f"{item.size(0)} pieces" if item.is_nested else f"shape {list(item.shape)}"
    noun = "tensor" if type(item) in (Tensor, torch.nn.Parameter) else type(item).__name__
    return f"a {item.dtype} {noun} of {shape} on {item.device}"


def _values(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor], tolerance: Tolerance) -> Iterator[str]:
    for name in expected:
        if mismatch := tolerance.mismatch(name, actual[name]):
            yield f"{name} {mismatch}"


def _is_same_plain_value(wanted: Any, got: Any) -> bool:
    if isinstance(wanted, float):  # It came out of a tensor of unknown precision.
        return math.isclose(wanted, got, rel_tol=2e-2, abs_tol=1e-5) or (math.isnan(wanted) and math.isnan(got))
    return bool(wanted == got)


def _aliasing(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> Iterator[str]:
    eager_owners: dict[Any, str] = {}
    compiled_owners: dict[Any, str] = {}
    for name in expected:
        if has_memory(expected[name]):
            wanted = eager_owners.setdefault(storage_key(expected[name]), name)
            got = compiled_owners.setdefault(storage_key(actual[name]), name)
            if got not in (wanted, name):
                yield f"{name} shares memory with {got} when compiled, but not in eager"
            elif got != wanted:
                yield f"{name} shares memory with {wanted} in eager, but not when compiled"


def _layout(name: str, wanted: Tensor, got: Tensor) -> Iterator[str]:
    if wanted.requires_grad != got.requires_grad:
        yield f"{name} has requires_grad={wanted.requires_grad} in eager, but {got.requires_grad} when compiled"
    if not has_memory(wanted):
        return
    # The stride of a dimension of size one addresses nothing, and eager itself is not consistent about it.
    if any(size > 1 and a != b for size, a, b in zip(wanted.shape, wanted.stride(), got.stride())):
        yield f"{name} has strides {wanted.stride()} in eager, but {got.stride()} when compiled"
    if wanted.storage_offset() != got.storage_offset():
        yield f"{name} has storage offset {wanted.storage_offset()} in eager, but {got.storage_offset()} when compiled"
