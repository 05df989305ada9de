"""Dynamo's private state while it calls a backend, and how its graphs record grad modes and streams."""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn, TypeVar

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.exc import SkipFrame, TorchDynamoException
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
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


@contextlib.contextmanager
def without_float_restarts(mode: FakeTensorMode) -> Iterator[None]:
    """Stop AOTAutograd from asking Dynamo to trace again because a graph does not use one of the frame's floats."""
    before = TensorifyState.force_specializations
    TensorifyState.force_specializations = set(map(str, mode.shape_env.var_to_range if mode.shape_env else ()))
    try:
        yield
    finally:
        TensorifyState.force_specializations = before


def is_python_float(placeholder: Node) -> bool:
    """Whether an input is the tensor in which Dynamo passes a Python float that changes between calls."""
    argument = placeholder.meta.get("grapharg")
    return bool(argument and argument.pass_arg_as_tensor and not argument.is_tensor)
