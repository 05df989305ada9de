"""The operators of PyTorch's OpInfo database, and their samples."""

import functools
import random
import warnings
from dataclasses import dataclass

import numpy
import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._python_dispatch import TorchDispatchMode

from mutsafe_backend.frontend.decompose.stock import STOCK
from mutsafe_backend.lowering.table import COMPLEX_RULES, RULES
from mutsafe_backend.lowering.use_analysis import VIEW_SCATTERS

_TYPE_NAMES = ("float32", "float64", "bfloat16", "float16", "int64", "bool", "complex64")
DTYPES = {name: getattr(torch, name) for name in _TYPE_NAMES}
_FOREACH = [
    entry
    for kind in ("unary", "binary", "pointwise", "reduce", "other")
    for entry in getattr(opinfo, f"foreach_{kind}_op_db")
]
OPERATORS = {entry.full_name: entry for entry in (*opinfo.op_db, *_FOREACH)}

# The database reseeds inside each random operator, which breaks the graph. Whole programs are seeded instead.
opinfo.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)


@dataclass(frozen=True)
class Sample:
    name: str
    args: tuple
    kwargs: dict


def samples_of(entry, dtype, seed, *, requires_grad=False):
    for generator in (torch.manual_seed, random.seed, numpy.random.seed):
        generator(seed)
    keywords = {"num_input_tensors": [2]} if entry.name.startswith("_foreach") else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = entry.sample_inputs_func(entry, "cpu", dtype, requires_grad, **keywords)
        return [Sample(str(n), (each.input, *each.args), each.kwargs) for n, each in enumerate(found)]


def operand_count(entry):
    """How many tensors an elementwise operator takes, or None for any other operator."""
    if isinstance(entry, opinfo.BinaryUfuncInfo):
        return 2
    return 1 if isinstance(entry, opinfo.UnaryUfuncInfo) else None


class Reach(TorchDispatchMode):
    """Notes, for each ATen operator that computes something, whether mutsafe has its own way to compute it."""

    def __init__(self):
        super().__init__()
        self.lowered = []

    def watching(self, function):
        def watched(*args):
            with self:
                return function(*args)

        return watched

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.lowered.append(operator.overloadpacket.__name__.removesuffix("_") in _lowered_names())
        return operator(*args, **(kwargs or {}))


@functools.cache
def _lowered_names():
    names = {
        operator.overloadpacket.__name__.removesuffix("_")
        for operator in (*RULES, *COMPLEX_RULES, *STOCK, *VIEW_SCATTERS)
    }
    return names | {"native_batch_norm"}  # It is traced under other names.
