"""Writes that change a tensor's shape, strides or storage."""

import torch

from tests.support import changed_after_torch_2_14, conformance, ramp, runs_uncompiled


@changed_after_torch_2_14("Dynamo leaves this call out of the graph")
@runs_uncompiled("changes the shape or strides of an input")
def test_reshape_in_place_through_noop_cast(compile):
    """A cast to the same dtype returns its input, so an in-place reshape changes the input."""

    def f(frame):
        frame.to(torch.float32).unsqueeze_(0)
        return frame * 2

    frame = ramp(3, 5)
    return frame, compile(f)(frame)


@conformance
def test_in_place_restride_is_visible(compile):
    """After an in-place restride the tensor reports its new shape and strides."""

    def f(seed):
        work = seed + 1
        work.as_strided_((3, 2), (1, 3))
        return work, tuple(work.shape), work.stride()

    seed = ramp(6)
    return seed, compile(f, dynamic=True)(seed)


@changed_after_torch_2_14("Dynamo leaves this call out of the graph")
@runs_uncompiled("is resized")
def test_out_arguments_are_resized(compile):
    """Empty out= tensors are resized and filled."""

    def f(samples, counts, edges):
        torch.histogram(samples, 3, out=(counts, edges))

    samples, counts, edges = ramp(8).square(), torch.empty(0), torch.empty(0)
    compile(f)(samples, counts, edges)
    return samples, counts, edges


@conformance
def test_out_arguments_of_composite_operators(compile):
    """These resize an `out` to the size that it has, or fill an empty tensor of their own beside it."""

    def f(matrix, noise, inverse, entropy):
        torch.randn(3, 3, out=noise)
        torch.linalg.inv(matrix + noise, out=inverse)
        return torch.special.entr(inverse.abs(), out=entropy)

    buffers = [torch.zeros(3, 3) for _ in range(3)]
    return compile(f, fullgraph=True)(torch.eye(3) * 9, *buffers), buffers


@runs_uncompiled("loses a write of linalg_matrix_rank")
def test_an_out_argument_that_torch_never_fills(compile):
    rank = torch.zeros((), dtype=torch.int64)
    compile(lambda x, rank: torch.linalg.matrix_rank(x, out=rank))(torch.eye(3), rank)
    return rank


@runs_uncompiled("changes the storage")
def test_data_handed_over_then_dropped(compile):
    """A tensor that took another's data keeps it when the other is given new data."""

    def f(keeper, donor):
        keeper.data = donor
        donor.data = torch.full((2, 2), 9.0)
        return keeper + 1

    keeper, donor = ramp(2, 2), -ramp(2, 2)
    return keeper, donor, compile(f)(keeper, donor)


@runs_uncompiled("changes the storage")
def test_data_replacement_keeps_backward_valid(compile):
    """Replacing a parameter's data between forward and backward does not trip autograd."""

    def refresh(w):
        with torch.no_grad():
            w.data = torch.full_like(w, 3.0).data

    w = torch.nn.Parameter(ramp(2, 3))
    cost = w.pow(3).sum()
    compile(refresh)(w)
    cost.backward()
    return w, w.grad, w._version


@runs_uncompiled("reshapes in place")
def test_differentiable_view_returned_beside_its_reshaped_base(compile):
    def f(x):
        base = x.abs()
        row = base[0]
        return base.unsqueeze_(0), row

    x = ramp(3, 2).requires_grad_()
    base, row = compile(f)(x)
    return base, row, torch.autograd.grad(base.sum() + row.square().sum(), x)
