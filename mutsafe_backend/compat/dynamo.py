"""Dynamo's private state while it calls a backend, and how its graphs record grad modes and streams."""

from types import CodeType
from typing import NoReturn

import torch
from torch._dynamo.exc import SkipFrame, TorchDynamoException
from torch._dynamo.guards import GuardBuilder
from torch._guards import TracingContext
from torch.autograd import grad_mode
from torch.fx import Node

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


def is_on_another_stream(node: Node) -> bool:
    """Whether the node was traced under `with stream:`, a note that the graph ignores when it runs."""
    return node.meta.get("custom", {}).get("stream") is not None


def synchronises(node: Node) -> bool:
    packet = getattr(node.target, "overloadpacket", node.target)
    return getattr(packet, "_qualified_op_name", "").startswith("streams::")


def run_frame_in_python(reason: str) -> NoReturn:
    raise SkipFrame(reason)
