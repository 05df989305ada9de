"""Ways to run a function through stock torch, and to see whether the outcome is eager's. Mutsafe takes no part."""

import torch
from functorch.compile import aot_function, nop
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from ..support.graphs import calls


def on_fakes(fn, *args, dynamic=False):
    """The results that a trace would record."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    fakes = tree_map_only(torch.Tensor, lambda each: mode.from_tensor(each, static_shapes=not dynamic), args)
    with mode, enable_python_dispatcher():
        return fn(*fakes)


def fake_differs(aspect, fn, *args):
    """Whether `aspect` of any result differs between the fake kernels and the real ones."""
    fakes, reals = tree_leaves(on_fakes(fn, *args)), tree_leaves(fn(*args))
    return any(aspect(fake) != aspect(real) for fake, real in zip(fakes, reals, strict=True) if real is not None)


def raises(words, fn, *args, **kwargs):
    """Whether the call raises an error with these words. Any other error is the probe's fault, and is passed on."""
    try:
        fn(*args, **kwargs)
    except Exception as error:
        if words not in str(error):
            raise
        return True
    return False


def functionalized(fn):
    """`fn` as a pure graph, which returns its results and then the final values of its arguments."""

    def run(*args):
        pure = dispatch_functionalize(lambda *given: (fn(*given), given), FunctionalTensorMode())
        return make_fx(pure)(*args)(*args)

    return run


def with_aot(fn, **options):
    return torch.compile(fn, backend="aot_eager", **options)


def without_dynamo(fn):
    return aot_function(fn, nop)


def pure_calls(fn, *args):
    """The calls in the graph that AOTAutograd hands to a backend."""
    modules = []
    aot_function(fn, lambda module, _: modules.append(module) or nop(module, _))(*args)
    return calls(modules[0])


def differs(transform, fn, *args):
    """Whether the results, the arguments or the generator end up otherwise under `transform` than in eager."""

    def outcome(function):
        torch.manual_seed(0)
        given = tree_map_only(torch.Tensor, lambda each: each.detach().clone().requires_grad_(each.requires_grad), args)
        return tree_leaves((function(*given), given, torch.rand(1)))

    pairs = zip(outcome(fn), outcome(transform(fn)), strict=True)
    return not all(torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b for a, b in pairs)


def shares_memory(first, second):
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


def channels_last(tensor):
    return torch.empty_permuted(tensor.shape, [0, *range(2, tensor.ndim), 1], device=tensor.device).copy_(tensor)
