"""Stage 5: which writes a graph may hold, and what is said about the others."""

import pytest
import torch

from mutsafe_backend import MutationError
from mutsafe_backend.frontend.passes.mutation_check import check_mutations, updated_inputs
from mutsafe_backend.frontend.source import source_line
from tests.support.graphs import calls, traced

aten = torch.ops.aten

STACK_TRACE = f"""\
  File "train.py", line 3, in step
    return model(x)
  File "model.py", line 12, in forward
    h = self.act(h)
  File "{torch.nn.modules.activation.__file__}", line 144, in forward
    return F.relu(input, inplace=self.inplace)
"""


@torch.library.custom_op("test_mutations::record", mutates_args=["log"])
def record(terms: list[torch.Tensor], log: torch.Tensor | None) -> None:
    if log is not None:
        log.add_(sum(terms))


def graph_of(fn):
    return traced(fn, torch.randn(3, 2), torch.randn(3, 2))


def test_updates_of_inputs_are_allowed_and_listed():
    module = graph_of(lambda x, y: y.copy_(x + y))
    assert updated_inputs(module) == {1}
    check_mutations(module, stage="joint graph", updates=frozenset({1}))


@pytest.mark.parametrize(
    ("fn", "complaint"),
    [
        (lambda x, y: x.add_(y), "aten.add_.Tensor writes its argument 'self'"),
        (lambda x, y: (x + 1).copy_(y), "aten.copy_.default"),
        (lambda x, y: x[0].copy_(y[0]), "aten.copy_.default"),
        (lambda x, y: torch.add(x, 1, out=y), "'out'"),
        (lambda x, y: torch._foreach_neg_([x, y]), "_foreach_neg_"),
        (lambda x, y: record([x, x], y), "record.default writes its argument 'log'"),
        (lambda x, y: aten.native_batch_norm(x, None, None, y[0], y[1], True, 0.1, 1e-5), "'running_mean'"),
    ],
)
def test_any_other_write_is_named(fn, complaint):
    with pytest.raises(MutationError, match=complaint):
        check_mutations(graph_of(fn), stage="joint graph")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: record([x, y], None),
        lambda x, y: aten.native_batch_norm(x, None, None, y[0], y[1], False, 0.1, 1e-5),
    ],
)
def test_call_that_writes_nothing_is_pure(fn):
    check_mutations(graph_of(fn), stage="joint graph")


def test_error_gives_operator_stage_and_line():
    module = graph_of(lambda x, y: (x + y).relu_())
    calls(module)[-1].meta["stack_trace"] = STACK_TRACE
    with pytest.raises(MutationError, match=r"aten.relu_.default .* forward graph.* model.py:12: h = self.act\(h\)$"):
        check_mutations(module, stage="forward graph")


def test_lost_update_is_noticed():
    module = graph_of(lambda x, y: (y.copy_(x + y), x * 2)[1])
    updates = updated_inputs(module)
    module.graph.erase_node(*module.graph.find_nodes(op="call_function", target=aten.copy_.default))
    with pytest.raises(MutationError, match=r"forward graph has lost .* input 1"):
        check_mutations(module, stage="forward graph", updates=updates)


def test_write_in_a_subgraph_is_noticed():
    module = graph_of(lambda x, y: torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (y,)))
    check_mutations(module, stage="joint graph")
    calls(module.false_graph_0)[0].target = aten.cos_.default
    with pytest.raises(MutationError, match=r"aten.cos_.default .* subgraph false_graph_0 of the joint graph"):
        check_mutations(module, stage="joint graph")


@pytest.mark.parametrize(
    ("stack_trace", "line"),
    [
        (STACK_TRACE, "model.py:12: h = self.act(h)"),
        (STACK_TRACE.split("h = self.act(h)\n")[1], "activation.py:144: return F.relu(input, inplace=self.inplace)"),
        ('  File "a.py", line 1, in f\n  File "<stdin>", line 2, in g\n', "<stdin>:2"),
        (None, "an unknown line"),
    ],
)
def test_source_line_prefers_the_users_innermost_frame(stack_trace, line):
    (node,) = calls(graph_of(torch.add))
    node.meta["stack_trace"] = stack_trace
    assert source_line(node).endswith(line)
