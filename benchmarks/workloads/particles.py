"""Simulations of many small things, one step of each."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import Case, Setting


def _count(setting: Setting) -> int:
    return setting.pick(tiny=512, cpu=200_000, gpu=4_000_000)


def rigid_bodies(setting: Setting) -> Case:
    """Euler's equations for free bodies, each with a rotation matrix and an inverse inertia tensor."""
    count = _count(setting)
    rotation = torch.linalg.qr(torch.randn(count, 3, 3)).Q.to(setting.device, setting.dtype).contiguous()
    inverse_inertia, momentum = torch.diag_embed(1 + setting.rand(count, 3)), setting.randn(count, 3)

    def step(rotation: Tensor, inverse_inertia: Tensor, momentum: Tensor) -> Tensor:
        spin = (rotation @ inverse_inertia @ rotation.mT @ momentum[..., None]).squeeze(-1)
        rotation += 1e-4 * torch.cross(spin[..., None].expand_as(rotation), rotation, dim=1)
        return 0.5 * torch.einsum("ni,ni->n", spin, momentum)

    return Case(step, [rotation, inverse_inertia, momentum], updated=[rotation])


def kalman_filters(setting: Setting) -> Case:
    """Tracks with a position and a velocity in a plane, of which the position is measured."""
    count, identity = _count(setting) // 2, torch.eye(4, dtype=setting.dtype, device=setting.device)
    state, covariance = setting.randn(count, 4, 1), identity.repeat(count, 1, 1)
    motion, sensor = identity + 0.1 * identity.roll(2, 1).triu(), identity[:2].clone()

    def step(state: Tensor, covariance: Tensor, seen: Tensor) -> None:
        x, p = motion @ state, motion @ covariance @ motion.T + 0.01 * identity
        s = sensor @ p @ sensor.T + 0.1 * identity[:2, :2]
        a, b, c, d = s.flatten(1).unbind(1)
        inverse = torch.stack([d, -b, -c, a], 1).view(-1, 2, 2) / (a * d - b * c)[:, None, None]
        gain = p @ sensor.T @ inverse
        state.copy_(x + gain @ (seen - sensor @ x))
        covariance.copy_((identity - gain @ sensor) @ p)

    return Case(step, [state, covariance, setting.randn(count, 2, 1)], updated=[state, covariance])


def k_means(setting: Setting) -> Case:
    clusters = 32
    centres = 4 * setting.randn(clusters, 8)
    points = centres[setting.indices(clusters, _count(setting))] + setting.randn(_count(setting), 8) / 4

    def step(points: Tensor, centres: Tensor) -> None:
        labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        sums = torch.zeros_like(centres).index_add_(0, labels, points)
        counts = centres.new_zeros(clusters).index_add_(0, labels, torch.ones_like(points[:, 0]))
        centres.copy_(sums / counts.clamp(min=1)[:, None])

    return Case(step, [points, centres], updated=[centres])


def particle_in_cell(setting: Setting) -> Case:
    """An electrostatic plasma on a ring, with lengths in cells."""
    count, cells = 10 * _count(setting), setting.pick(tiny=16, cpu=1024, gpu=1024)
    x, v = cells * setting.rand(count), setting.randn(count)

    def step(x: Tensor, v: Tensor, cells: int) -> Tensor:
        cell = x.floor()
        share, left = x - cell, cell.long() % cells
        right = (left + 1) % cells
        density = x.new_zeros(cells).index_add_(0, left, 1 - share).index_add_(0, right, share)
        field = (density * (cells / count) - 1).cumsum(0)
        field -= field.mean()
        v += 0.1 * (field[left] * (1 - share) + field[right] * share)
        x += 0.1 * v
        x -= cells * (x / cells).floor()
        return density

    return Case(step, [x, v, cells], updated=[x, v])


def lennard_jones(setting: Setting) -> Case:
    """The forces in a warm crystal, from a list of pairs of neighbours."""
    side = setting.pick(tiny=4, cpu=40, gpu=100)
    line = torch.arange(side, device=setting.device)
    sites, steps = torch.cartesian_prod(line, line, line), torch.cartesian_prod(*[line[:3] - 1] * 3)[14:]
    neighbours = (sites[:, None] + steps) % side
    second = (neighbours[..., 0] * side + neighbours[..., 1]) * side + neighbours[..., 2]
    first = torch.arange(len(sites), device=setting.device).repeat_interleave(len(steps))
    positions = 1.1 * sites.to(setting.dtype) + 0.03 * setting.randn(len(sites), 3)

    def forces(positions: Tensor, first: Tensor, second: Tensor, box: float) -> Tensor:
        d = positions[first] - positions[second]
        d -= box * torch.round(d / box)
        inverse = 1 / (d * d).sum(-1, keepdim=True)
        force = 24 * inverse * inverse**3 * (2 * inverse**3 - 1) * d
        return torch.zeros_like(positions).index_add_(0, first, force).index_add_(0, second, -force)

    return Case(forces, [positions, first, second.flatten(), 1.1 * side])


def spiking_network(setting: Setting) -> Case:
    """Izhikevich's neurons on a ring, each excited by four others."""
    count = 5 * _count(setting)
    v, u, synapse, drive = -65 + 20 * setting.rand(count), -13 + setting.rand(count), *setting.rand(2, count)
    synapse, drive = synapse.clone(), 5 + 5 * drive

    def step(v: Tensor, u: Tensor, synapse: Tensor, drive: Tensor) -> Tensor:
        v += 0.25 * (0.04 * v * v + 5 * v + 140 - u + drive + synapse)
        u += 0.005 * (0.2 * v - u)
        fired = v >= 30
        v[fired] = -65
        u += 8 * fired
        synapse.mul_(0.9).add_(0.01 + sum(fired.roll(distance) for distance in (-2, -1, 1, 2)))
        return fired

    return Case(step, [v, u, synapse, drive], updated=[v, u, synapse])


def environments(setting: Setting) -> Case:
    """Cart-poles under a linear policy, which write each step to a replay buffer."""
    count = _count(setting)
    start, policy = 0.05 * setting.randn(count, 4), setting.randn(4)
    state, slot = start.clone(), setting.indices(8, 1)
    observations, rewards = setting.rand(8, count, 4), setting.rand(8, count)

    def step(state: Tensor, observations: Tensor, rewards: Tensor, slot: Tensor) -> None:
        _, speed, angle, spin = state.unbind(1)
        push = (10 * F.hardtanh(state @ policy) + 0.05 * spin**2 * angle.sin()) / 1.1
        turning = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos() ** 2 / 22)
        moved = state + 0.02 * torch.stack([speed, push - turning * angle.cos() / 22, spin, turning], 1)
        is_over = (moved[:, 0].abs() > 2.4) | (moved[:, 2].abs() > 0.21)
        observations[slot] = state
        rewards[slot] = (~is_over).to(rewards.dtype)
        slot.add_(1).remainder_(8)
        state.copy_(torch.where(is_over[:, None], start, moved))

    return Case(step, [state, observations, rewards, slot], updated=[state, observations, rewards])


ALL = (rigid_bodies, kalman_filters, k_means, particle_in_cell, lennard_jones, spiking_network, environments)
