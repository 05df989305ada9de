"""Mistakes that Dynamo makes before it calls a backend, and that a backend can still put right."""

from collections.abc import Iterator

from torch._dynamo.guards import GuardBuilder
from torch._guards import TracingContext
from torch.autograd import Function
from torch.fx import Node

from .calls import call_name

_HOOKS = ("._forward_pre_hooks", "._forward_hooks", "._backward_pre_hooks", "._backward_hooks")


def guard_absent_hooks() -> None:
    """Have the frame compiled again if a module gains a hook. By default Dynamo drops the guards that would notice."""
    if context := TracingContext.try_get():
        guards = context.guards_context.dynamo_guards
        for guard in list(guards):
            if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT and guard.name.endswith(_HOOKS):
                guards.add(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH), collect_debug_stack=False)


def makes_dual_tensor(node: Node) -> bool:
    return call_name(node) == "_make_dual"


def function_with_ignored_jvp() -> str | None:
    """The name of an autograd function with a `jvp` of its own, whose forward Dynamo has inlined in this frame."""
    context = TracingContext.try_get()
    traced = set(context.traced_code if context else ())
    functions = (each for each in _subclasses(Function) if each.jvp is not Function.jvp)
    return next((each.__name__ for each in functions if getattr(each.forward, "__code__", None) in traced), None)


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
