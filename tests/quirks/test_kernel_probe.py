"""The probe tensors on which stage 2 asks for eager's strides get the same answer as the tensors themselves."""

import random

import pytest
import torch

from mutsafe_backend.quirks import strides as probing

aten = torch.ops.aten


def _random_layout(choices, shape):
    """Permuted, with gaps, broadcast, overlapping, or with fewer dimensions."""
    shape = [choices.choice((size, size, size, 1)) for size in shape[choices.choice((0, 0, 1)) :]]
    strides, step = [0] * len(shape), 1
    for dim in choices.sample(range(len(shape)), len(shape)):
        strides[dim] = step * choices.choice((1, 1, 1, 1, 2, 0))
        step = max(step, strides[dim] * choices.choice((shape[dim],) * 9 + (1,)))
    dtype = choices.choice((torch.float32, torch.float32, torch.float64))
    return torch.ones(1 + sum(size * stride for size, stride in zip(shape, strides)), dtype=dtype).as_strided(
        shape, strides
    )


@pytest.mark.parametrize(
    ("operator", "count"), [(aten.clone.default, 1), (aten.mul.Tensor, 2), (aten.addcmul.default, 3)]
)
def test_a_result_with_eagers_strides_is_left_alone(operator, count, monkeypatch):
    monkeypatch.setattr(probing, "in_order", lambda tensor, _: tensor.clone())
    choices, corrected = random.Random(0), 0
    for _ in range(1500):
        shape = [choices.randint(2, 5) for _ in range(choices.randint(2, 4))]
        operands = [_random_layout(choices, shape) for _ in range(count)]
        result = operator(*operands)
        layouts = [(each.shape, each.stride(), each.dtype) for each in operands]
        assert probing.as_probed(operator, operands, {}, result) is result, layouts
        other = result.contiguous()
        corrected += probing.as_probed(operator, operands, {}, other) is not other
    assert corrected > 100
