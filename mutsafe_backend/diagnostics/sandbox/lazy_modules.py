"""Gives lazy modules their parameters before a call is compared or explained."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from ...compat.lazy_modules import awaits_first_call, initialize
from .isolation import sandbox
from .observation import observe
from .reachable import modules_in
from .user_call import UserCall, eagerly


@contextlib.contextmanager
def initialized(call: UserCall) -> Iterator[Mapping[str, Any]]:
    """Yields the call's inputs, with the lazy modules that it uses initialized until the block ends.

    Left to themselves they would draw their weights in each run: eagerly in the program's order, but compiled
    while Dynamo traces.
    """
    lazy = list(filter(awaits_first_call, modules_in(call.inputs)))
    if not lazy:
        yield call.inputs
        return
    first_calls: dict[Module, tuple[Any, Any]] = {}

    def note(module: Module, args: Any, kwargs: Any) -> None:
        first_calls.setdefault(module, (args, kwargs))

    def dry_run(*inputs: Any) -> None:
        for module in lazy:  # The sandbox takes these hooks off again.
            module.register_forward_pre_hook(note, with_kwargs=True)
        call.through(eagerly)(*inputs)

    if error := observe(dry_run, call.inputs, order=0).error:
        raise error
    with sandbox(call.inputs) as box:
        for module, arguments in first_calls.items():
            initialize(module, *arguments)
        yield box.roots
