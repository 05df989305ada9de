"""Results have eager's strides and storage offsets."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import conformance, mixed, ramp, runs_uncompiled
from tests.support.training import state


@conformance
def test_scatters_keep_permuted_strides(compile):
    """Slice, select and diagonal scatters return the layout of a permuted input."""

    def f(x):
        return (
            torch.slice_scatter(x, -x[:, 1:3], 1, 1, 3),
            torch.select_scatter(x, -x[0], 0, 2),
            torch.diagonal_scatter(x, -x.diagonal()),
        )

    x = ramp(2, 3, 4).permute(1, 2, 0)
    return x, compile(f)(x)


@conformance
def test_scatter_keeps_storage_offset(compile):
    """A scatter into a gapped view at an offset returns that view's strides and offset."""

    def f(x, patch):
        return torch.slice_scatter(x, patch, 0, 1, 4)

    whole = ramp(20)
    out = compile(f)(whole[4:16:2], -ramp(3))
    return whole, out, out.storage_offset()


@conformance
def test_in_place_scatter_keeps_strides(compile):
    """An in-place scatter leaves its operand's strides alone, although its functional form does not."""

    def f(x):
        y = x + 1
        y.scatter_(1, torch.zeros(4, 1, dtype=torch.long), x)
        return y

    return compile(f)(mixed(4, 4).t())


@conformance
def test_gradient_through_write_to_transposed_slice(compile):
    """Writes through views of a transposed activation give eager's values, layout and gradient."""

    def f(w, gain):
        act = w.t() * 2
        act[1:, ::2].mul_(gain)
        act.diagonal().add_(1)
        return act, act.t().view(-1).sin()

    w, gain = (ramp(5, 3) / 7).requires_grad_(), ramp(2, 3).requires_grad_()
    act, flat = compile(f)(w, gain)
    (act.sum() + (flat * ramp(15)).sum()).backward()
    return act, flat, w.grad, gain.grad


@conformance
def test_indexed_add_through_moved_axes(compile):
    """An indexed add through a permuted view updates the base and returns the view's layout."""

    def f(cube, where, extra):
        turned = cube.movedim(2, 0)
        turned.index_add_(0, where, extra)
        return turned

    cube = ramp(2, 3, 4)
    return cube, compile(f)(cube, torch.tensor([3, 0]), ramp(2, 2, 3))


@conformance
def test_blend_keeps_target_layout(compile):
    """An in-place blend towards a transposed tensor keeps the target's layout."""

    def f(average, latest):
        average.lerp_(latest, 0.9)
        return average.view(-1)

    average, latest = ramp(3, 5), -ramp(5, 3).t()
    return average, latest, compile(f)(average, latest)


@conformance
def test_clone_of_slice_starts_at_zero(compile):
    """An operator that addresses storage sees a cloned slice begin at offset zero."""

    @torch.library.custom_op("conformance::storage_head", mutates_args=[])
    def storage_head(t: torch.Tensor) -> torch.Tensor:
        return t.as_strided((2,), (1,), 0).clone()

    storage_head.register_fake(lambda t: t.new_empty(2))

    def f(samples):
        return storage_head(samples[4:].clone())

    samples = ramp(9)
    return samples, compile(f)(samples)


@conformance
def test_group_norm_layout_survives_decomposition(compile):
    """A view after a decomposed operator sees the strides that were traced."""
    norm = nn.GroupNorm(2, 4)
    x = torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last)
    return compile(lambda x: norm(x).reshape(2, -1) + 1)(x)


@conformance
def test_channels_last(compile):
    """A channels_last U-Net block keeps eager's layout in its outputs and gradients."""
    layers = [nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.SiLU()]
    layers += [nn.Upsample(scale_factor=2, mode="bilinear"), nn.BatchNorm2d(8), nn.AvgPool2d(2)]
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    x = torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last).requires_grad_()
    hidden, out = compile(lambda x: (h := model[:2](x), model[2:](h)), fullgraph=True)(x)
    (out.square().mean() + hidden.sin().mean()).backward()
    return hidden, out, x.grad, state(model)


@conformance
def test_scatter_keeps_its_offset_through_a_later_write(compile):
    def f(x):
        column = x[:, :1]
        return column.select_scatter(column[0], 0, 1).mul_(2)

    return compile(f)(ramp(4, 8)[:, 1:-1])


@conformance
def test_a_result_inherits_no_offset_from_a_dead_scatter(compile):
    def f(x, rows):
        x.index_put_((rows,), x[:2] * 2)
        return x.diagonal_scatter(x[0] + 1), x.softmax(1)

    x = ramp(19)[4:].view(5, 3)
    return compile(f)(x, torch.tensor([3, 2])), x


@conformance
def test_long_chain_of_reshapes_with_no_common_factors(compile):
    def f(x):
        for _ in range(6):
            x = x.reshape(6, 35).t().reshape(10, 21).t().reshape(14, 15).t().contiguous()
        return x

    return compile(f)(torch.arange(210.0))


@runs_uncompiled("a copy whose elements overlap")
def test_scatter_into_overlapping_windows(compile):
    return compile(lambda x: x.unfold(1, 2, 1).select_scatter(torch.ones(3, 2), 0, 1))(torch.arange(8.0).view(2, 4))


@conformance
def test_the_stride_of_a_single_batch_or_pixel_decides_later_layouts(compile):
    """Convolutions and upsampling take a tensor for channels-last by all of its strides."""

    def f(image, weight, features):
        batch = image.permute(2, 0, 1)[None] / 255
        pooled = F.adaptive_avg_pool2d(features, 1).relu()
        return F.conv2d(batch, weight), F.dropout(F.interpolate(batch, scale_factor=2.0)), F.interpolate(pooled, (4, 4))

    features = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    return compile(f)(torch.randn(4, 4, 3), torch.randn(5, 3, 1, 1), features)


@conformance
def test_operators_whose_fake_results_ignore_channels_last(compile):
    def f(x):
        return x.roll((1, -2), (2, 3)) + 1, x.roll(4, 3), torch.fft.fftshift(x), torch.isin(x, x[0, 0]), F.rrelu(x)

    x = torch.randn(2, 3, 5, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    results = compile(f)(x)
    return results, torch.autograd.grad(results[0].square().sum(), x)[0].contiguous()


@conformance
def test_a_foreach_copy_into_a_scatters_result_keeps_its_offset(compile):
    def f(x, y):
        result = y.slice_scatter(y[:, :-1], 1, 1)
        torch._foreach_copy_([x, result], [x, y])
        return result

    return compile(f)(ramp(4, 4), ramp(28)[4:].view(4, 6)[:, 1:-1])


@conformance
def test_index_of_a_permuted_tensor(compile):
    """Eager orders the result's dimensions as its iterator does, which the fake kernel only approximates."""
    return compile(lambda x, rows: x.diagonal(-1)[None][:, rows])(ramp(3, 4, 6), torch.tensor([1, 2, 1]))
