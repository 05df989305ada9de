"""Builds kernels by hand, over real tensors, and runs them."""

import torch

from mutsafe_backend.codegen.triton import emit
from mutsafe_backend.ir.expr import TRUE, Load
from mutsafe_backend.ir.index import Var
from mutsafe_backend.ir.kernel import Kernel
from mutsafe_backend.ir.layout import Layout
from mutsafe_backend.ir.statements import Check, Define, Partial, Update
from mutsafe_backend.ir.values import Origin, Value
from mutsafe_backend.runtime import triton_devices

ORIGINS = (Origin("test", ""),)


def loops(*extents):
    return tuple(Var(f"i{depth}", extent) for depth, extent in enumerate(extents))


def compile_for(architecture, variant):
    from benchmarks.triton_binaries import target_named

    return triton_devices.compile_for(target_named(architecture), variant)


class Bench:
    """Gives each tensor a value, so that a test can write a kernel in terms of tensors.

    An access takes coordinates, or an `address`. `device` is what the kernels are emitted for.
    """

    def __init__(self, device="cpu", *, is_stressed=False):
        self.device, self.is_stressed = torch.device(device), is_stressed
        self.tensors = {}

    def value(self, tensor):
        layout = Layout(tuple(tensor.shape), tensor.stride())
        value = Value(f"v{len(self.tensors)}", tensor.dtype, self.device, layout)
        self.tensors[value] = tensor
        return value

    def _locate(self, tensor, coordinates, address):
        value = self.value(tensor)
        return value, value.layout.address(coordinates) if address is None else address

    def load(self, tensor, *coordinates, address=None, mask=TRUE, dtype=None):
        return Load(*self._locate(tensor, coordinates, address), mask, dtype or tensor.dtype)

    def define(self, tensor, over, body, *, address=None):
        result, address = self._locate(tensor, over, address)
        return Define(loops=over, body=body, origins=ORIGINS, result=result, address=address)

    def update(self, tensor, over, address, body, **keywords):
        result = self.value(tensor)
        return Update(
            loops=over, body=body, origins=ORIGINS, result=result, address=address, destination=result, **keywords
        )

    def partial(self, tensor, rows, columns, body, combiner, run):
        result, address = self._locate(tensor, (0, *columns), None)
        keywords = {"result": result, "address": address, "over": rows, "combiner": combiner, "run": run}
        return Partial(loops=(*rows, *columns), body=body, origins=ORIGINS, **keywords)

    def check(self, over, body, message="index out of range"):
        return Check(loops=over, body=body, origins=ORIGINS, error="builtins.IndexError", message=message)

    def kernel(self, rows, columns, *statements):
        return Kernel(
            name="test", device=self.device, parallel_axes=rows, reduction_axes=columns, statements=statements
        )

    def arguments(self, kernel, given=None):
        """`given` has the values of symbols and scalars."""
        return [*(self.tensors[v] for v in kernel.values), *(given[key] for key in (*kernel.symbols, *kernel.scalars))]

    def run(self, rows, columns, *statements, given=None):
        kernel = self.kernel(rows, columns, *statements)
        (built,) = emit([[kernel]])
        return built.launch(*self.arguments(kernel, given))
