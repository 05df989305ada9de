"""Matrix products. Those with few rows or tiny matrices are sums in the IR, and the others stay library calls."""

from typing import Any

import torch

from ...ir.arithmetic import floordiv, less, mod
from ...ir.expr import HALF_TYPES, TRUE, Expr, Load, Op, Product, apply, position
from ...ir.index import Index, Var, hint
from ...ir.layout import Layout, axes, loops_of
from ...ir.program import Returned
from ...ir.values import View
from ...quirks.kernel_probe import int4_block
from ..builder import Builder
from ..table import aten, require, rule

PRODUCT_TYPES = (torch.float32, *HALF_TYPES)
PRODUCT_DEVICES = {"cpu"}  # CUDA keeps cuBLAS until a GPU has timed the alternative, as `tests.gpu` does.
_SMALL_OPERAND = 1 << 17  # Elements that stay in the cache while the large operand streams past.
_TINY_SIDE, _TINY_MATRIX = 27, 81
_LIBRARY_PRODUCT = "only tiny products, and on a CPU those with few rows in float32 or half precision, are generated"


def _has_few_rows(b: Builder, rows: Index, columns: Index, depth: Index, step: Index, *operands: View) -> bool:
    """Whether a kernel beats the library. `step` is the large operand's stride along the sum.

    With few rows a product waits for memory, and a library's packing only adds to that. The shorter its sums, the
    sooner it waits for arithmetic instead.
    """
    dtype, terms = b.out.dtype, hint(depth)
    if b.device.type not in PRODUCT_DEVICES or dtype not in PRODUCT_TYPES or any(x.dtype != dtype for x in operands):
        return False
    most = 32 if terms >= 256 and step == 1 else 16 if terms >= 64 else 8 if terms >= 16 else 0
    # A later call may have many more rows. A kernel then keeps up in float32, but not in half precision.
    are_few = hint(rows) <= most if dtype == torch.float32 else less(rows, most + 1)
    return are_few and hint(rows * depth) <= _SMALL_OPERAND and hint(columns) >= max(hint(rows), 2)


def product(b: Builder, small: Expr, large: Expr, at: tuple[Index, ...], summed: Var) -> Expr:
    """The sum of `small * large` along `summed`, for the result's element `at`."""
    factors = (small.to(torch.float32), large.to(torch.float32))
    return b.stored(Product("add", (summed,), Op("mul", factors, torch.float32)), loops_of(at))


def _is_tiny(b: Builder, rows: Index, columns: Index, depth: Index, *operands: View) -> bool:
    """Whether one operand is a small matrix, or a batch of those, so that a product is work for each point."""
    sides = [size for size in (rows, columns) if isinstance(size, int)]
    if not sides or not isinstance(depth, int) or any(x.dtype != b.out.dtype for x in operands):
        return False
    is_small = 0 < depth <= _TINY_SIDE and min(sides) <= _TINY_SIDE and min(sides) * depth <= _TINY_MATRIX
    return is_small and b.out.dtype.is_floating_point


def _places(at: tuple[Index, ...], k: Index, right: View) -> tuple[tuple[Index, ...], ...]:
    """The coordinates in both operands of the factors of the result's element `at`."""
    return ((*at[:-1], k), (*at[:-2], k, at[-1])) if right.ndim > 1 else ((*at, k), (k,))


def _generated(b: Builder, left: View, right: View, *others: View) -> Expr | None:
    """The element of `left @ right`, if either has few rows. `right` may be a vector."""
    at, depth = axes(b.out.sizes), left.sizes[-1]
    rows, columns = left.sizes[-2], right.sizes[-1] if right.ndim > 1 else 1
    steps, operands = (left.layout.strides[-1], right.layout.strides[-min(right.ndim, 2)]), (left, right, *others)
    if _is_tiny(b, rows, columns, depth, *operands):
        (term,) = axes([depth], "k")
        first, second = (b.widened(x, place) for x, place in zip((left, right), _places(at, term, right)))
        return b.sum(first * second, loops_of(at), loops_of([term]))
    is_left_small = _has_few_rows(b, rows, columns, depth, steps[1], *operands)
    # A batch with narrow results is most likely attention with narrow heads, whose own pass looks for library calls.
    may_swap = left.ndim == 2 or less(columns, 5)
    if not is_left_small and not (may_swap and _has_few_rows(b, columns, rows, depth, steps[0], *operands)):
        return None
    k = Var("k", depth)
    elements = [b.load(operand, place) for operand, place in zip((left, right), _places(at, k, right))]
    small, large = elements if is_left_small else elements[::-1]
    return product(b, small, large, at, k)


