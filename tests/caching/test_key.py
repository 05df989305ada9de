"""Each thing that compiling reads changes the key, and a graph with code that the key cannot see is not cached."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mutsafe_backend.caching import environment
from tests.support import assert_same, mixed

from .programs import is_served


def add(compile, make=lambda: mixed(4, 4), other=None, constant=1, options=None):
    x = make()
    compile(lambda x, y: x + y * constant, options=options)(x, other(x) if other else mixed(4, 4))


@contextlib.contextmanager
def setting(change, value, before):
    change(value)
    try:
        yield
    finally:
        change(before)


def set_precision(name):
    torch._C._set_fp32_precision_setter("mkldnn", "matmul", name)  # Importing torch's samples freezes the public flags.


CALLS = {
    "constant": {"constant": 2},
    "type of a constant": {"constant": 1.0},
    "dtype": {"make": lambda: mixed(4, 4).double()},
    "size": {"make": lambda: mixed(1, 4)},
    "strides": {"make": lambda: mixed(4, 4).t()},
    "gradient": {"make": lambda: mixed(4, 4).requires_grad_()},
    "negation": {"make": lambda: torch._neg_view(mixed(4, 4))},
    "aliasing": {"other": lambda x: x.view(4, 4)},
    "option": {"options": {"autotune": True}},
}
SURROUNDINGS = {
    "grad mode": torch.no_grad,
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "determinism": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "library": lambda: setting(torch._C._set_mkldnn_enabled, False, True),
    "matmul precision": lambda: setting(set_precision, "bf16", torch.backends.mkldnn.matmul.fp32_precision),
    "memory budget": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
    "torch": lambda: mock.patch.object(torch.version, "git_version", "another"),
    "source": lambda: mock.patch.object(environment, "source_digest", lambda: "another"),
    "machine": lambda: mock.patch.object(environment, "processor", lambda: ["another"]),
    "compiler": lambda: mock.patch.dict("os.environ", CC="cc -O1"),
}


def test_each_change_misses(compile, anew):
    anew(add, compile)
    served = [name for name, call in CALLS.items() if "loaded" in anew(functools.partial(add, **call), compile)[1]]
    for name, surroundings in SURROUNDINGS.items():
        with surroundings():
            served += [name] * ("loaded" in anew(add, compile)[1])
    assert served == [] and is_served(anew(add, compile)[1])


def test_another_triton_misses(compile, anew, monkeypatch):
    triton, call = pytest.importorskip("triton"), functools.partial(add, options={"target": "triton"})
    anew(call, compile)
    assert is_served(anew(call, compile)[1])
    monkeypatch.setattr(triton, "__version__", f"{triton.__version__}+another")
    assert "loaded" not in anew(call, compile)[1]


def test_an_autograd_function_is_keyed_on_its_code(compile, anew):
    def case(compile, factor):
        class Scaling(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sin())
            backward = staticmethod(lambda ctx, gradient: gradient * factor)

        x = mixed(3).requires_grad_()
        return torch.autograd.grad(compile(lambda x: Scaling.apply(x), fullgraph=True)(x).sum(), x)[0].tolist()

    results = [anew(case, compile, factor) for factor in (2, 3, 2)]
    assert [(values[0], is_served(log)) for values, log in results] == [(2, False), (3, False), (2, True)]


@torch.library.custom_op("caching::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * 2


def policy():
    return create_selective_checkpoint_contexts([torch.ops.aten.sin.default])


def selective(x):
    return checkpoint(torch.sin, x, use_reentrant=False, context_fn=policy)


UNSEEN = {
    "custom operator caching.double": (lambda x: double(x) + 1, {}, mixed),
    "function tests.caching.test_key.opaque": (lambda x: opaque(x) + 1, {}, mixed),
    "function tests.caching.test_key.policy": (selective, {}, mixed),
    "option `decompositions`": (torch.sin, {"decompositions": {torch.ops.aten.tan: torch.sin}}, mixed),
    "is a TwoTensor": (lambda x: x.sin().a, {}, lambda size: TwoTensor(mixed(size), mixed(size))),
}


@pytest.mark.parametrize("reason", UNSEEN)
def test_code_that_no_key_can_see_is_not_cached(reason, compile, anew, stored_graphs):
    function, options, make = UNSEEN[reason]
    actual, log = anew(compile(function, options=options), make(4))
    assert "not cached, because" in log and reason in log and not list(stored_graphs.rglob("*.graph"))
    assert_same(function(make(4)), actual)


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_torchs_switch_turns_the_cache_off(compile, anew):
    anew(add, compile)
    with torch.compiler.config.patch(force_disable_caches=True):
        assert "force_disable_caches" in anew(add, compile)[1]


def test_a_replaced_operator_of_tensors_is_not_served(compile, anew, monkeypatch):
    def product(x):
        return (x @ x).sin()

    anew(compile(product), mixed(3, 3))
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.matmul(a, b) * 2, raising=False)
    assert "not cached, because it depends on the function" in anew(compile(product), mixed(3, 3))[1]
