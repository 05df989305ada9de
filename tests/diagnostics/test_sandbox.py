"""The copies that diagnostics run on, and the state that they leave behind."""

import collections
import dataclasses
import functools
import random
import types

import numpy
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from mutsafe_backend.diagnostics.sandbox.isolation import sandbox
from mutsafe_backend.diagnostics.sandbox.observation import observe

from ..support import assert_same, ramp

TOTAL = torch.zeros(2)


def test_copies_keep_layouts_and_sharing_but_not_memory():
    base = ramp(4, 6)
    complex_ = torch.view_as_complex(ramp(3, 2))
    originals = {
        "rows": base[1:3],
        "columns": base.T[::2],
        "broadcast": base[2, 1:].expand(3, 5),
        "bits": base.view(torch.int32)[3],
        "conjugated": complex_.conj(),
        "empty": torch.empty(0, 3),
        "sparse": base.to_sparse(),
        "parameter": nn.Parameter(ramp(2)),
    }
    with sandbox(originals | {"again": originals["rows"]}) as box:
        copies = dict(box.roots)
        assert copies.pop("again") is copies["rows"]
        assert_same(originals, copies)
        assert copies["conjugated"].is_conj() and type(copies["parameter"]) is nn.Parameter
        version = copies["columns"]._version
        copies["rows"].zero_()
        assert copies["broadcast"].sum() == 0 and copies["columns"]._version == version + 1
    assert torch.equal(base, ramp(4, 6)) and base._version == 0


def test_storages_that_overlap_still_do():
    array = numpy.arange(8, dtype=numpy.float32)
    with sandbox({"head": torch.from_numpy(array[:5]), "tail": torch.from_numpy(array[3:])}) as box:
        box.roots["head"].zero_()
        assert box.roots["tail"].tolist() == [0, 0, 5, 6, 7]
    assert array.tolist() == list(range(8))


def test_a_subclass_is_copied_with_what_it_wraps():
    pair = TwoTensor(ramp(3), ramp(3))
    with sandbox({"pair": pair, "inner": pair.b}) as box:
        box.roots["pair"].mul_(2)
        assert box.roots["inner"].tolist() == [2, 4, 6]
    assert pair.b.tolist() == [1, 2, 3]


def test_an_inference_tensor_stays_one():
    with torch.inference_mode():
        frozen = ramp(3)
    with sandbox({"frozen": frozen, "normal": ramp(3)}) as box:
        assert [copy.is_inference() for copy in box.roots.values()] == [True, False]


def test_a_write_through_a_view_reaches_the_gradient_of_its_base():
    leaf = ramp(4).requires_grad_()
    whole = leaf * 1
    with sandbox({"whole": whole, "part": whole[2:]}) as box:
        box.roots["part"].mul_(3)
        (gradient,) = torch.autograd.grad(box.roots["whole"].sum(), list(box.leaves.values()))
    assert gradient.tolist() == [1, 1, 3, 3]
    assert leaf.grad is None and type(whole.grad_fn).__name__ == "MulBackward0"


@dataclasses.dataclass(slots=True)
class Slotted:
    tensor: torch.Tensor


Pair = collections.namedtuple("Pair", "first second")

HOLDERS = {
    "list": (lambda t: [t], lambda holder: holder[0]),
    "named tuple": (lambda t: Pair(1, t), lambda holder: holder.second),
    "deque": (lambda t: collections.deque([t]), lambda holder: holder[0]),
    "key": (lambda t: {t: 1}, lambda holder: next(iter(holder))),
    "namespace": (lambda t: types.SimpleNamespace(a=t), lambda holder: holder.a),
    "slots": (Slotted, lambda holder: holder.tensor),
    "closure": (lambda t: lambda: t, lambda holder: holder()),
    "decorated closure": (lambda t: torch.no_grad()(lambda: t), lambda holder: holder()),
    "default": (lambda t: lambda kept=t: kept, lambda holder: holder()),
    "partial": (lambda t: functools.partial(max, [t]), lambda holder: holder()),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_tensor_is_found_in_a(kind):
    hold, take = HOLDERS[kind]
    tensor = ramp(2)
    holder = hold(tensor)
    with sandbox({"holder": holder}) as box:
        assert take(box.roots["holder"]).mul_(2).tolist() == [2, 4]
    assert take(holder) is tensor and tensor.tolist() == [1, 2]


def test_a_training_step_leaves_no_trace():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
    optimizer, history, generator = torch.optim.Adam(model.parameters()), [], torch.Generator()
    array = numpy.zeros(2)

    def step(x):
        model(x + torch.rand(2, generator=generator)).sum().backward()
        optimizer.step()
        model.steps = getattr(model, "steps", 0) + 1
        history.append(random.random() + numpy.random.rand())
        TOTAL.add_(1)
        array[0] = 1
        torch.set_grad_enabled(False)

    def state():
        randomness = torch.get_rng_state(), generator.get_state(), random.getstate(), numpy.random.get_state()[2]
        return {name: each.clone() for name, each in model.state_dict().items()}, randomness

    before, parameters = state(), list(model.parameters())
    seen = observe(lambda step, x: step(x), {"step": step, "x": ramp(3, 2)})
    assert seen.error is None and seen.tensors["TOTAL"].tolist() == [1, 1]
    assert not torch.equal(seen.tensors["model.0.weight"], model[0].weight)
    assert_same(before, state())
    assert all(a is b and a.grad is None for a, b in zip(parameters, optimizer.param_groups[0]["params"]))
    assert (len(optimizer.state), history, hasattr(model, "steps")) == (0, [], False)
    assert TOTAL.tolist() == array.tolist() == [0, 0] and torch.is_grad_enabled()


def test_state_is_restored_after_an_error():
    model = nn.Linear(2, 2)
    weight = model.weight
    with pytest.raises(ZeroDivisionError), sandbox({"model": model}):
        model.extra = 1 / 0 if model.weight is not weight else 0
    assert model.weight is weight
