"""What an entry of the table of quirks consists of."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

import torch

from ..compat.operators import Operator


class Remedy(Enum):
    """What is done about a quirk, and how the stage calls its `fix`. `named` has a call's arguments by name."""

    # On Dynamo's graph, where calls go by their Python names.
    RUN_IN_PYTHON = auto()  # fix(node) gives a reason to skip the whole frame, or None.
    REWRITE_GRAPH = auto()  # fix(module) edits a graph that has such a call.
    REFUSE_CALL = auto()  # fix(node) gives a reason to run the rewritten graph uncompiled, or None.
    # While AOTAutograd traces.
    PYTHON_KERNELS = auto()  # fix(operator) gives the Python dispatcher's kernels for the operator.
    REFUSE_OPERATOR = auto()  # fix(operator, named) gives a reason to run uncompiled, or None.
    META_FIXUP = auto()  # fix(operator, named) is traced in place of the call, unless it gives NotImplemented.
    EAGER_DTYPE = auto()  # fix(operator, args, kwargs) gives the dtype of eager's result, or None.
    EAGER_STRIDES = auto()  # fix(operator, args, kwargs, results) gives the results with eager's strides.
    SAFE_VIEW = auto()  # fix(operator) is the same view under a schema that declares the alias.
    SCATTER_BY_ADDRESS = auto()  # A write through the view reaches the base by `as_strided_scatter`.
    RUN_ON_COPIES = auto()  # The operator is made functional as a custom operator is.
    BUMP_VERSIONS = auto()  # The trace bumps the version counters of what the operator writes.
    REWRITE_BODY = auto()  # fix(body) replaces the body of a higher-order operator.
    REFUSE_ERROR = auto()  # The "operators" are words in an error from backward, and fix is the reason to refuse.
    # After the trace.
    SUBSTITUTE = auto()  # fix(*args) is traced where a decomposition calls the operator.
    UNDECLARED_WRITES = auto()  # fix(named) gives the names of the arguments that the call writes.
    UNDECLARED_ALIAS = auto()  # The result counts as an alias of the arguments.
    LEAVE_TO_ATEN = auto()  # If fix(node), the call is neither decomposed nor lowered.
    ROUND_STATISTICS = auto()  # The lowering rule rounds a norm's statistics before it uses them.


@dataclass(frozen=True, eq=False)
class Quirk:
    """One misbehaviour of torch. `name` is also that of its probe in tests/quirks/probes.py."""

    name: str
    operators: Collection[Any] | Callable[[Operator], bool]  # Overloads, packets and names, or a test of the schema.
    remedy: Remedy
    fix: Any = None
    device: Literal["cpu", "cuda"] | None = None  # The only device on which it holds.
    before: str | None = None  # The first version of torch that is known not to have it.

    @property
    def is_in_this_torch(self) -> bool:
        return self.before is None or torch.__version__ < self.before

    @property
    def listed(self) -> Collection[Any]:
        return () if callable(self.operators) else self.operators

    def covers(self, target: Any) -> bool:
        """Whether the entry lists `target`, which is a node's target or the name of a call in Dynamo's graph."""
        if callable(self.operators):
            return isinstance(target, Operator) and target.namespace == "aten" and self.operators(target)
        if isinstance(target, str):
            return any(getattr(each, "__name__", each).partition(".")[0] == target for each in self.operators)
        return isinstance(target, Operator) and (target in self.operators or target.overloadpacket in self.operators)
