"""Results that alias an input keep doing so, with the right dtype, layout and gradient."""

import torch
import torch.nn.functional as F

from tests.support import conformance, mixed, ramp
from tests.support.training import mlp, state


@conformance
def test_view_output_follows_input_offset(compile):
    """A returned slice is relative to each call's input, whatever its storage offset."""

    def f(window):
        return window[3:7]

    cut, tape = compile(f), ramp(30)
    return tape, cut(tape[:10]), cut(tape[12:22])


@conformance
def test_returned_bit_view_of_input(compile):
    """A returned dtype view has the new dtype and shares the input's memory."""

    def f(values):
        return values[1:].view(torch.int16)

    values = ramp(4, 3)
    return values, compile(f)(values)


@conformance
def test_dynamic_view_of_dtype_view(compile):
    """With symbolic sizes a view of a dtype view keeps the new dtype."""

    def f(x):
        bits = x.view(torch.int32)
        return bits.expand(2, *bits.shape)

    x = mixed(4)
    return compile(f, dynamic=True)(x), x


@conformance
def test_dynamic_view_of_mutated_strided_input(compile):
    """With symbolic sizes a returned view has the strides of the input, not of its updated copy."""

    def f(x):
        x.mul_(-1)
        return x.reshape(-1)

    base = mixed(50)
    return compile(f, dynamic=True)(base[1:49:2].view(4, 6)), base


@conformance
def test_split_of_mutated_input_returned(compile):
    """A returned split of an updated input still aliases it."""

    def f(x):
        x.mul_(2)
        return x.split(2)[1]

    x = mixed(4).requires_grad_() * 1
    return compile(f)(x), x


@conformance
def test_gradient_of_overlapping_output(compile):
    """Elements of an output that share memory each receive their own gradient."""

    def f(x):
        return x.chunk(2, 1)[1].unfold(0, 2, 1)

    x = mixed(4, 4).requires_grad_()
    out = compile(f)(x)
    (out * mixed(*out.shape)).sum().backward()
    return out, x.grad


@conformance
def test_updated_input_returned_with_detached_alias(compile):
    """An updated input returned next to an earlier detached alias keeps its gradient."""

    def f(act):
        plain = act.detach()
        act.mul_(-3)
        return act, plain

    w = ramp(5).requires_grad_()
    live, plain = compile(f)(w + 2)
    live.square().sum().backward()
    return live, plain, w.grad


@conformance
def test_write_through_disabled_dropout(compile):
    """Disabled dropout returns its input, so a write to the result changes the input."""

    def f(hidden):
        passed = F.dropout(hidden, 0.2, training=False)
        passed.mul_(-4)
        return hidden + 1

    hidden = ramp(2, 3)
    return hidden, compile(f)(hidden)


@conformance
def test_same_dtype_view_across_graph_break(compile):
    """A same-dtype view of a chunk stays valid across the graph break of a strided out=."""

    def f(x, y, z):
        half = (z + 3).chunk(2, 0)[1]
        same = half.view(torch.float32)
        with torch.no_grad():
            torch.mul(y, x, out=y)
        same.permute([0])
        return half

    leaf, y = mixed(52).requires_grad_(), mixed(6, 4).t()
    out = compile(f)(leaf[0:24].view(4, 6), y, leaf[0:4])
    out.sum().backward()
    return out, y, leaf.grad


@conformance
def test_graph_breaks(compile):
    """Views and in-place updates cross graph breaks, and a branch depends on a value."""
    model, x = mlp(), torch.randn(4, 8, requires_grad=True)

    def f(x):
        h = model(x) * 2
        head = h[:, :4]
        torch._dynamo.graph_break()
        head.mul_(3)
        if h.abs().sum() > 0:
            h = h.relu()
        return model(h), head

    out, head = compile(f)(x)
    (out.square().mean() + head.mean()).backward()
    return out, head, x.grad, state(model)


@conformance
def test_view_at_a_position_that_then_moves_on(compile):
    def f(table, position):
        row, rows = table[position], table.sin().narrow(0, position, 2)
        position += 1
        return row, rows

    step, table, position = compile(f), ramp(5, 3).requires_grad_(), torch.tensor(1)
    results = [*step(table, position), *step(table, position)]
    return results, position, torch.autograd.grad(sum(each.square().sum() for each in results), table)


@conformance
def test_views_at_a_local_counter(compile):
    def f(table):
        position, rows = torch.tensor(0), []
        for _ in range(3):
            rows.append(table[position])
            position += 1
        return rows

    return compile(f)(ramp(4, 3))


@conformance
def test_view_like_a_tensor_that_is_then_reshaped(compile):
    def f(x):
        model = torch.ones(2, 3)
        view = x.view_as(model)
        return view, model.unsqueeze_(0)

    return compile(f)(ramp(6))


@conformance
def test_returned_results_of_a_write_to_several_tensors(compile):
    def f(first, second, values, places):
        written = torch._foreach_add_([first, second], 1)
        largest = torch.max(first * 2, 0, out=(values, places))
        return written, tuple(largest), first * second

    inputs = (
        ramp(2, 3, dtype=torch.int64),
        ramp(1, dtype=torch.int64),
        *(torch.zeros(3, dtype=torch.int64) for _ in "ab"),
    )
    return compile(f)(*inputs), inputs
