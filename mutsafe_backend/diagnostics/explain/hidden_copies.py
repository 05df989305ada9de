"""The copies that a plan does not call copies: stores that only move elements, and calls that copy an operand."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from ...compat.higher_order import cloned_arguments
from ...compat.operators import Operator, overloads_of
from ...compat.schemas import aten, by_name, written_parameters
from ...cudagraphs.obstacles import callee
from ...ir.expr import Load
from ...ir.index import hint
from ...ir.program import Call, Named, flatten
from ...ir.statements import Define, Store
from ...ir.traversal import lookups_in
from ...ir.values import Value, View
from ...runtime.names import resolve

# The operators whose whole work is a copy, each with the parameter that it reads.
_COPIES = {"clone": "self", "_to_copy": "self", "lift_fresh_copy": "self", "copy": "src", "copy_": "src"}
# The names of those that return their first operand with some elements changed.
_EDITS = re.compile(r"(_unsafe_)?index_(put|copy|add|fill|reduce)|put|scatter(_add|_reduce)?|\w+_scatter")
_FACTORS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}


def moved_by(store: Store) -> Value | None:
    """The value whose elements a store copies as they are, if it does nothing else. A gather is more than that."""
    body = store.body
    return body.value if isinstance(store, Define) and isinstance(body, Load) and not lookups_in(body.address) else None


def copied_by(call: Call) -> list[tuple[View, str]]:
    """Each operand that a library call copies in full, with the reason."""
    function = callee(call)
    if not isinstance(function, Operator):
        args = [resolve(arg.name) if isinstance(arg, Named) else arg for arg in call.args]
        cloned = cloned_arguments(function, args, call.kwargs)
        return _views(cloned, "the call could not write in place, so it runs on a clone")
    if function.namespace != "aten":
        return []
    name, arguments = function.overloadpacket.__name__, by_name(function, call.args, call.kwargs)
    if name in _COPIES:
        return _views([arguments[_COPIES[name]]], f"ATen makes the copy: {call.reason}")
    if name in _FACTORS:
        strided = [arguments[each] for each in _FACTORS[name] if _lacks_unit_stride(arguments[each])]
        return _views(strided, "neither its rows nor its columns are contiguous, so ATen copies it for BLAS")
    parameters = _cloned_parameters(function)
    cloned = [argument for parameter, argument in arguments.items() if parameter in parameters]
    return _views(cloned, f"ATen's {name} clones it, and writes to the clone")


def _cloned_parameters(operator: Operator) -> set[str]:
    """The parameters that a functional operator clones, since its in-place form would write them."""
    name = operator.overloadpacket.__name__
    if _EDITS.fullmatch(name):
        return {"self"}
    # Torch generates a functional form from the one that writes.
    writer = getattr(aten, name.removesuffix("_functional") if name.endswith("_functional") else f"{name}_", None)
    if torch.Tag.generated not in operator.tags:
        return set()
    return {each for overload in overloads_of(writer) for each in written_parameters(overload)}


def _lacks_unit_stride(matrix: object) -> bool:
    if not isinstance(matrix, View):
        return False
    return all(
        hint(size) > 1 and hint(stride) != 1 for size, stride in zip(matrix.sizes[-2:], matrix.layout.strides[-2:])
    )


def _views(arguments: Sequence[Any], reason: str) -> list[tuple[View, str]]:
    return [(item, reason) for item in flatten(arguments) if isinstance(item, View)]