@rule(aten.mm, aten.bmm, aten.mv, fusible=False)
def _mm(b: Builder, left: View, right: View) -> Expr | None:
    require(element := _generated(b, left, right), _LIBRARY_PRODUCT)
    return element


@rule(aten.dot)
def _dot(b: Builder, left: View, right: View) -> Expr:
    require(left.dtype == right.dtype and left.dtype.is_floating_point and left.sizes == right.sizes)
    at = axes(left.sizes)
    return b.sum(b.widened(left, at) * b.widened(right, at), (), loops_of(at))


@rule(aten.addmm, aten.baddbmm, fusible=False)
def _addmm(b: Builder, bias: View, left: View, right: View, *, beta: Any, alpha: Any) -> Expr:
    require(beta == alpha == 1, "`alpha` or `beta` is not 1")
    # The fake kernel broadcasts the product to a larger bias, for which eager raises.
    require(b.out.sizes == (*left.sizes[:-1], right.sizes[-1]))
    at = axes(b.out.sizes)
    if element := _generated(b, left, right, bias):
        return element + b.widened(bias, at)
    # The CPU's library makes a pass of its own for the bias. In half precision, though, it rounds only once.
    require(b.is_read_by_kernels and b.emitter_for(b.device) == "c" and left.ndim == 2, _LIBRARY_PRODUCT)
    require(b.out.dtype in (torch.float32, torch.float64) and bias.dtype == left.dtype == right.dtype, _LIBRARY_PRODUCT)
    return b.load(matrix_product(b, left, right), at) + b.load(bias, at)


@rule(aten._weight_int8pack_mm, fusible=False)
def _int8_linear(b: Builder, x: View, weight: View, scales: View) -> Expr:
    require(_has_few_rows(b, x.sizes[0], weight.sizes[0], x.sizes[1], 1, x, scales), _LIBRARY_PRODUCT)
    require(weight.dtype == torch.int8 and x.layout.strides[1] == 1 and weight.layout.is_contiguous)
    require(scales.layout.strides == (1,))  # Eager ignores that stride.
    (row, column), k = axes(b.out.sizes), Var("k", x.sizes[1])
    return product(b, b.load(x, (row, k)), b.load(weight, (column, k)), (row, column), k) * b.widened(scales, [column])


@rule(aten._weight_int4pack_mm_for_cpu, fusible=False)
def _int4_linear(b: Builder, x: View, weight: View, group: int, affine: View) -> Expr:
    """`affine` holds a scale and an offset for each group of terms and each column."""
    (rows, depth), columns, block = x.sizes, weight.sizes[0], int4_block()
    # In bfloat16, ATen has a kernel that is as fast. Its others are not vectorised, so any number of rows pays.
    require(b.device.type == "cpu" and x.dtype == affine.dtype != torch.bfloat16 and weight.dtype == torch.uint8)
    require(block and mod(columns, block) == 0 and group in (32, 64, 128, 256) and mod(depth, group) == 0)
    shapes = ((x, x.sizes), (weight, (columns, floordiv(depth, 2))), (affine, (floordiv(depth, group), columns, 2)))
    require(all(view.sizes == sizes and view.layout.is_contiguous for view, sizes in shapes))
    (row, column), k, half = axes((rows, columns)), Var("k", depth), block // 2
    place = (floordiv(column, block) * depth + k) * half + mod(column, half)
    pair = Load(weight.value, weight.layout.offset + place, TRUE, weight.dtype).to(torch.int32)
    level = apply("shr", pair, position(4 * mod(floordiv(column, half), 2)).to(torch.int32)) & 15
    scale, offset = (b.widened(affine, (floordiv(k, group), column, part)) for part in (0, 1))
    return product(b, b.load(x, (row, k)), (level - 8).to(torch.float32) * scale + offset, (row, column), k)


def matrix_product(b: Builder, left: View, right: View, bias: View | None = None) -> View:
    matrix = b.temporary(left.dtype, Layout.contiguous((left.sizes[0], right.sizes[1]))).whole()
    function, arguments = (aten.addmm.default, (bias, left, right)) if bias else (aten.mm.default, (left, right))
    b.call(function, arguments, returns=(Returned(matrix, ()),), reason=_LIBRARY_PRODUCT)
    return matrix
