"""Builds and inspects the FX graphs that the frontend passes between its stages."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx


def traced(fn, *args, dynamic=False):
    """The ATen graph of `fn`, with a fake value on every node."""
    return make_fx(lambda *args: fn(*args), {}, tracing_mode="symbolic" if dynamic else "fake")(*args)


def calls(module):
    return [node for node in module.graph.nodes if node.op == "call_function"]


def operators(module):
    return [node.target for node in calls(module)]


def assert_values_are_truthful(module, *args):
    """Each node's fake value has the shape, layout and aliases of the real one."""
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*args)
    real_owners, fake_owners = {}, {}
    for node, real in interpreter.env.items():
        if node.op != "output" and isinstance(real, torch.Tensor):
            fake = node.meta["val"]
            assert _layout(fake) == _layout(real), node.format_node()
            real_owner = real_owners.setdefault(real.untyped_storage()._cdata, node)
            assert fake_owners.setdefault(fake.untyped_storage()._cdata, node) is real_owner, node.format_node()


def _layout(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]
    return tensor.dtype, tensor.shape, strides, tensor.storage_offset()
