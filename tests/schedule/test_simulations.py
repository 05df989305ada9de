"""Stencils, short axes, scatters and complex fields: eager's results, from few kernels and with no copies."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.nn import functional as F

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.index import hint
from mutsafe_backend.schedule.cpu import schedule_for_cpu
from tests.support import assert_same, mixed
from tests.support.plans import allocations, copies, kernels, library_calls


@pytest.fixture
def check(compile):
    """Compares results and final inputs with eager's, requires that nothing goes to ATen, and returns the plans."""

    def run(function, *arguments, tolerance=None, **keywords):
        theirs, ours = ([each.clone() for each in arguments] for _ in range(2))
        with recording() as compilations:
            results = compile(function, fullgraph=True, **keywords)(*ours)
        assert_same((function(*theirs), theirs), (results, ours), tolerance=tolerance)
        assert kernels(compilations) and library_calls(compilations) == []
        return compilations

    return run


@pytest.fixture
def on_threads(target, device):
    if target not in ("auto", "c") or device != "cpu":
        pytest.skip("rings and private grids are for a CPU's threads")
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def jacobi(u):
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


def periodic(u):
    u += 0.1 * (u.roll(2, 0) + u.roll(-1, 0) + u.roll(1, 1) - 3 * u)


def shift_down(u):
    u[1:] = u[:-1].clone()


@pytest.mark.parametrize(("stencil", "dynamic"), [(jacobi, True), (periodic, True), (shift_down, False)])
def test_a_stencil_keeps_a_ring_on_any_number_of_threads(stencil, dynamic, compile, on_threads):
    compiled = compile(stencil, dynamic=dynamic)
    for threads, rows in ((1, 301), (2, 5 if dynamic else 50), (3, 517), (7, 1000)):
        on_threads(threads)
        theirs, ours = torch.randn(rows, 333), torch.empty(rows, 333)
        with recording() as compilations:
            compiled(ours.copy_(theirs))
        stencil(theirs)
        assert_same(theirs, ours)
        assert copies(compilations) == []
    assert sum(allocations(lambda: compiled(ours))) < 0.05 * ours.nbytes


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate"])
def test_padding_is_index_arithmetic(mode, check):
    def blur(x):
        padded = F.pad(x, (2, 1, 1, 1), mode=mode)
        return padded[..., :-2, 3:] + padded[..., 2:, :-3] * 2

    assert len(kernels(check(blur, torch.randn(1, 2, 37, 45)))) <= 2


def test_slice_updates_of_a_temporary_make_one_pass(check):
    def curl(e):
        out = torch.zeros_like(e)
        out[:, :-1, 0] += e[:, 1:, 2] - e[:, :-1, 2]
        out[:-1, :, 1] -= e[1:, :, 2] - e[:-1, :, 2]
        out[:-1, :, 2] += e[1:, :, 1] - e[:-1, :, 1]
        out[:, :-1, 2] -= e[:, 1:, 0] - e[:, :-1, 0]
        return out

    assert len(kernels(check(curl, torch.randn(40, 50, 3)))) == 1


def test_tiny_products_fuse(check):
    def spin(rotation, inertia, velocity):
        momentum = torch.einsum("nij,nj->ni", rotation @ inertia @ rotation.mT, velocity)
        velocity += 0.1 * torch.linalg.cross(velocity, momentum)
        return (velocity * momentum).sum(1)

    check(spin, torch.randn(203, 3, 3), torch.randn(203, 3, 3), torch.randn(203, 3), tolerance=1e-4)


def test_nearest_centres_in_few_dimensions(check):
    check(lambda x, centres: (x[:, None] - centres).square().sum(2).argmin(1), torch.randn(301, 8), torch.randn(5, 8))


def deposit(grid, position, weight):
    cell = position.long()
    share = position - cell
    grid.index_add_(0, cell, weight * (1 - share))
    grid.index_add_(0, (cell + 1) % len(grid), weight * share)


