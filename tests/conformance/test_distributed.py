"""Training on two CPU ranks, over the loopback interface: DDP, FSDP2 and tensor parallelism."""

import datetime
import socket
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from mutsafe_backend import MutsafeWarning
from tests.support import assert_matches_eager

RANKS, STEPS = 2, 3
WIDTH = 256  # A weight fills 1 MiB, the smallest bucket at which Dynamo splits a graph for DDP.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def ddp(model, mesh, compile):
    """Small buckets make Dynamo split the graph and call the backend on each piece."""
    return compile(DistributedDataParallel(model, bucket_cap_mb=1))


def fsdp2(model, mesh, compile):
    """Each block is compiled and then sharded, so its weights are freed between the two passes."""
    for block in model:
        block.forward = compile(block.forward, fullgraph=True)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh, compile):
    """The collectives are inside the compiled graph."""
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return compile(model, fullgraph=True)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def train(strategy, mesh, compile):
    model = nn.Sequential(Block(), Block())
    forward = strategy(model, mesh, compile)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    torch.manual_seed(1 if strategy is tensor_parallel else 1 + dist.get_rank())
    seen = {}
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = forward(torch.randn(6 + 2 * step, WIDTH)).square().mean()  # The second size makes the batch dynamic.
        loss.backward()
        optimizer.step()
        seen[f"loss {step}"] = whole(loss)
    seen |= {name: whole(tensor) for name, tensor in model.state_dict().items()}
    return seen | {f"{name}.grad": whole(p.grad) for name, p in model.named_parameters()}


def run_rank(rank, strategy, target, store_path):
    warnings.simplefilter("error", MutsafeWarning)
    torch.set_num_threads(1)
    store = dist.FileStore(store_path, RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=3))
    mesh = init_device_mesh("cpu", (RANKS,))
    assert_matches_eager(lambda compile: train(strategy, mesh, compile), target=target)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="torch was built without gloo")
@pytest.mark.parametrize("strategy", [ddp, fsdp2, tensor_parallel])
def test_training_matches_eager_on_every_rank(strategy, target, tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    # Fresh ranks for each strategy: after an error on one rank the other is stuck in a collective.
    mp.spawn(run_rank, (strategy, target, str(tmp_path / "store")), nprocs=RANKS)
