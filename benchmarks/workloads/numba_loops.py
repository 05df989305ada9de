"""Some of the simulations as straightforward parallel loops in float32, by their workloads' names.

Each takes its workload's inputs as arrays, and returns and updates what the workload does.
"""

import numpy as np
from numba import get_num_threads, njit, prange
from numpy import float32 as f32
from numpy import ndarray as Array

from .fields import VELOCITIES

_SHIFTS = np.array(VELOCITIES)
_parallel = njit(parallel=True)


@njit(inline="always")
def _wrapped(index: int, size: int) -> int:
    return index + size if index < 0 else index - size if index >= size else index


@_parallel
def lattice_boltzmann(f: Array, c: Array, w: Array) -> None:
    _, height, width = f.shape
    new = np.empty_like(f)
    for i in prange(height):
        moved = np.empty(9, f32)
        for j in range(width):
            rho = ux = uy = f32(0)
            for q in range(9):
                moved[q] = f[q, _wrapped(i - _SHIFTS[q, 0], height), _wrapped(j - _SHIFTS[q, 1], width)]
                rho, ux, uy = rho + moved[q], ux + c[q, 0] * moved[q], uy + c[q, 1] * moved[q]
            ux, uy = ux / rho, uy / rho
            for q in range(9):
                cu = c[q, 0] * ux + c[q, 1] * uy
                factor = f32(1) + f32(3) * cu + f32(4.5) * cu * cu - f32(1.5) * (ux * ux + uy * uy)
                new[q, i, j] = moved[q] + f32(1.2) * (w[q] * rho * factor - moved[q])
    f[:] = new


@njit(inline="always")
def _laplacian(u: Array, i: int, j: int) -> float:
    height, width = u.shape
    vertical = u[_wrapped(i - 1, height), j] + u[_wrapped(i + 1, height), j]
    return vertical + u[i, _wrapped(j - 1, width)] + u[i, _wrapped(j + 1, width)] - f32(4) * u[i, j]


@_parallel
def gray_scott(u: Array, v: Array) -> None:
    new_u, new_v = np.empty_like(u), np.empty_like(v)
    for i in prange(u.shape[0]):
        for j in range(u.shape[1]):
            reaction = u[i, j] * v[i, j] * v[i, j]
            new_u[i, j] = u[i, j] + (f32(0.16) * _laplacian(u, i, j) - reaction + f32(0.04) * (f32(1) - u[i, j]))
            new_v[i, j] = v[i, j] + (f32(0.08) * _laplacian(v, i, j) + reaction - f32(0.098) * v[i, j])
    u[:], v[:] = new_u, new_v


@_parallel
def fdtd(e: Array, h: Array) -> None:
    n, zero = len(e), f32(0)
    for i in prange(n):
        for j in range(n):
            for k in range(n):
                x, y, z = h[i, j, k, 0], h[i, j, k, 1], h[i, j, k, 2]
                y_i, z_i = (y - h[i - 1, j, k, 1], z - h[i - 1, j, k, 2]) if i else (zero, zero)
                x_j, z_j = (x - h[i, j - 1, k, 0], z - h[i, j - 1, k, 2]) if j else (zero, zero)
                x_k, y_k = (x - h[i, j, k - 1, 0], y - h[i, j, k - 1, 1]) if k else (zero, zero)
                e[i, j, k, 0] += f32(0.5) * (z_j - y_k)
                e[i, j, k, 1] += f32(0.5) * (x_k - z_i)
                e[i, j, k, 2] += f32(0.5) * (y_i - x_j)
    for i in prange(n):
        for j in range(n):
            for k in range(n):
                x, y, z = e[i, j, k, 0], e[i, j, k, 1], e[i, j, k, 2]
                y_i, z_i = (e[i + 1, j, k, 1] - y, e[i + 1, j, k, 2] - z) if i + 1 < n else (zero, zero)
                x_j, z_j = (e[i, j + 1, k, 0] - x, e[i, j + 1, k, 2] - z) if j + 1 < n else (zero, zero)
                x_k, y_k = (e[i, j, k + 1, 0] - x, e[i, j, k + 1, 1] - y) if k + 1 < n else (zero, zero)
                h[i, j, k, 0] -= f32(0.5) * (z_j - y_k)
                h[i, j, k, 1] -= f32(0.5) * (x_k - z_i)
                h[i, j, k, 2] -= f32(0.5) * (y_i - x_j)


@_parallel
def leapfrog_wave(u: Array, old: Array) -> None:
    height, width = u.shape
    for i in prange(1, height - 1):
        for j in range(1, width - 1):
            curvature = u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1] - f32(4) * u[i, j]
            old[i, j] = f32(2) * u[i, j] - old[i, j] + f32(0.2) * curvature
    for i in prange(1, height - 1):
        for j in range(1, width - 1):
            u[i, j], old[i, j] = old[i, j], u[i, j]