def test_scatters_share_a_kernel_and_ignore_the_number_of_threads(check, compile, on_threads):
    position, weight = torch.rand(50_000) * 64, torch.rand(50_000)
    compilations = check(deposit, torch.zeros(64), position, weight, tolerance=1e-4)
    assert sum(bool(kernel.partials) for kernel in kernels(compilations)) == 1
    grids = [torch.zeros(64) for _ in range(3)]
    for threads, grid in enumerate(grids, 1):
        on_threads(threads)
        compile(deposit)(grid, position, weight)
    assert all(torch.equal(grid, grids[0]) for grid in grids)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compile(deposit)(grids[0], position + 1, weight)


WIDE_SCATTERS = {
    "one slot": lambda buffer, slots, rows: buffer.index_copy_(0, slots[:1], rows[:1]),
    "repeated slots": lambda buffer, slots, rows: buffer.index_add_(0, slots, rows),
    "a slot for each element": lambda buffer, slots, rows: buffer.scatter_add_(0, rows.long() % 4, rows),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", WIDE_SCATTERS)
def test_threads_share_each_wide_row_of_a_scatter(name, dynamic, check):
    buffer, rows = (torch.randint(99, (count, 40_003)).float() for count in (4, 3))
    compilations = check(WIDE_SCATTERS[name], buffer, torch.tensor([2, 0, 2]), rows, dynamic=dynamic)
    (scatter,) = (kernel for kernel in kernels(compilations) if kernel.statements[0].scatters)
    assert hint(schedule_for_cpu(scatter).tasks) > len(buffer)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_complex_field_is_updated_in_place(dtype, check):
    def evolve(psi, potential):
        psi *= torch.exp(-0.1j * (potential + psi.abs() ** 2))
        psi[1] = psi[0].conj() / (psi[2] + 3)
        return (psi * psi.conj()).real.sum()

    check(evolve, torch.randn(9, 21, dtype=dtype), torch.randn(9, 21, dtype=dtype.to_real()))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_masked_loads_keep_the_parts_of_complex_numbers_apart(dtype, compile):
    def differences(psi):
        return psi.add_(F.pad(psi, (1, 1))[:, 2:] - F.pad(psi, (1, 1))[:, :-2])

    field = torch.randn(4, 8, dtype=dtype)
    with recording() as compilations:
        assert_same(*(function(field.clone()[:, 1:-1]) for function in (differences, compile(differences))))
    assert kernels(compilations)


def test_a_loop_that_fusion_splits_off_is_not_taken_for_a_products(check):
    def step(x, y):
        dots = torch.einsum("ij,ij->i", y, x)
        y.sub_(y[:, :3].sum(-1, keepdim=True))
        return dots.clone(), x.double()

    check(step, mixed(4, 4), mixed(4, 4) + 1)


def test_peeled_borders_cover_a_row_that_is_shorter_than_they_are(compile):
    def smooth(y):
        for mode in ("replicate", "reflect"):
            padded = F.pad(y[None], (1, 1), mode)[0]
            y.add_(padded[2:] - F.pad(y[None], (1, 1), mode)[0][:-2])
        return y

    compiled = compile(smooth, dynamic=True)
    with recording() as compilations:
        for length in (4, 2, 3, 5, 6, 7, 40):
            assert_same(smooth(mixed(length) ** 2), compiled(mixed(length) ** 2))
    assert kernels(compilations)


def test_a_gradient_that_padding_cuts_off_leaves_no_empty_kernel(compile):
    def spread(x):
        shifted = F.pad(x, (1, -1))
        total = torch.zeros_like(shifted)
        total[:, 2] += shifted[:, 0] * 2
        total[:, 1:] += shifted[:, :-1] * 2
        return shifted, total + 1

    def gradient(function):
        x = mixed(4, 6).requires_grad_()
        return torch.autograd.grad(sum(each.square().sum() for each in function(x)), x)

    with recording() as compilations:
        assert_same(gradient(spread), gradient(compile(spread)))
    assert kernels(compilations, "backward")


def test_one_complex_row_costs_one_row(check):
    def write(psi):
        psi[3] *= 1j

    (kernel,) = kernels(compilations := check(write, torch.randn(64, 16, dtype=torch.complex64)))
    assert copies(compilations) == [] and all(axis.extent <= 32 for axis in kernel.parallel_axes)


def test_complex_gradients_through_a_conjugate_view(compile):
    def gradients(function):
        z = torch.complex(mixed(5, 3), mixed(5, 3).flip(0)).requires_grad_()
        return torch.autograd.grad(function(z.conj(), z).abs().sum(), z)

    def f(a, b):
        return (a * b.exp() + a.real) / (b + 4j)

    with recording() as compilations:
        assert_same(gradients(f), gradients(compile(f)))
    assert kernels(compilations, "backward")


def test_conversions_of_long_integers_round_as_in_eager(compile):
    edges = [
        sign * (2**bits + step) for bits in (0, 24, 31, 32, 52, 53, 62) for step in (-1, 0, 1, 3) for sign in (1, -1)
    ]
    integers = torch.tensor([*edges, 2**62 + 2**38 + 1])

    def convert(n, x):
        return n.float(), n.double(), (x * 0.75).long(), (x * 0.75).float().long()

    with recording() as compilations:
        results = compile(convert)(integers, integers.double())
    assert kernels(compilations) and all(map(torch.equal, convert(integers, integers.double()), results))


def test_a_tiny_first_call_gives_the_kernels_of_a_large_one(compile):
    def sources(rows, columns):
        torch.compiler.reset()
        with recording() as compilations:
            compile(lambda x: (x.sum(), x.sum(0), x.softmax(1)), dynamic=True)(torch.randn(rows, columns))
        return [kernel.name for kernel in kernels(compilations)]

    assert sources(3, 5) == sources(3000, 500)


@pytest.mark.parametrize("trains", [False, True])
def test_the_bodies_of_scan_and_map_are_compiled(trains, compile):
    def f(rows, weight):
        def cell(state, row):
            state = (state * weight + row).tanh()
            return state, state * 2

        last, outputs = scan(cell, torch.zeros(4), rows)
        return last.sum() + map_rows(lambda row, weight: (row * weight).sin(), outputs, weight).square().sum()

    def run(function):
        rows, weight = (mixed(*shape).sin().requires_grad_(trains) for shape in ((5, 4), (4,)))
        loss = function(rows, weight)
        return loss.detach(), trains and torch.autograd.grad(loss, (rows, weight))

    expected = run(f)
    with recording() as compilations:
        assert_same(expected, run(compile(f, fullgraph=True)))
    assert len(kernels(compilations, "subgraph")) >= 2


def test_a_sum_down_columns_shares_a_kernel_with_a_tiny_product(check):
    def f(x, weight):
        hidden = x.tanh()
        return hidden, hidden @ weight, hidden.sum(0)

    check(f, torch.randn(64, 16), torch.randn(16, 2))


def test_a_large_transposed_store_leaves_the_reducing_kernel(check, on_threads):
    def f(x):
        hidden = x.sin()
        return hidden.sum(1), hidden.T.contiguous()

    assert sorted(len(kernel.reduction_axes) for kernel in kernels(check(f, torch.randn(300, 260)))) == [0, 1]


def test_the_gradient_of_a_scan_with_complex_work_after_it(compile):
    def gradient(wrap):
        x = mixed(4, 6).requires_grad_()
        result = wrap(lambda x: (z := x.cumsum(1) * (1 - 2j)) * z.conj())(x)
        return torch.autograd.grad(result.real.sum(), x)

    assert_same(gradient(lambda function: function), gradient(compile))
