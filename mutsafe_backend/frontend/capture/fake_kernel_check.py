"""Gives up a compiled graph whose first call shows that an operator's fake kernel is wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ...compat.calls import call_name, example_of
from ...compat.pure_trace import tree_leaves
from ...compat.tensor_state import hint_of
from ...errors import WrongFakeKernel
from ..aot_graph import Function
from ..refusals import Unrepresentable
from ..source import source_line


def with_fake_kernel_check(
    compiled: Function, graph: GraphModule, uncompiled: Callable[[Unrepresentable], Function]
) -> Function:
    """Wrap `compiled` in that check. The graph must have no write or effect, since a failed call is made again."""
    function: Function

    def first_call(*arguments: Any) -> Sequence[Any]:
        nonlocal function
        generators = (torch.default_generator, *torch.cuda.default_generators)
        states = [generator.get_state() for generator in generators]
        try:
            results = compiled(*arguments)
        except WrongFakeKernel:
            for generator, state in zip(generators, states):
                generator.set_state(state)
            run = _CheckedRun(graph)
            results = run.run(*arguments)
            if run.refusal is None:
                raise  # Dynamo's graph is true to its trace, so the fault may be ours.
            function = uncompiled(run.refusal)
        else:
            function = compiled
        return results

    function = first_call
    return lambda *arguments: function(*arguments)


class _CheckedRun(Interpreter):
    """Runs Dynamo's graph, and notes the first call whose result is not as traced."""

    refusal: Unrepresentable | None = None

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if self.refusal is None and call_name(node):
            for fake, real in zip(tree_leaves(example_of(node)), tree_leaves(result)):
                if isinstance(fake, Tensor) and isinstance(real, Tensor) and not _agree(fake, real):
                    reason = f"the fake kernel of {call_name(node)} is wrong: it gives {_kind(fake)} for {_kind(real)}"
                    self.refusal = Unrepresentable(reason, source_line(node))
        return result


def _agree(fake: Tensor, real: Tensor) -> bool:
    if (fake.dtype, fake.device, fake.ndim) != (real.dtype, real.device, real.ndim):
        return False
    return fake.is_nested or all(hint_of(traced) in (None, size) for traced, size in zip(fake.shape, real.shape))


def _kind(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {tuple(map(hint_of, tensor.shape))} on {tensor.device}"
