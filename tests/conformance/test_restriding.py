"""Reads and writes through `as_strided`, `unfold` and `expand`."""

import torch

from tests.support import conformance, mixed, ramp, runs_uncompiled


@conformance
def test_as_strided_read_after_mutation(compile):
    """as_strided after an update addresses the input's own storage."""

    def f(x):
        x.add_(1)
        return -x.as_strided((2,), (2,), 1)

    base = mixed(20)
    return compile(f)(base[1:9:2]), base


@runs_uncompiled("reaches outside")
def test_as_strided_write_outside_input(compile):
    """A write reaches storage outside the input's own elements."""

    def f(x):
        x.as_strided((2,), (1,), 0).add_(1)

    base = mixed(8)
    return compile(f)(base[4:]), base


@conformance
def test_as_strided_of_view_mutated(compile):
    """A write goes through as_strided of another view."""

    def f(x):
        x[:-1].as_strided((2,), (2,), 1).add_(1)

    x = mixed(8)
    return compile(f)(x), x


@conformance
def test_restride_after_update_of_gapped_input(compile):
    """An in-place update keeps the layout that a later restrided read depends on."""

    def f(sparse):
        sparse.mul_(10)
        return torch.as_strided_copy(sparse, (2,), (3,))

    whole = ramp(13)
    return whole, compile(f)(whole[::3])


@conformance
def test_restride_ignores_earlier_view(compile):
    """Restriding a column addresses the storage, not the column."""

    def f(sheet):
        sheet[:, 1].as_strided((3,), (1,), 5).sub_(50)

    sheet = ramp(3, 4)
    compile(f)(sheet)
    return sheet


@conformance
def test_restride_sees_whole_intermediate(compile):
    """Restriding a slice of an intermediate reads elements that the slice skips."""

    def f(tile):
        wall = tile.repeat(2, 3)
        return wall[:, ::3].as_strided((2, 6), wall.stride())

    tile = ramp(1, 2)
    return tile, compile(f)(tile) + 0


@conformance
def test_gradient_through_restrided_offset_input(compile):
    """A restrided write to an activation passed at an offset has the right effect and gradient."""

    def f(part):
        part.as_strided((2,), (3,)).mul_(5)
        return part.square()

    w = ramp(10).requires_grad_()
    act = w + 1
    out = compile(f)(act[3:9])
    (out.sum() + act.sum()).backward()
    return act, out, w.grad


@conformance
def test_gapped_windows_spare_the_gaps(compile):
    """Writing through windows with gaps between them leaves the gaps unchanged."""

    def f(track):
        track.unfold(0, 2, 4).mul_(-3)

    track = ramp(11)
    compile(f)(track)
    return track


@runs_uncompiled("elements overlap")
def test_overlapping_windows_clamped(compile):
    """An idempotent write through overlapping windows reaches every covered element."""

    def f(track):
        centred = track - 5
        centred.unfold(0, 3, 2).clamp_(min=0)
        return centred

    track = ramp(9)
    return track, compile(f)(track)


@conformance
def test_fill_through_broadcast_view(compile):
    """Filling a broadcast view sets its base to the fill value."""

    def f(bias):
        bias.expand(4, 2, 3).fill_(-6.0)

    bias = ramp(2, 3)
    compile(f)(bias)
    return bias


@conformance
def test_one_element_of_broadcast_scalar(compile):
    """Writing one element of a broadcast scalar changes the scalar and so every element."""

    def f(counts):
        spread = counts[2].expand(5)
        spread[1] = 70
        return spread * 3

    counts = ramp(4, dtype=torch.int64)
    return counts, compile(f)(counts)


@conformance
def test_indexed_add_on_broadcast_start(compile):
    """An out-of-place indexed add on a broadcast tensor treats its rows as independent."""

    def f(prior, slots, votes):
        return (prior * 2).expand(5, -1).index_add(0, slots, votes)

    prior, slots, votes = ramp(1, 3), torch.tensor([4, 2, 4, 0]), ramp(4, 3)
    return prior, compile(f)(prior, slots, votes)


@runs_uncompiled("tracks a write through as_strided")
def test_gradient_of_a_write_at_an_absolute_offset(compile):
    leaf = ramp(8).requires_grad_()
    buffer = leaf * 1
    compile(lambda y: y.as_strided((2,), (2,), 1).mul_(3))(buffer[1:7].view(2, 3))
    (buffer * ramp(8)).sum().backward()
    return buffer, leaf.grad


@runs_uncompiled("outside a differentiable view")
def test_a_later_write_gives_gradients_to_the_gaps_that_a_view_reads(compile):
    def f(y):
        run = y[::2].as_strided((3,), (1,))
        y[4:].mul_(2)
        return run

    leaf = ramp(6).requires_grad_()
    compile(f)(leaf * 1).sum().backward()
    return leaf.grad
