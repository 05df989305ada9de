"""Custom operators that write their arguments: what each result observes, and in which order."""

import torch

from tests.support import conformance, mixed, ramp


@torch.library.custom_op("conformance::write_both", mutates_args=["first", "second"])
def write_both(first: torch.Tensor, second: torch.Tensor) -> None:
    first.add_(3)
    second.mul_(-2)


@torch.library.custom_op("conformance::bump_", mutates_args=["x"])
def bump_(x: torch.Tensor) -> None:
    x.add_(1)


@conformance
def test_equal_fresh_targets_stay_separate(compile):
    """Two targets allocated by identical calls each receive only their own write."""

    def f(x):
        a, b = torch.ones_like(x), torch.ones_like(x)
        write_both(a, b)
        return a * x, b * x

    x = ramp(5)
    return x, compile(f)(x)


@conformance
def test_equal_computed_targets_in_training(compile):
    """Two equal computed targets stay separate in a graph that is partitioned for backward."""

    def f(w, x):
        a, b = x.cos(), x.cos()
        write_both(a, b)
        return w * a + w.square() * b

    w, x = ramp(5).requires_grad_(), ramp(5)
    out = compile(f)(w, x)
    out.sum().backward()
    return x, out, w.grad


@conformance
def test_overlapping_targets_of_one_base(compile):
    """Two overlapping views of one base get both writes, in the operator's order."""

    def f(x):
        write_both(x[1:5], x[3:8])
        return x + 1

    x = ramp(9)
    return x, compile(f)(x)


@conformance
def test_targets_of_one_base_in_inference_mode(compile):
    """A row and a column of one intermediate share their common element in inference mode."""

    def f(x):
        work = x * 2
        write_both(work[1], work[:, 2])
        return work

    with torch.inference_mode():
        x = ramp(3, 4)
        return x, compile(f)(x)


@conformance
def test_custom_op_on_two_halves_passed_in(compile):
    """An operator that writes two inputs cut from one buffer updates both."""

    @torch.library.custom_op("conformance::spread_apart", mutates_args=["low", "high"])
    def spread_apart(low: torch.Tensor, high: torch.Tensor) -> None:
        low.sub_(20)
        high.add_(20)

    def f(low, high):
        spread_apart(low, high)

    buffer = ramp(2, 5)
    compile(f)(buffer[1], buffer[0])
    return buffer


@conformance
def test_clone_passed_to_custom_op(compile):
    """A clone passed next to its mutated original must stay a copy."""

    @torch.library.custom_op("conformance::add_twice_", mutates_args=["x"])
    def add_twice_(x: torch.Tensor, y: torch.Tensor) -> None:
        x.add_(y).add_(y)

    def f(x):
        add_twice_(x, x.clone())

    x = mixed(4, 6)
    return compile(f)(x), x


@conformance
def test_scatter_after_custom_op_on_bit_view(compile):
    """A scatter after a custom write through a dtype view neither changes nor aliases the input."""

    @torch.library.custom_op("conformance::flip_sign_bits", mutates_args=["bits"])
    def flip_sign_bits(bits: torch.Tensor) -> None:
        bits.bitwise_xor_(-(2**31))

    def f(square, diagonal):
        flip_sign_bits(square.view(torch.int32))
        return torch.diagonal_scatter(square, diagonal)

    square, diagonal = ramp(3, 3), ramp(3) * 100
    return square, diagonal, compile(f)(square, diagonal)


@conformance
def test_custom_op_on_clone_of_offset_input(compile):
    """An operator that writes a clone of an offset input starts from that input's values."""

    @torch.library.custom_op("conformance::subtract_into", mutates_args=["acc"])
    def subtract_into(acc: torch.Tensor, amount: torch.Tensor) -> None:
        acc.sub_(amount)

    def f(a, b):
        a, b = a.clone(), b.clone()
        subtract_into(a, b)
        return a, b

    first, second = ramp(16), ramp(16) * 100
    return first, second, compile(f)(first[3:13].view(2, 5), second[3:13].view(2, 5))


@conformance
def test_custom_op_on_view_of_offset_input(compile):
    """An operator writes a view of a gapped input at an offset, after a built-in write."""

    def f(x):
        view = x.t()
        view.mul_(2)
        bump_(view)
        return x + 1

    base = mixed(68)
    return compile(f)(base[36:68:2].view(4, 4)), base


@conformance
def test_custom_op_offset_changes_on_second_call(compile):
    """The storage offset of an operator's view argument is not baked in."""

    def f(x):
        bump_(x.t())

    f, a, b = compile(f), mixed(24), mixed(24)
    return f(a[0:16].view(4, 4)), f(b[4:20].view(4, 4)), a, b


@torch.library.custom_op("conformance::sin_into", mutates_args=["out"])
def sin_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x.sin())


@torch.library.custom_op("conformance::times_cos_", mutates_args=["grad"])
def times_cos_(grad: torch.Tensor, x: torch.Tensor) -> None:
    grad.mul_(x.cos())


@conformance
def test_mutable_custom_op(compile):
    """Out-parameter kernels run in both passes of an autograd.Function and on a slice of an input."""

    class Sin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            out = torch.empty_like(x)
            sin_into(x, out)
            return out

        @staticmethod
        def backward(ctx, grad):
            grad = grad.clone()
            times_cos_(grad, *ctx.saved_tensors)
            return grad

    def f(x, log):
        y = Sin.apply(x * 2)
        sin_into(y.detach(), log[1])
        return y * y + Sin.apply(y)

    f, results = compile(f, fullgraph=True), []
    for n in (4, 6):
        x, log = torch.randn(n, requires_grad=True), torch.zeros(3, n)
        out = f(x, log)
        out.sum().backward()
        results.append((out, x.grad, log))
    return results


@conformance
def test_scatter_keeps_its_offset_through_a_custom_operator(compile):
    def f(x):
        first, second = x.select_scatter(x[0], 0, 1), x * 2
        write_both(first, second)
        return first, second

    return compile(f)(ramp(20)[4:16:2])


@conformance
def test_view_of_an_offset_input_beside_a_gapped_result(compile):
    """The gaps keep the call from running in place, and its copies have the input's offset."""

    def f(x, y):
        gapped = x.select_scatter(x[0], 0, 1)
        write_both(gapped, y[1:])
        return gapped

    buffer = ramp(12)
    return compile(f)(ramp(10)[::2], buffer[4:10]), buffer


@conformance
def test_written_scatter_result_keeps_its_storage_offset(compile):
    def f(x):
        bump_(x)
        shifted = x.slice_scatter(x[:-1], 0, 1)
        write_both(shifted, x)
        return shifted

    buffer = ramp(12)
    return compile(f)(buffer[4:9]), buffer
