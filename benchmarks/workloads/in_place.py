"""Programs whose point is to update tensors."""

import torch
from torch import Tensor

from .case import Case, Setting


def kv_cache_decode(setting: Setting) -> Case:
    batch, heads, length, width = setting.pick(tiny=(2, 2, 32, 16), cpu=(4, 8, 1024, 64), gpu=(32, 32, 4096, 128))

    def decode(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
        keys.index_copy_(2, position, key)
        values.index_copy_(2, position, value)
        scores = query @ keys.transpose(2, 3) * width**-0.5
        is_future = torch.arange(length, device=query.device) > position
        return scores.masked_fill(is_future, float("-inf")).softmax(-1) @ values

    token = [setting.randn(batch, heads, 1, width) for _ in range(3)]
    caches = [setting.randn(batch, heads, length, width) for _ in range(2)]
    position = torch.tensor([length * 3 // 4], device=setting.device)
    return Case(decode, [*token, *caches, position], updated=caches, least_bytes=2 * caches[0].nbytes)


def _transformer_weights(setting: Setting) -> list[Tensor]:
    layers, width = setting.pick(tiny=(2, 16), cpu=(4, 384), gpu=(25, 1024))
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [setting.randn(*sizes) for _ in range(layers) for shape in shapes for sizes in (shape, shape[:1])]


def adamw(setting: Setting) -> Case:
    weights = [torch.nn.Parameter(weight) for weight in _transformer_weights(setting)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights, foreach=True)

    def step() -> None:
        optimizer.step()

    return Case(step, [], updated=weights, least_bytes=7 * sum(weight.nbytes for weight in weights))


def ema(setting: Setting) -> Case:
    def follow(averages: list[Tensor], weights: list[Tensor]) -> None:
        for average, weight in zip(averages, weights):
            average.mul_(0.99).add_(weight, alpha=0.01)

    averages, weights = _transformer_weights(setting), _transformer_weights(setting)
    return Case(follow, [averages, weights], updated=averages, least_bytes=3 * sum(each.nbytes for each in weights))


def stencil(setting: Setting) -> Case:
    def relax(u: Tensor) -> None:
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])

    side = setting.pick(tiny=34, cpu=2048, gpu=8192)
    grid = setting.randn(side, side)
    return Case(relax, [grid], updated=[grid], least_bytes=2 * grid.nbytes)


def message_passing(setting: Setting) -> Case:
    def propagate(totals: Tensor, features: Tensor, sources: Tensor, targets: Tensor, weights: Tensor) -> None:
        totals.mul_(0.5).index_add_(0, targets, features[sources] * weights[:, None])

    nodes, edges, width = setting.pick(tiny=(40, 200, 16), cpu=(20_000, 200_000, 64), gpu=(500_000, 8_000_000, 128))
    totals, features = setting.randn(nodes, width), setting.randn(nodes, width)
    graph = [setting.indices(nodes, edges), setting.indices(nodes, edges), setting.randn(edges)]
    least = 3 * totals.nbytes + sum(each.nbytes for each in graph)
    return Case(propagate, [totals, features, *graph], updated=[totals], least_bytes=least)


@torch.library.custom_op("mutsafe_benchmarks::mix_", mutates_args=("first", "second"))
def mix_(first: Tensor, second: Tensor) -> None:
    first.lerp_(second, 0.25)
    second.mul_(0.5)


def custom_operator_on_views(setting: Setting) -> Case:
    rows, width = setting.pick(tiny=(32, 16), cpu=(4096, 1024), gpu=(65536, 4096))
    part = rows // 16

    def update(state: Tensor, inflow: Tensor) -> Tensor:
        state[part : 2 * part] += inflow
        mix_(state[:part], state[part : 2 * part])
        return state[:part].tanh()

    state, inflow = setting.randn(rows, width), setting.randn(part, width)
    return Case(update, [state, inflow], updated=[state], least_bytes=6 * inflow.nbytes)


ALL = (kv_cache_decode, adamw, ema, stencil, message_passing, custom_operator_on_views)
