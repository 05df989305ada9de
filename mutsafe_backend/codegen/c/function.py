"""One kernel as a C function."""

from dataclasses import dataclass

from ...ir.expr import work_of
from ...ir.index import Index
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from . import side_by_side
from .body import Body
from .elementwise import is_flat, pointwise, scatter
from .row_by_row import row_by_row
from .tiles import tiled, transposed_loads


@dataclass(frozen=True)
class Function:
    """`body` has no names of values or symbols in it, so equal kernels have equal bodies."""

    body: str
    declarations: tuple[str, ...]
    tasks: Index
    work: Index
    lengths: tuple[Index, ...]  # Further arguments, after the kernel's own.

    def text(self, name: str) -> str:
        return f"int {name}(const i64 *arguments, i64 begin, i64 end) {{\n{self.body}\n}}\n"


def function_for(kernel: Kernel) -> Function:
    body = Body(kernel)
    lengths = (kernel.parallel_axes[0].extent,) if is_flat(kernel) else ()
    if lengths:
        body.line(f"i64 length = arguments[{len(kernel.values) + len(kernel.symbols) + len(kernel.scalars)}];")
    body.line("int failed = 0;")
    if kernel.statements[0].scatters:
        tasks = scatter(body)
    elif transposed := transposed_loads(kernel):
        tasks = tiled(body, *transposed)
    elif not kernel.reduction_axes:
        tasks = pointwise(body)
    elif side_by_side.suits(kernel):
        tasks = side_by_side.side_by_side(body)
    else:
        tasks = row_by_row(body)
    body.line("return failed;")
    work = iterations((*kernel.parallel_axes, *kernel.reduction_axes)) * (
        1 + (work_of(kernel.nodes) + len(kernel.values)) // 8
    )
    return Function("\n".join(body.lines), tuple(body.declarations), tasks, work, lengths)