@_parallel
def red_black(u: Array, source: Array) -> None:
    height, width = u.shape
    for colour in range(2):
        for i in prange(1, height - 1):
            for j in range(1 + (i + 1 + colour) % 2, width - 1, 2):
                u[i, j] = f32(0.25) * ((u[i - 1, j] + u[i + 1, j]) + (u[i, j - 1] + u[i, j + 1]) - source[i, j])


@_parallel
def rigid_bodies(rotation: Array, inverse_inertia: Array, momentum: Array) -> Array:
    energy = np.empty(len(rotation), f32)
    for n in prange(len(rotation)):
        r, m, p = rotation[n], inverse_inertia[n], momentum[n]
        a = r[0, 0] * p[0] + r[1, 0] * p[1] + r[2, 0] * p[2]
        b = r[0, 1] * p[0] + r[1, 1] * p[1] + r[2, 1] * p[2]
        c = r[0, 2] * p[0] + r[1, 2] * p[1] + r[2, 2] * p[2]
        d = m[0, 0] * a + m[0, 1] * b + m[0, 2] * c
        e = m[1, 0] * a + m[1, 1] * b + m[1, 2] * c
        f = m[2, 0] * a + m[2, 1] * b + m[2, 2] * c
        x = r[0, 0] * d + r[0, 1] * e + r[0, 2] * f
        y = r[1, 0] * d + r[1, 1] * e + r[1, 2] * f
        z = r[2, 0] * d + r[2, 1] * e + r[2, 2] * f
        energy[n] = f32(0.5) * (x * p[0] + y * p[1] + z * p[2])
        for k in range(3):
            a, b, c = r[0, k], r[1, k], r[2, k]
            r[0, k] += f32(1e-4) * (y * c - z * b)
            r[1, k] += f32(1e-4) * (z * a - x * c)
            r[2, k] += f32(1e-4) * (x * b - y * a)
    return energy


@_parallel
def k_means(points: Array, centres: Array) -> None:
    (count, width), clusters, threads = points.shape, len(centres), get_num_threads()
    sums, counts = np.zeros((threads, clusters, width), f32), np.zeros((threads, clusters), f32)
    for thread in prange(threads):
        for n in range(count * thread // threads, count * (thread + 1) // threads):
            label, least = 0, f32(np.inf)
            for k in range(clusters):
                distance = f32(0)
                for d in range(width):
                    distance += (points[n, d] - centres[k, d]) ** 2
                if distance < least:
                    label, least = k, distance
            counts[thread, label] += 1
            for d in range(width):
                sums[thread, label, d] += points[n, d]
    for k in range(clusters):
        for d in range(width):
            centres[k, d] = sums[:, k, d].sum() / max(counts[:, k].sum(), 1)


@_parallel
def _deposit(x: Array, cells: int) -> Array:
    threads = get_num_threads()
    density = np.zeros((threads, cells), f32)
    for thread in prange(threads):
        for n in range(len(x) * thread // threads, len(x) * (thread + 1) // threads):
            cell = np.floor(x[n])
            left = _wrapped(int(cell), cells)
            density[thread, left] += f32(1) - (x[n] - cell)
            density[thread, _wrapped(left + 1, cells)] += x[n] - cell
    return density.sum(0)


@_parallel
def _push(x: Array, v: Array, field: Array) -> None:
    cells = len(field)
    for n in prange(len(x)):
        cell = np.floor(x[n])
        share, left = x[n] - cell, _wrapped(int(cell), cells)
        v[n] += f32(0.1) * (field[left] * (f32(1) - share) + field[_wrapped(left + 1, cells)] * share)
        moved = x[n] + f32(0.1) * v[n]
        x[n] = moved - f32(cells) * np.floor(moved / f32(cells))


def particle_in_cell(x: Array, v: Array, cells: int) -> Array:
    density = _deposit(x, cells)
    field = (density * f32(cells / len(x)) - 1).cumsum()
    _push(x, v, field - field.mean())
    return density


@_parallel
def lennard_jones(positions: Array, first: Array, second: Array, box: float) -> Array:
    threads, side = get_num_threads(), f32(box)
    forces = np.zeros((threads, len(positions), 3), f32)
    for thread in prange(threads):
        own = forces[thread]
        for pair in range(len(first) * thread // threads, len(first) * (thread + 1) // threads):
            i, j = first[pair], second[pair]
            x, y, z = (
                positions[i, 0] - positions[j, 0],
                positions[i, 1] - positions[j, 1],
                positions[i, 2] - positions[j, 2],
            )
            x, y, z = x - side * np.rint(x / side), y - side * np.rint(y / side), z - side * np.rint(z / side)
            inverse = f32(1) / (x * x + y * y + z * z)
            cube = inverse * inverse * inverse
            scale = f32(24) * inverse * cube * (f32(2) * cube - f32(1))
            for d, part in enumerate((x, y, z)):
                own[i, d] += scale * part
                own[j, d] -= scale * part
    for thread in range(1, threads):
        forces[0] += forces[thread]
    return forces[0]
