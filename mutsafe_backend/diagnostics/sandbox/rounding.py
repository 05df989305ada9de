"""Tells a difference in rounding from an error.

No fixed tolerance suits both a copy and a deep bfloat16 model. So where two results are not plainly close, eager runs
again with every operator's result moved at random by about one unit in the last place. A difference is rounding if it
is not much larger than what that does to the same tensor.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.inspection import AfterEachOperator
from ...compat.tensor_state import inner_tensors, is_wrapper, storage_key
from .copies import has_memory

_CLOSE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_TRIALS, _MARGIN = 4, 3.0
_MOST_CANCELLED = 10
_SAMPLE = 1 << 16  # Elements that are enough for a median.
# Operators that only move numbers, or draw them.
_EXACT = frozenset(
    {
        *("clone", "copy_", "cat", "stack", "flip", "roll", "repeat", "constant_pad_nd", "where", "relu", "relu_"),
        *("index", "index_select", "gather", "embedding", "index_put_", "index_copy_", "masked_fill", "masked_fill_"),
        *("rand", "rand_like", "uniform_"),
    }
)


class Deviation(NamedTuple):
    largest: float
    mean: float


class Tolerance:
    """Decides whether tensors differ from `expected` by more than rounding. Errors up to `floor` always pass.

    `rerun(seed)` computes `expected` again under `perturbed_rounding(seed)`. `before` has what the updated tensors held
    before the call.
    """

    def __init__(
        self,
        expected: Mapping[str, Tensor],
        rerun: Callable[[int], Mapping[str, Tensor]],
        floor: float = 0.0,
        before: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._expected, self._rerun, self._floor, self._before = expected, rerun, floor, before or {}
        self._noise = functools.cache(self._measure_noise)
        self.excused: dict[str, Deviation] = {}  # The tensors that passed only by what the reruns showed.

    def mismatch(self, name: str, actual: Tensor) -> str | None:
        """How `actual` differs from the expected tensor of its shape and dtype, if by more than rounding."""
        wanted, got = _elements(self._expected[name]), _elements(actual)
        if wanted.shape != got.shape:
            return f"holds {got.numel()} elements where eager's holds {wanted.numel()}"
        if wanted.is_meta or torch.equal(wanted, got):
            return None
        errors, close = (
            _errors(wanted, got, self._before.get(name)),
            max(_CLOSE.get(actual.dtype.to_real(), 0.0), self._floor),
        )
        found, allowed = _summary(errors), Deviation(close, close)
        for trial in range(_TRIALS + 1):
            if found.largest <= allowed.largest and found.mean <= allowed.mean:
                if trial:
                    self.excused[name] = found
                return None
            if trial < _TRIALS and (noise := self._noise(trial).get(name)):
                allowed = Deviation(*(max(limit, close + _MARGIN * each) for limit, each in zip(allowed, noise)))
        wrong = errors > (allowed.largest if found.largest > allowed.largest else allowed.mean)
        # Of many large errors, the first says most about where the fault begins.
        place = tuple(map(int, torch.unravel_index((errors >= errors.max() / 100).byte().argmax(), errors.shape)))
        values = f"eager has {_number(wanted[place])}, compiled has {_number(got[place])}"
        if not place:
            return f"differs: {values}"
        return f"differs in {int(wrong.sum())} of {wrong.numel()} elements: at {list(place)} {values}"

    def _measure_noise(self, seed: int) -> dict[str, Deviation]:
        noise = {}
        for name, tensor in self._rerun(seed).items():
            if name in self._expected:
                wanted, got = _elements(self._expected[name]), _elements(tensor)
                if wanted.shape == got.shape and wanted.numel() and not wanted.is_meta:
                    # A number that has just overflowed must not excuse everything.
                    noise[name] = _summary(_errors(wanted, got).nan_to_num(posinf=0.0))
        return noise


@contextlib.contextmanager
def perturbed_rounding(seed: int, inputs: Iterable[Tensor]) -> Iterator[None]:
    """Moves the inputs, and the result of each operator in the block, by about one unit in the last place."""
    generator = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def perturb(tensor: Tensor) -> None:
        if not has_memory(tensor) or tensor.dtype.to_real() not in _CLOSE or 0 in tensor.stride():
            return
        # Whole numbers are counts, masks or positions, which no order of evaluation changes.
        if tensor.is_complex() or not torch.equal(tensor, tensor.round()):
            noise = torch.empty_like(tensor).uniform_(-1, 1, generator=generator(tensor.device))
            moved = torch.addcmul(tensor, tensor, noise, value=torch.finfo(tensor.dtype).eps)
            tensor.data.copy_(moved.where(moved.isfinite(), tensor))

    def after(name: str, args: Sequence[Any], result: Any, writes: bool) -> None:
        if name not in _EXACT:
            aliased = set() if writes else set(map(storage_key, inner_tensors(args)))
            for tensor in inner_tensors(args[:1] if writes and result is None else result):
                if storage_key(tensor) not in aliased:
                    perturb(tensor)

    for tensor in inputs:
        perturb(tensor)
    with AfterEachOperator(after):
        yield


def _elements(tensor: Tensor) -> Tensor:
    """The tensor's numbers as a plain dense tensor."""
    tensor = tensor.detach()
    if is_wrapper(tensor):
        return torch.cat([_elements(inner).flatten() for inner in inner_tensors(tensor)])
    if tensor.is_nested:
        return torch.cat([piece.flatten() for piece in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    tensor = tensor.to_dense()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype not in _CLOSE else tensor


def _errors(wanted: Tensor, got: Tensor, before: Tensor | None = None) -> Tensor:
    """Each element's error, relative to its own size plus the median size. An integer's error is 0 or 1."""
    wanted, got = wanted.cpu(), got.cpu()
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return (wanted != got).double()
    wanted, got = (each.to(torch.promote_types(each.dtype, torch.float64)) for each in (wanted, got))
    sizes = wanted.abs()
    usable = sizes[(sizes > 0) & sizes.isfinite()]
    typical = usable[:: usable.numel() // _SAMPLE + 1].median() if usable.numel() else torch.finfo(torch.float32).tiny
    if before is not None and before.shape == sizes.shape:
        # An update that nearly cancels an element leaves an error in proportion to what it was.
        sizes = sizes + before.cpu().abs().double().nan_to_num(posinf=0.0).minimum(_MOST_CANCELLED * (sizes + typical))
    errors = ((got - wanted).abs() / (sizes + typical)).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return errors.masked_fill((wanted == got) | (wanted.isnan() & got.isnan()), 0.0)


def _summary(errors: Tensor) -> Deviation:
    return Deviation(errors.max().item(), errors.mean().item())


def _number(element: Tensor) -> str:
    digits = 16 if element.dtype == torch.float64 else 7
    return f"{element.item():.{digits}g}" if element.is_floating_point() else str(element.item())
