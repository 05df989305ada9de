"""A write to part of a large tensor costs what that part costs."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from mutsafe_backend.diagnostics.record import recording
from tests.support import assert_same
from tests.support.plans import allocations, copies, kernels

SIDE = 2048  # A square of floats with this side takes 16 MB.


torch.library.define("small_writes::bump_", "(Tensor(a!) target, Tensor(b!)[] more, *, Tensor(c!)? optional) -> ()")


@torch.library.impl("small_writes::bump_", "CompositeExplicitAutograd")
def bump_(target, more, *, optional):
    for tensor in (target, *more, *([] if optional is None else [optional])):
        tensor.add_(1)


def slice_assignment(x, rows, values):
    x[5:8] = values.sin()


def select_assignment(x, rows, values):
    x[:, 7] = values[0] * 2


def diagonal_assignment(x, rows, values):
    x.diagonal().copy_(values[1] + 1)


def chain_of_views(x, rows, values):
    x.view(4, -1, x.shape[1])[2].t()[:, 1:4].mul_(values.t())


def view_with_an_inferred_size(x, rows, values):
    x.view(-1, 64)[3] = values[0, :64]


def layer_of_a_stacked_cache(x, rows, values):
    x.view(4, 8, -1, 64)[1, :, rows] = values[:, :64]


def view_with_a_kept_size(x, rows, values):
    x.view(-1, 16, x.shape[1])[1].index_copy_(0, rows, values)


def view_with_a_kept_and_an_inferred_size(x, rows, values):
    x.view(x.shape[0], -1, 64)[rows] = 1.0


def view_as_wider_elements(x, rows, values):
    x.view(torch.int64)[0] = 1


def view_as_narrower_elements(x, rows, values):
    x.view(torch.int16)[rows] = 1


def index_put(x, rows, values):
    x[rows] = values.cos()


def accumulating_index_put(x, rows, values):
    x.index_put_((rows // 8,), values, accumulate=True)


def index_put_through_views(x, rows, values):
    x[1:].t()[:, rows] = values.t() * 2


def index_copy(x, rows, values):
    x.index_copy_(1, rows, values.t() - 1)


def index_add(x, rows, values):
    x.index_add_(0, rows // 8, values * 3, alpha=2)


def scatter(x, rows, values):
    x.scatter_(0, rows[:, None].expand_as(values), values.abs())


def scatter_add(x, rows, values):
    x.scatter_add_(0, rows[:, None].expand_as(values) // 8, values)


def scatter_reduce(x, rows, values):
    x.scatter_reduce_(0, rows[:, None].expand_as(values) // 8, values, "amax")


def scatter_mean(x, rows, values):
    x[:9].scatter_reduce_(0, rows[:, None].expand_as(values) // 8, values, "mean")


def masked_fill_of_a_slice(x, rows, values):
    x[2:5].masked_fill_(values > 0, -1)


def masked_fill(x, rows, values):
    x.masked_fill_(values[0] > 2, -1)


def shift_within_a_row(x, rows, values):
    x[3, 1:] = x[3, :-1].clone()


def old_value_still_needed(x, rows, values):
    old = x[4].clone()
    x[4] = values[0]
    return old * x[4:6].sum(0)


def custom_operator_on_views(x, rows, values):
    torch.ops.small_writes.bump_(x[0], [x[1:3], x[3, ::2]], optional=x[4])


WRITES = [
    *(slice_assignment, select_assignment, diagonal_assignment, chain_of_views),
    *(view_with_an_inferred_size, layer_of_a_stacked_cache, view_with_a_kept_size),
    *(view_with_a_kept_and_an_inferred_size, view_as_wider_elements, view_as_narrower_elements),
    *(index_put, accumulating_index_put, index_put_through_views, index_copy, index_add),
    *(scatter, scatter_add, scatter_reduce, scatter_mean, masked_fill_of_a_slice, masked_fill),
    *(shift_within_a_row, old_value_still_needed, custom_operator_on_views),
]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("write", WRITES)
def test_a_small_write_allocates_under_one_percent(write, dynamic, compile):
    ours, others = torch.randn(SIDE, SIDE), (torch.tensor([9, 2, 12]), torch.randn(3, SIDE))
    theirs, compiled = ours.clone(), compile(write, dynamic=dynamic, fullgraph=True)
    with recording() as compilations:
        assert_same((write(theirs, *others), theirs), (compiled(ours, *others), ours))
    assert compilations
    assert sum(allocations(lambda: compiled(ours, *others))) < ours.nbytes / 100


@pytest.mark.parametrize("write", [view_with_an_inferred_size, layer_of_a_stacked_cache, view_with_a_kept_size])
def test_one_compilation_writes_through_a_reshape_of_any_size(write, compile):
    compiled, rows = compile(write, dynamic=True, fullgraph=True), torch.tensor([9, 2, 12])
    with recording() as compilations:
        for height, width in ((256, 128), (512, 192)):
            ours, values = torch.randn(height, width), torch.randn(3, width)
            theirs = ours.clone()
            assert_same((write(theirs, rows, values), theirs), (compiled(ours, rows, values), ours))
    assert len(compilations) == 1
    assert sum(allocations(lambda: compiled(ours, rows, values))) < ours.nbytes / 100


@pytest.mark.parametrize("foreach", [False, True])
def test_adamw_allocates_nothing_of_a_parameters_size(foreach, compile):
    weights = [torch.nn.Parameter(torch.randn(64, 48 + n)) for n in range(3)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    step = compile(torch.optim.AdamW(weights, foreach=foreach).step)
    with recording() as compilations:
        step()
    assert max(allocations(step), default=0) <= 8
    whole = [kernel for kernel in kernels(compilations) if kernel.parallel_axes]
    assert len(whole) == len(weights), "each tensor is read and written once"


def test_generate_never_copies_a_static_cache(compile):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, prompt = LlamaForCausalLM(LlamaConfig(vocab_size=50, pad_token_id=0, **sizes)).eval(), torch.tensor([[3, 9]])
    cache = StaticCache(config=model.config, max_cache_len=512)

    def generate():
        cache.reset()
        return model.generate(prompt, past_key_values=cache, max_new_tokens=3, min_new_tokens=3, disable_compile=True)

    expected = generate()
    model.forward = compile(model.forward, fullgraph=True)
    with recording() as compilations:
        assert_same(expected, generate())
    assert kernels(compilations) and not copies(compilations)
    assert max(allocations(generate)) < cache.layers[0].keys.nbytes
