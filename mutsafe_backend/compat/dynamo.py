"""Dynamo's private state while it calls a backend, and how its graphs record grad modes and streams."""

import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NoReturn, TypeVar

import torch
from torch._dynamo import config
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.exc import SkipFrame, TorchDynamoException
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import BaseListVariable, TensorVariable, TorchInGraphFunctionVariable
from torch._guards import TracingContext
from torch.autograd import grad_mode
from torch.fx import Node

_Function = TypeVar("_Function", bound=Callable[..., Any])

set_grad_enabled = torch._C._set_grad_enabled
enter_inference_mode, exit_inference_mode = grad_mode._enter_inference_mode, grad_mode._exit_inference_mode

# Dynamo's own signals, such as the one to trace the frame again, which must reach it.
DynamoSignal = TorchDynamoException


def traced_code() -> set[CodeType]:
    """The functions that Dynamo has traced or inlined for this frame."""
    context = TracingContext.try_get()
    return set(context.traced_code if context else ())


def guard_empty_hooks(attributes: tuple[str, ...]) -> None:
    """Add a guard on the length of each empty dict of hooks that the frame has read under one of these names."""
    if context := TracingContext.try_get():
        guards = context.guards_context.dynamo_guards
        for guard in list(guards):
            if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT and guard.name.endswith(attributes):
                guards.add(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH), collect_debug_stack=False)


def guard_dual_level() -> None:
    """Have the frame compiled again if it is called at another level of forward mode."""
    if context := TracingContext.try_get():
        guard = GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL)
        context.guards_context.dynamo_guards.add(guard, collect_debug_stack=False)


def is_on_another_stream(node: Node) -> bool:
    """Whether the node was traced under `with stream:`, a note that the graph ignores when it runs."""
    return node.meta.get("custom", {}).get("stream") is not None


def synchronises(node: Node) -> bool:
    packet = getattr(node.target, "overloadpacket", node.target)
    return getattr(packet, "_qualified_op_name", "").startswith("streams::")


def run_frame_in_python(reason: str) -> NoReturn:
    raise SkipFrame(reason)


def never_traced(function: _Function) -> _Function:
    """Hide a function and its callees from Dynamo, at no cost for a call. A compiled function may run autograd."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


class GradCall:
    """A call of `torch.autograd.grad` that Dynamo has come to."""

    def __init__(self, output: Any, arguments: dict[str, Any]) -> None:
        def constant(name: str) -> Any:
            value = arguments.get(name)
            return value and (value.as_python_constant() if value.is_python_constant() else None)

        self.creates_graph = constant("create_graph") is True
        self.is_batched = "is_grads_batched" in arguments and constant("is_grads_batched") is not False
        inputs = arguments["inputs"].realize()
        items = [each.realize() for each in inputs.items] if isinstance(inputs, BaseListVariable) else [inputs]
        are_tensors = all(isinstance(each, TensorVariable) for each in items)
        # The tensors that it differentiates by.
        self.targets: list[Node] | None = [each.as_proxy().node for each in items] if are_tensors else None
        self.has_hooks = bool(output.side_effects.tensor_hooks)  # Dynamo sets those on inputs after the graph has run.
        # The graph so far, with its nested bodies.
        bodies = [each.graph for each in output.nn_modules.values() if isinstance(each, torch.fx.GraphModule)]
        self.nodes: list[Node] = [node for graph in (output.graph, *bodies) for node in graph.nodes]
        self._inputs = output.graph.find_nodes(op="placeholder")

    def guard_inputs(self, expected: Sequence[tuple[Node, str, Any]]) -> bool:
        """If these inputs have attributes with these values, guard on that and return True."""
        inputs = [(node.meta.get("grapharg"), name, value) for node, name, value in expected if node in self._inputs]
        if not all(each and each.source and getattr(each.example, name) is value for each, name, value in inputs):
            return False
        for each, name, _ in inputs:
            install_guard(AttrSource(each.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
        return True


def trace_autograd_grad(backend: Callable[..., Any], may_trace: Callable[[GradCall], bool]) -> None:
    """Turn on `trace_autograd_ops` for the calls that `may_trace` accepts, in frames that go to this backend.

    A backend cannot ask for that: `torch.compile` does not pass its `backend_ctx_ctor` on.
    """
    handlers = TorchInGraphFunctionVariable._get_handlers()
    stock, signature = handlers[torch.autograd.grad], inspect.signature(torch.autograd.grad)

    def is_wanted(output: Any, args: Any, kwargs: Any) -> bool:
        compiler = getattr(output.compiler_fn, "_torchdynamo_orig_backend", output.compiler_fn)
        if getattr(compiler, "compiler_fn", None) is not backend or not output.is_root_tracer():
            return False
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return False
        return may_trace(GradCall(output, arguments))

    def handle(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        with config.patch(trace_autograd_ops=config.trace_autograd_ops or is_wanted(tx.output, args, kwargs)):
            return stock(self, tx, *args, **kwargs)

    handlers[torch.autograd.grad] = handle
