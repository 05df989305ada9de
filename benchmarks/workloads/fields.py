"""Simulations on grids, one step of each. All are stable, since a benchmark takes thousands of steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import Case, Setting

# The velocities and weights of the D2Q9 lattice.
VELOCITIES = ((0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1))
WEIGHTS = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)


def _side(setting: Setting) -> int:
    return setting.pick(tiny=96, cpu=1536, gpu=4096)


def _laplacian(u: Tensor) -> Tensor:
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def equation_of_state(setting: Setting) -> Case:
    """A rational function of three fields and its derivatives, with some 400 operators, on 11 levels of depth."""
    side = setting.pick(tiny=8, cpu=192, gpu=1024)
    powers = [(i, j, k) for i in range(4) for j in range(4) for k in range(3) if i + j + k <= 4]
    tables = [dict(zip(powers, (0.1 + torch.rand(len(powers))).tolist())) for _ in range(2)]

    def density(salinity: Tensor, temperature: Tensor, pressure: Tensor) -> tuple[Tensor, ...]:
        s, t, p = ([1.0, x, x * x, x * x * x] for x in (salinity.sqrt(), temperature, pressure))
        terms = {(i, j, k): s[i] * t[j] * p[k] for i, j, k in powers}

        def with_slopes(table: dict[tuple[int, int, int], float]) -> tuple[Tensor, ...]:
            value = sum(c * terms[power] for power, c in table.items())
            by_s = sum(i * c * terms[i - 1, j, k] for (i, j, k), c in table.items() if i)
            by_t = sum(j * c * terms[i, j - 1, k] for (i, j, k), c in table.items() if j)
            return value, by_s, by_t

        (top, top_s, top_t), (bottom, bottom_s, bottom_t) = map(with_slopes, tables)
        rho = top / bottom
        return rho, (top_s - rho * bottom_s) / bottom, (top_t - rho * bottom_t) / bottom

    return Case(density, [setting.rand(side, side, 11), setting.rand(side, side, 11), setting.rand(1, 1, 11)])


def lattice_boltzmann(setting: Setting) -> Case:
    side = _side(setting) // 2
    c, w = (torch.tensor(each, dtype=setting.dtype, device=setting.device) for each in (VELOCITIES, WEIGHTS))
    f = w[:, None, None] * (1 + 0.01 * setting.randn(9, side, side))

    def step(f: Tensor, c: Tensor, w: Tensor) -> None:
        moved = torch.stack([f[q].roll(shift, (0, 1)) for q, shift in enumerate(VELOCITIES)])
        rho = moved.sum(0)
        u = torch.einsum("qd,qxy->dxy", c, moved) / rho
        cu = torch.einsum("qd,dxy->qxy", c, u)
        equilibrium = w[:, None, None] * rho * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (u * u).sum(0))
        f.copy_(moved + 1.2 * (equilibrium - moved))

    return Case(step, [f, c, w], updated=[f])


def gray_scott(setting: Setting) -> Case:
    u, v = (mean + 0.1 * setting.rand(_side(setting), _side(setting)) for mean in (0.4, 0.25))

    def step(u: Tensor, v: Tensor) -> None:
        reaction = u * v * v
        du = 0.16 * _laplacian(u) - reaction + 0.04 * (1 - u)
        dv = 0.08 * _laplacian(v) + reaction - 0.098 * v
        u += du
        v += dv

    return Case(step, [u, v], updated=[u, v])


def fdtd(setting: Setting) -> Case:
    """Maxwell's equations on a Yee grid, with the component last."""
    side = setting.pick(tiny=12, cpu=96, gpu=256)
    e, h = setting.randn(side, side, side, 3), setting.randn(side, side, side, 3)

    def curl(field: Tensor, part: slice) -> Tensor:
        result = torch.zeros_like(field)
        result[:, part, :, 0] += field[:, 1:, :, 2] - field[:, :-1, :, 2]
        result[:, :, part, 0] -= field[:, :, 1:, 1] - field[:, :, :-1, 1]
        result[:, :, part, 1] += field[:, :, 1:, 0] - field[:, :, :-1, 0]
        result[part, :, :, 1] -= field[1:, :, :, 2] - field[:-1, :, :, 2]
        result[part, :, :, 2] += field[1:, :, :, 1] - field[:-1, :, :, 1]
        result[:, part, :, 2] -= field[:, 1:, :, 0] - field[:, :-1, :, 0]
        return result

    def step(e: Tensor, h: Tensor) -> None:
        e += 0.5 * curl(h, slice(1, None))
        h -= 0.5 * curl(e, slice(None, -1))

    return Case(step, [e, h], updated=[e, h])


def leapfrog_wave(setting: Setting) -> Case:
    u = setting.randn(_side(setting), _side(setting))
    old = u.clone()

    def step(u: Tensor, old: Tensor) -> None:
        centre = u[1:-1, 1:-1]
        curvature = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * centre
        new = 2 * centre - old[1:-1, 1:-1] + 0.2 * curvature
        old.copy_(u)
        u[1:-1, 1:-1] = new

    return Case(step, [u, old], updated=[u, old])


def complex_field(setting: Setting) -> Case:
    """The complex Ginzburg-Landau equation. There is no complex bfloat16."""
    a = torch.randn(_side(setting), _side(setting), dtype=torch.complex64, device=setting.device) / 2

    def step(a: Tensor) -> None:
        a += 0.02 * (a + (1 + 0.5j) * _laplacian(a) - (1 - 1.2j) * (a * a.conj()).real * a)

    return Case(step, [a], updated=[a])


def red_black(setting: Setting) -> Case:
    u, source = (setting.randn(_side(setting) + 1, _side(setting) + 1) for _ in range(2))

    def sweep(u: Tensor, source: Tensor) -> None:
        for i, j in ((1, 1), (2, 2), (1, 2), (2, 1)):
            rows, columns = slice(i, -1, 2), slice(j, -1, 2)
            vertical = u[i - 1 : -2 : 2, columns] + u[i + 1 :: 2, columns]
            horizontal = u[rows, j - 1 : -2 : 2] + u[rows, j + 1 :: 2]
            u[rows, columns] = 0.25 * (vertical + horizontal - source[rows, columns])

    return Case(sweep, [u, source], updated=[u])


def conjugate_gradients(setting: Setting) -> Case:
    """Three iterations on Poisson's equation, from zero."""

    def poisson(u: Tensor) -> Tensor:
        padded = F.pad(u, (1, 1, 1, 1))
        return 4 * u - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]

    def solve(b: Tensor) -> Tensor:
        x, r, p = torch.zeros_like(b), b.clone(), b.clone()
        squared = (r * r).sum()
        for _ in range(3):
            q = poisson(p)
            alpha = squared / (p * q).sum()
            x += alpha * p
            r -= alpha * q
            squared, previous = (r * r).sum(), squared
            p.mul_(squared / previous).add_(r)
        return x

    return Case(solve, [setting.randn(_side(setting), _side(setting))])


ALL = (
    equation_of_state,
    lattice_boltzmann,
    gray_scott,
    fdtd,
    leapfrog_wave,
    complex_field,
    red_black,
    conjugate_gradients,
)
