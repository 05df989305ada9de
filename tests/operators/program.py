"""Runs many cases as one function, so that tracing and the C compiler are paid for once."""

import math
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves


@dataclass
class Observation:
    """What one case leaves behind."""

    inputs: list
    results: list
    gradients: list = field(default_factory=list)


def observe(cases, compile=lambda program: program, *, in_float64=False):
    """An Observation for each case, made on copies of its tensors."""
    source = _Source(in_float64)
    calls = [source.call(case) for case in cases]
    parameters = {name: tensor for _, tensors in calls for name, tensor in tensors.items()}
    exec(f"def program({', '.join(parameters)}):\n    return [{', '.join(text for text, _ in calls)}]", source.names)
    for generator in _generators():
        generator.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = compile(source.names["program"])(*parameters.values())
        seen = [Observation(list(tensors.values()), tree_leaves(each)) for (_, tensors), each in zip(calls, results)]
        _differentiate([each for case, each in zip(cases, seen) if case.differentiates])
    return seen


def draws_random_numbers(cases):
    observe(cases)
    seeded = (torch.Generator(generator.device).manual_seed(0) for generator in _generators())
    return not all(torch.equal(used.get_state(), new.get_state()) for used, new in zip(_generators(), seeded))


def _generators():
    return torch.default_generator, *torch.cuda.default_generators  # The latter are none until CUDA is in use.


def describe(case):
    text, tensors = _Source(in_float64=False).call(case)
    for name, tensor in reversed(tensors.items()):
        strides = f"/{tensor.stride()}" if tensor.layout == torch.strided and not tensor.is_contiguous() else ""
        text = text.replace(name, f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}")
    return text[text.index("(") :]


def _differentiate(observations):
    outputs = [result for each in observations for result in each.results if _requires_grad(result)]
    inputs = [tensor for each in observations for tensor in each.inputs if tensor.requires_grad]
    if outputs and inputs:
        gradients = iter(torch.autograd.grad(outputs, inputs, list(map(_cotangent, outputs)), allow_unused=True))
        for each in observations:
            each.gradients = [next(gradients) for tensor in each.inputs if tensor.requires_grad]


def _requires_grad(result):
    return isinstance(result, torch.Tensor) and result.requires_grad


def _cotangent(output):
    """Numbers that every dtype holds exactly."""
    return ((torch.arange(output.numel()) * 7 % 11 - 4.5) / 4).reshape(output.shape).to(output.device, output.dtype)


class _Source:
    """Spells calls in Python, with tensors as parameters and all else as constants."""

    def __init__(self, in_float64):
        self.names, self._in_float64 = {}, in_float64
        self._count = 0

    def call(self, case):
        self._tensors, self._storages = {}, {}
        words = [*map(self._spell, case.sample.args), *(f"{k}={self._spell(v)}" for k, v in case.sample.kwargs.items())]
        return f"{self._constant(case.function)}({', '.join(words)})", self._tensors

    def _spell(self, item):
        if isinstance(item, torch.Tensor):
            self._count += 1
            self._tensors[name := f"tensor{self._count}"] = self._copy(item)
            return name
        if type(item) in (list, tuple):
            items = "".join(f"{self._spell(each)}, " for each in item)
            return f"[{items}]" if isinstance(item, list) else f"({items})"
        if isinstance(item, torch.dtype):
            self.names["torch"] = torch
            return repr(torch.float64 if self._in_float64 and item.is_floating_point else item)
        if type(item) is float and not math.isfinite(item):
            return f"float('{item}')"
        return repr(item) if item is None or type(item) in (bool, int, float, str) else self._constant(item)

    def _constant(self, item):
        self.names[name := f"constant{len(self.names)}"] = item
        return name

    def _copy(self, tensor):
        """In the same layout, with the same surroundings, and sharing memory with the same other tensors."""
        if self._in_float64 and tensor.is_floating_point():
            copy = tensor.detach().to(torch.float64, copy=True)
        elif tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            copy = tensor.detach().clone()
        else:
            storage = tensor.untyped_storage()
            storage = self._storages.setdefault(storage._cdata, storage.clone())
            copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
                storage, tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            copy = copy.data  # A version counter that starts at zero.
        return copy.requires_grad_(tensor.requires_grad)
