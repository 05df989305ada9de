"""Lets a backend decide which calls of `torch.autograd.grad` Dynamo traces into the graph."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import config, symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import LazyVariableTracker, TensorVariable, TorchInGraphFunctionVariable, VariableTracker
from torch.fx import GraphModule, Node


class GradCall:
    """A call of `torch.autograd.grad` that Dynamo has come to."""

    def __init__(self, tx: Any, arguments: dict[str, Any]) -> None:
        def constant(name: str) -> Any:
            value = self.arguments.get(name)
            return value and (value.as_python_constant() if value.is_python_constant() else None)

        def nodes(name: str) -> list[Node] | None:
            value = self.arguments[name]
            if not isinstance(value, TensorVariable):  # It may be an iterator, such as `model.parameters()`.
                value = VariableTracker.build(tx, tuple).call_function(tx, [value], {})
                value = self.arguments[name] = LazyVariableTracker.realize_all(value)
            items = [value] if isinstance(value, TensorVariable) else value.items
            are_tensors = all(isinstance(each, TensorVariable) for each in items)
            return [each.as_proxy().node for each in items] if are_tensors else None

        self.arguments = LazyVariableTracker.realize_all(arguments)  # A tensor becomes an input only by this.
        self.creates_graph = constant("create_graph") is True
        self.is_batched = "is_grads_batched" in arguments and constant("is_grads_batched") is not False
        # What it differentiates, and by what. None stands for anything but tensors.
        self.roots, self.targets = nodes("outputs"), nodes("inputs")
        output = tx.output
        self.has_hooks = bool(output.side_effects.tensor_hooks)  # Dynamo sets those on inputs after the graph has run.
        # The graph so far, with its nested bodies.
        bodies = [each.graph for each in output.nn_modules.values() if isinstance(each, GraphModule)]
        self.nodes: list[Node] = [node for graph in (output.graph, *bodies) for node in graph.nodes]
        # The graph's inputs, each with its value in the present call.
        self.inputs: dict[Node, Any] = {
            node: node.meta["grapharg"].example for node in output.graph.find_nodes(op="placeholder")
        }

    def guard_inputs(self, expected: Sequence[tuple[Node, str, Any]]) -> bool:
        """If these inputs have attributes with these values, guard on that and return True."""
        sources = [node.meta["grapharg"].source for node, _, _ in expected]
        if not all(sources) or any(getattr(self.inputs[node], name) is not value for node, name, value in expected):
            return False
        for source, (_, name, _) in zip(sources, expected):
            install_guard(AttrSource(source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
        return True


def frame_notes() -> list[Any]:
    """A list that lasts while Dynamo compiles one frame, although a graph break makes it start again."""
    tx = getattr(symbolic_convert.tls, "current_tx", None)
    return vars(tx.speculation_log).setdefault("mutsafe_notes", []) if tx else []


def trace_autograd_grad(backend: Callable[..., Any], may_trace: Callable[[GradCall], bool]) -> None:
    """Turn on `trace_autograd_ops` for the calls that `may_trace` accepts, in frames that go to this backend.

    A backend cannot ask for that: `torch.compile` does not pass its `backend_ctx_ctor` on.
    """
    handlers = TorchInGraphFunctionVariable._get_handlers()
    stock, signature = handlers[torch.autograd.grad], inspect.signature(torch.autograd.grad)

    def accepted(tx: Any, args: Any, kwargs: Any) -> GradCall | None:
        compiler = getattr(tx.output.compiler_fn, "_torchdynamo_orig_backend", tx.output.compiler_fn)
        if getattr(compiler, "compiler_fn", None) is not backend or not tx.output.is_root_tracer():
            return None
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None
        return call if may_trace(call := GradCall(tx, dict(arguments))) else None

    def handle(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if config.trace_autograd_ops or not (call := accepted(tx, args, kwargs)):
            return stock(self, tx, *args, **kwargs)
        # Dynamo refuses a positional argument if any input in its history is no leaf, which `may_trace` knows better.
        # The graph is retained because AOTAutograd differentiates every result.
        with config.patch(trace_autograd_ops=True):
            return stock(self, tx, **call.arguments | {"retain_graph": VariableTracker.build(tx, True)})

    handlers[torch.autograd.grad] = handle
