"""One kernel, and how it is launched for the sizes and addresses of a call."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir.index import Index
from ...ir.kernel import Kernel
from ...runtime.triton_devices import Device, Variant, device_for
from ...schedule.gpu import blocks as heuristic
from ...schedule.gpu import schedule_for_gpu
from ...schedule.gpu.blocks import VECTOR_BYTES, Blocks
from ...schedule.gpu.nest import MatrixNest, fold_axes
from ...schedule.gpu.strategy import Strategy
from ...schedule.offsets import Shared
from ...schedule.rewriting import Trace
from .printer import Source, print_kernel
from .signature import Signature, evaluated_indices
from .sizes import Sizes, evaluate, peak

_INT32_LIMIT = (1 << 31) - (1 << 21)  # Leaves room for the lanes of a block that lie beyond the end.


class Geometry(NamedTuple):
    """All of a launch but its pointers and scalars."""

    variant: Variant
    programs: int
    integers: tuple[int, ...]


class TritonKernel:
    """A kernel, with a text for each strategy that its calls have needed."""

    def __init__(self, kernel: Kernel, shared: Shared, device: Device, trace: Trace | None) -> None:
        # The kernel is given bare addresses, so nothing later would notice one on another device.
        assert all(value.device == kernel.device for value in kernel.values), kernel.name
        assert not kernel.delayed, kernel.name  # A GPU's programs run in no order.
        self.kernel, self._shared, self.device = kernel, shared, device
        self.nest, self._offsets, self._trace = fold_axes(shared.kernel), shared.offsets, trace
        self.signature = Signature(self.nest)
        self.arity = kernel.arity
        # Folding simplifies, which may drop or reorder what the kernel is given.
        self.tensors = [kernel.values.index(value) for value in self.signature.pointers]
        self.symbols = slice(len(kernel.values), len(kernel.values) + len(kernel.symbols))
        self._scalars = [self.symbols.stop + kernel.scalars.index(scalar) for scalar in self.signature.scalars]
        self._source = functools.cache(self._print)

    def __reduce__(self) -> tuple[Any, ...]:
        """Its schedule depends on each call, so only the kernel is stored. Triton caches the binaries itself."""
        return _on_its_device, (self.kernel, self._shared)

    def _print(self, strategy: Strategy) -> Source:
        return print_kernel(schedule_for_gpu(self.nest, strategy, self._trace), self.signature)

    @functools.cached_property
    def expected(self) -> Geometry:
        """The geometry for the sizes that the graph was traced with, and aligned tensors."""
        return self.geometry([symbol.hint for symbol in self.kernel.symbols], (), None)

    def geometry_for(self, args: Sequence[Any], blocks: Blocks | None = None) -> Geometry:
        """The geometry for the launcher's `args`."""
        misaligned = [n for n, position in enumerate(self.tensors) if args[position].data_ptr() % VECTOR_BYTES]
        return self.geometry(args[self.symbols], misaligned, blocks)

    def arguments(self, geometry: Geometry, args: Sequence[Any]) -> list[Any]:
        """What a launch takes, given something for each of the launcher's arguments."""
        return [*(args[n] for n in self.tensors), *geometry.integers, *(args[n] for n in self._scalars)]

    def extents(self, symbols: Sequence[int]) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        sizes, column = dict(zip(self.kernel.symbols, symbols)), self.nest.column
        return evaluate(self.nest.row.extent, sizes), evaluate(column.extent, sizes) if column else 1

    def geometry(self, symbols: Sequence[int], misaligned: Sequence[int], blocks: Blocks | None) -> Geometry:
        nest, signature = self.nest, self.signature
        sizes = dict(zip(self.kernel.symbols, symbols))
        sizes |= {symbol: evaluate(offset, sizes) for symbol, offset in self._offsets.items()}
        rows, columns = self.extents(symbols)
        blocks = blocks or self.blocks(rows, columns)
        down, across = -(-rows // (nest.run or blocks.rows)), -(-columns // blocks.columns)
        integers = tuple(evaluate(index, sizes) for index in signature.integers)
        source = self._source(Strategy.of(nest, rows, columns, blocks))
        index_type = "i32" if self._largest_index(sizes, rows, columns) < _INT32_LIMIT else "i64"
        variant = Variant(
            text=source.text,
            name=source.name,
            types=signature.types(index_type),
            divisors=(
                *(1 if n in misaligned else VECTOR_BYTES for n in range(len(signature.pointers))),
                *map(self._divisor, signature.integers, integers),
                *[1] * len(signature.scalars),
            ),
            constants=(0, index_type, blocks.rows, blocks.columns)[: 1 + len(signature.constants)],
            warps=blocks.warps,
            asserts=bool(self.kernel.checks),
        )
        matrices = evaluate(nest.batch.extent, sizes) if isinstance(nest, MatrixNest) else 1
        return Geometry(variant, matrices * down * across if nest.tiled else down, integers)

    def blocks(self, rows: int, columns: int) -> Blocks:
        choose = heuristic.for_interpreter if self.device.is_interpreter else heuristic.choose
        return choose(self.nest, rows, columns)

    def _largest_index(self, sizes: Sizes, rows: int, columns: int) -> int:
        nest = self.nest
        peaks = [rows + (nest.run or 0), columns, *(peak(index, sizes) for index in evaluated_indices(nest))]
        for partial in nest.kernel.partials:
            peaks.append((rows // (nest.run or 1) + 1) * peak(partial.result.layout.strides[0], sizes))
        return max(peaks)

    def _divisor(self, index: Index, integer: int) -> int:
        """The divisor of `integer` that Triton is told of. Each costs a compilation, so only useful ones are given."""
        if index in self._offsets and self.nest.row.extent == 1:
            return 1
        divisor = math.gcd(integer, heuristic.lanes(self.nest))
        return divisor if divisor >= 4 else 1


def _on_its_device(kernel: Kernel, shared: Shared) -> TritonKernel:
    return TritonKernel(kernel, shared, device_for(kernel.device), None)
