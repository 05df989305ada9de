"""Why decomposition comes after the cut: the same decomposition, applied before it, gives wrong results."""

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils.checkpoint import checkpoint

from mutsafe_backend import MutationError
from mutsafe_backend.frontend.partition import cut
from mutsafe_backend.frontend.passes.mutation_check import check_mutations
from tests.support import assert_matches_eager, difference, ramp

aten = torch.ops.aten


def index_put(x, indices, values, accumulate=False):
    return aten.index_put_(x.clone(), indices, values, accumulate)


def put_beside_a_clone(w, rows, extra):
    return w.clone() * w.index_put((rows,), extra)


def two_puts(w, rows, extra):
    return w.index_put((rows,), extra).sin() + w.index_put((rows - 1,), extra).cos()


def accumulating_put(w, rows, extra):
    return (w * 0.1).index_put((rows,), extra, accumulate=True).sin().cos()


def checkpointed_put(w, rows, extra):
    return checkpoint(accumulating_put, w, rows, extra, use_reentrant=False)


def train(f):
    w, extra = (ramp(5, 3) / 9).requires_grad_(), (ramp(2, 3) / 7).requires_grad_()
    out = f(w, torch.tensor([4, 1]), extra)
    return {"output": out, "gradients": torch.autograd.grad(out.sum(), (w, extra))}


@pytest.mark.parametrize("program", [put_beside_a_clone, two_puts, accumulating_put, checkpointed_put])
def test_mutating_decomposition_after_the_cut_trains_like_eager(program, target):
    traces = []

    def counted(*args):
        traces.append(args)
        return index_put(*args)

    table = {aten.index_put.default: counted}
    assert_matches_eager(lambda compile: train(compile(program)), target=target, decompositions=table)
    assert traces


def test_min_cut_solves_the_undecomposed_graph(compile, monkeypatch):
    events, solve = [], cut.min_cut

    def spy(joint, *args, **kwargs):
        events.append({node.target for node in joint.graph.nodes})
        return solve(joint, *args, **kwargs)

    def silu(x):
        events.append("decomposed")
        return x * x.sigmoid()

    def f(w, rows, extra):
        return torch.nn.functional.silu(w.index_put((rows,), extra)).softmax(1).tril()

    monkeypatch.setattr(cut, "min_cut", spy)
    train(compile(f, options={"decompositions": {aten.silu: silu, aten.index_put.default: index_put}}))
    solved = events[0]
    assert {aten.index_put.default, aten.silu.default, aten._softmax.default, aten.tril.default} <= solved
    assert aten.index_put_.default not in solved
    assert events[-1] == "decomposed"


def stock_backend(partition=min_cut_rematerialization_partition, **settings):
    return aot_autograd(
        fw_compiler=lambda module, _: make_boxed_func(module.forward), partition_fn=partition, **settings
    )


def decompose_in_place(joint, *, readers_use):
    """Turn each `index_put` into a clone and an `index_put_`. Its readers get the "write" or the "clone"."""
    for put in joint.graph.find_nodes(op="call_function", target=aten.index_put.default):
        with joint.graph.inserting_before(put):
            clone = joint.graph.call_function(aten.clone.default, put.args[:1])
        clone.meta.update(put.meta)
        if readers_use == "clone":
            put.replace_all_uses_with(clone)
        put.target = aten.index_put_.default
        put.update_arg(0, clone)
    joint.recompile()


@pytest.mark.parametrize(
    ("program", "readers_use", "spoiled"),
    [
        # The two clones are merged as common subexpressions, so the write reaches the user's.
        (put_beside_a_clone, "write", "output"),
        # Backward recomputes the clones but not the writes to them, which no edge of the graph leads to.
        (two_puts, "clone", "gradients"),
        (checkpointed_put, "clone", "gradients"),
    ],
)
def test_same_decomposition_before_the_cut_is_silently_wrong(program, readers_use, spoiled):
    def partition(joint, inputs, **settings):
        decompose_in_place(joint, readers_use=readers_use)
        return min_cut_rematerialization_partition(joint, inputs, **settings)

    expected = train(program)
    assert difference(expected, train(torch.compile(program, backend=stock_backend()))) is None
    torch.compiler.reset()
    actual = train(torch.compile(program, backend=stock_backend(partition)))
    assert "not close" in difference(expected[spoiled], actual[spoiled])


def test_mutation_check_stops_the_wrong_order():
    def partition(joint, inputs, **settings):
        decompose_in_place(joint, readers_use="write")
        check_mutations(joint, stage="joint graph")

    with pytest.raises(BackendCompilerFailed, match=r"index_put_.*joint graph.*w\.clone\(\) \* w\.index_put") as caught:
        train(torch.compile(put_beside_a_clone, backend=stock_backend(partition)))
    assert isinstance(caught.value.inner_exception, MutationError)


def test_aot_autograd_itself_refuses_a_mutating_decomposition():
    backend = stock_backend(decompositions={aten.index_put.default: index_put})
    with pytest.raises(BackendCompilerFailed, match="AssertionError"):
        train(torch.compile(two_puts, backend=backend))
