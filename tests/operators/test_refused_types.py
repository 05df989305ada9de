"""Dtypes that eager refuses are refused, although the fake kernels take them."""

import pytest
from torch.nn import functional

from ..support import mixed, ramp

_ACTIVATIONS = ("gelu", "silu", "mish", "softplus", "hardswish", "hardsigmoid", "logsigmoid")
_NORMS = {
    "layer_norm": lambda x, weight: functional.layer_norm(x, (3,), weight),
    "group_norm": lambda x, weight: functional.group_norm(x, 1, weight),
    "batch_norm": lambda x, weight: functional.batch_norm(x, weight, weight),
}


def _assert_refused_alike(compile, fn, *args):
    with pytest.raises(RuntimeError) as in_eager:
        fn(*args)
    with pytest.raises(RuntimeError) as compiled:
        compile(fn, fullgraph=True)(*args)
    assert str(compiled.value) == str(in_eager.value)


@pytest.mark.parametrize("name", _ACTIVATIONS)
def test_an_activation_of_integers(compile, name):
    _assert_refused_alike(compile, lambda x: getattr(functional, name)(x + 1), mixed(5).long())


@pytest.mark.parametrize("name", _NORMS)
def test_a_norm_with_parameters_of_another_precision(compile, name):
    _assert_refused_alike(compile, _NORMS[name], mixed(4, 3), ramp(3).double())


def test_a_bool_is_not_taken_for_the_integer_that_it_equals(compile):
    flags = mixed(4) > 0
    assert compile(lambda x: x.clamp(0, 1))(flags).tolist() == flags.long().tolist()
    _assert_refused_alike(compile, lambda x: x.clamp(False, True), flags)
