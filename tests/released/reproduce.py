"""Repeats a call on which mutsafe differed from eager, and exits with 1 for as long as it does."""

# result[0] differs in 6 of 6 elements: at [0, 0] eager has 0.6842983, compiled has 0.7679509
# Written under torch 2.14.1+cu130.

from __future__ import annotations

import pathlib
import torch

from mutsafe_backend import audit

DATA = torch.load(pathlib.Path(__file__).with_name("data.pt"), weights_only=True)


class Computed(torch.autograd.Function):
    """Gives a leaf a history, so that it may be written in place."""

    forward = staticmethod(lambda ctx, leaf: leaf.detach())
    backward = staticmethod(lambda ctx, gradient: gradient)


def recorded(storage, dtype, shape, strides, offset, dynamic=(), requires_grad=False, computed=False):
    memory = DATA[storage]
    made = memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, strides)
    made = Computed.apply(made.requires_grad_()) if computed else made.requires_grad_(requires_grad)
    for dim in dynamic:
        torch._dynamo.maybe_mark_dynamic(made, dim)
    return made


def decomposition0(x):
    return x * torch.sigmoid(x * 1.25)


class Graph0(torch.nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, s23 : torch.SymInt, s89 : torch.SymInt, L_history_ : torch.Tensor, L_x_ : torch.Tensor, L_weight_ : torch.Tensor):
        l_history_ = L_history_
        l_x_ = L_x_
        l_weight_ = L_weight_
        getitem = l_history_[slice(None, -1, None)]
        clone = getitem.clone();  getitem = None
        l_history_[slice(1, None, None)] = clone;  setitem = l_history_;  clone = setitem = None
        matmul = l_x_ @ l_weight_;  l_x_ = l_weight_ = None
        silu = torch.nn.functional.silu(matmul);  matmul = None
        getitem_1 = l_history_[0];  l_history_ = None
        add = silu + getitem_1;  silu = getitem_1 = None
        return (add,)


inputs = [
    5,  # history.size()[0]
    2,  # history.storage_offset()
    recorded(0, torch.float32, (5, 2), (2, 1), 2, dynamic=[0]),  # history
    recorded(1, torch.float32, (3, 4), (1, 3), 0),  # x
    recorded(2, torch.float32, (4, 2), (2, 1), 0, requires_grad=True),  # weight
]
torch.set_num_threads(2)
torch.set_default_dtype(torch.float32)
torch.set_rng_state(DATA[3])
with torch.set_grad_enabled(True):
    verdict = audit(Graph0(), target='auto', autotune=False, verify=False, decompositions={torch.ops.aten.silu.default: decomposition0})(*inputs)
print(verdict)
raise SystemExit(0 if verdict.ok else 1)
