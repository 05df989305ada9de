"""Pieces from the unsafe splits share memory with their source, although their schemas deny it."""

import torch
from torch import nn

from tests.support import conformance, ramp
from tests.support.training import adamw, train


@conformance
def test_write_to_unsafe_split_reaches_input(compile):
    """A write to a piece from unsafe_split changes the tensor that was split."""

    def f(x):
        x.unsafe_split(2)[1].mul_(-1)
        return x + 1

    x = ramp(6, 2)
    return x, compile(f)(x)


@conformance
def test_write_to_source_reaches_unsafe_pieces(compile):
    """A write to the source is seen by pieces from unsafe_split_with_sizes."""

    def f(x):
        work = x * 2
        head, tail = work.unsafe_split_with_sizes([1, 4], 1)
        work.add_(100)
        return head + 1, tail.sum(1)

    x = ramp(3, 5)
    return x, compile(f)(x)


@conformance
def test_unsafe_chunks_written_then_source_read(compile):
    """The source shows the writes made to its unsafe chunks, and the returned chunk aliases it."""

    def f(x):
        gates = x - 6
        a, _, c, d = gates.unsafe_chunk(4, 1)
        a.sigmoid_()
        c.tanh_()
        return gates, d

    x = ramp(2, 8)
    return x, compile(f)(x)


@conformance
def test_gated_cell_updates_unsafe_chunks(compile):
    """A recurrent cell that activates unsafe chunks in place has eager's output and gradients."""

    def f(x, h, wx, wh):
        xr, xz, xn = (x @ wx).unsafe_chunk(3, 1)
        hr, hz, hn = (h @ wh).unsafe_chunk(3, 1)
        reset, update = hr.add_(xr).sigmoid_(), hz.add_(xz).sigmoid_()
        new = (xn + hn * reset).tanh_()
        return (h - new) * update + new

    args = [ramp(*s).sin().requires_grad_() for s in [(2, 3), (2, 4), (3, 12), (4, 12)]]
    out = compile(f)(*args)
    out.square().sum().backward()
    return out, [a.grad for a in args]


@conformance
def test_recurrent_cells(compile):
    """GRU and LSTM cells, which work in place on chunks of their gates, unrolled over time."""
    model = nn.ModuleList([nn.GRUCell(4, 6), nn.LSTMCell(6, 6)])

    def f(xs):
        g = h = c = xs.new_zeros(2, 6)
        for x in xs:
            g = model[0](x, g)
            h, c = model[1](g, (h, c))
        return h.square().sum()

    f = compile(f, fullgraph=True)
    return train(model, adamw(model), lambda: f(torch.randn(2, 2, 4)))


@conformance
def test_a_saved_piece_does_not_notice_a_write_to_its_base(compile):
    x = ramp(4, 4).requires_grad_()
    result = compile(lambda x: x.unsafe_split(2)[0].sin())(x)
    with torch.no_grad():
        x[2:].mul_(2)
    return torch.autograd.grad(result.sum(), x)
