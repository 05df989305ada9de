"""How costs grow: a small write with its tensor, and compiling and running with the program."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from mutsafe_backend.bufferize import assign_storage, batch_launches, place_lifetimes
from mutsafe_backend.checker import check_plan
from mutsafe_backend.frontend.source import source_line
from mutsafe_backend.fusion import fuse
from mutsafe_backend.lowering import lower
from mutsafe_backend.machine import CPU

from .workloads import Setting

Program = tuple[Callable[..., Any], list[Any]]

WRITES: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "slice": lambda x, rows, values: x[5:8].copy_(values.sin()).sum(),
    "select": lambda x, rows, values: x[7].add_(values[0]).sum(),
    "diagonal": lambda x, rows, values: x.diagonal().copy_(values[0]).sum(),
    "index_put_": lambda x, rows, values: x.index_put_((rows,), values * 2),
    "index_copy_": lambda x, rows, values: x.index_copy_(0, rows, values * 2),
    "index_add_": lambda x, rows, values: x.index_add_(0, rows, values * 2),
    "scatter_add_": lambda x, rows, values: x.scatter_add_(0, rows[:, None].expand_as(values), values),
    "masked_fill_": lambda x, rows, values: x[2:5].masked_fill_(values > 0, 0).sum(),
}


def median_seconds(*calls: Callable[[], Any], repeats: int) -> list[float]:
    """Of each call, taken in turn."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats):
        for call, taken in zip(calls, times):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def small_writes() -> None:
    setting = Setting()
    small, large = (torch.zeros(rows, 2048) for rows in (2048, 16 * 2048))
    others = torch.tensor([9, 2, 12]), setting.randn(3, 2048)
    for name, write in WRITES.items():
        ratios = []
        for dynamic in (False, True):
            torch.compiler.reset()
            f = torch.compile(write, backend="mutsafe", dynamic=dynamic, options={"strict": True})
            first, second = median_seconds(*(lambda x=x, f=f: f(x, *others) for x in (small, large)), repeats=200)
            ratios.append(f"{second / first:.2f}x {'dynamic' if dynamic else 'static'}")
        print(f"{name}, 256 MB over 16 MB: {', '.join(ratios)}", flush=True)


def deep_graph(nodes: int) -> Program:
    def layers(x: Tensor, weight: Tensor, state: Tensor) -> Tensor:
        new = state
        for layer in range(nodes // 8):
            x = (x @ weight + x).tanh()
            x = x - x.mean(1, keepdim=True)
            new = new.select_scatter(x.sum(0) + new[layer % 7], 0, layer % 64)
        state.copy_(new)
        return x

    return layers, [torch.empty(64, 64) for _ in range(3)]


def optimizer(tensors: int) -> Program:
    def step(weights: list[Tensor], gradients: list[Tensor], moments: list[Tensor]) -> None:
        new_moments = torch._foreach_lerp(moments, gradients, 0.1)
        new_weights = torch._foreach_add(torch._foreach_mul(weights, 0.99), new_moments, alpha=-0.01)
        for target, source in zip([*moments, *weights], [*new_moments, *new_weights]):
            target.copy_(source)

    return step, [[torch.empty(32, 8 + n % 50) for n in range(tensors)] for _ in range(3)]


def planning_seconds(program: Program) -> float:
    """Stages 7 to 9."""
    module = make_fx(program[0], tracing_mode="fake")(*program[1])
    lowered, _ = lower(module, lambda device: "c", source_line, lambda body: body)
    gc.collect()
    gc.freeze()  # Collecting the traced graph again and again is no cost of planning.
    start = time.perf_counter()
    assigned = assign_storage(fuse(lowered, lambda device: CPU, lambda name, program: None))
    fault = check_plan(place_lifetimes(batch_launches(assigned, lambda device: CPU)))
    assert fault is None, fault
    return time.perf_counter() - start


def planning() -> None:
    for build, size, unit in ((deep_graph, 10_000, "nodes"), (optimizer, 1000, "tensors")):
        small, large = (planning_seconds(build(each)) for each in (size // 10, size))
        print(f"planning and checking {size} {unit}: {large:.2f} s, {large / small:.1f}x a tenth as many", flush=True)


def block_seconds(rows: int, layers: int) -> tuple[float, float]:
    """The first training step, and a later one."""

    def network(x: Tensor, weights: list[Tensor]) -> Tensor:
        for weight in weights:
            x = x + torch.nn.functional.gelu(torch.nn.functional.layer_norm(x, (256,)) @ weight)
        return x.square().mean()

    torch.compiler.reset()
    f, setting = torch.compile(network, backend="mutsafe", options={"strict": True}), Setting()
    x, weights = setting.randn(rows, 256), [setting.randn(256, 256, grad=True) for _ in range(layers)]
    first, later = (median_seconds(lambda: torch.autograd.grad(f(x, weights), weights), repeats=n) for n in (1, 9))
    return first[0], later[0]


def whole_compiler() -> None:
    block_seconds(64, 1)  # The first compilation in a process also pays for imports.
    base = block_seconds(1024, 4)
    for what, sizes in (("elements", (10_240, 4)), ("layers", (1024, 40))):
        first, later = (seconds / reference for seconds, reference in zip(block_seconds(*sizes), base))
        print(f"ten times the {what}: {first:.1f}x the first call, {later:.1f}x a later one", flush=True)


if __name__ == "__main__":
    small_writes()
    whole_compiler()
    planning()
