"""One kernel as a C function."""

from dataclasses import dataclass

from ...ir.expr import Op, Reduce, work_of
from ...ir.index import Index
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from . import side_by_side
from .body import Body
from .elementwise import is_flat, pointwise, scatter
from .operations import REGISTER_TYPE, declaration
from .row_by_row import row_by_row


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
    lengths = (kernel.rows[0].extent,) if is_flat(kernel) else ()
    if lengths:
        body.line(f"i64 length = arguments[{len(kernel.values) + len(kernel.symbols) + len(kernel.scalars)}];")
    body.line("int failed = 0;")
    declarations = [text for node in kernel.nodes if isinstance(node, Op) and (text := declaration(node))]
    if kernel.statements[0].scatters:
        tasks = scatter(body)
    elif not kernel.columns:
        tasks = pointwise(body)
    elif side_by_side.suits(kernel):
        tasks = side_by_side.side_by_side(body)
    else:
        tasks = row_by_row(body)
        declarations += [f"FOLD({n.combiner}, {REGISTER_TYPE[n.dtype]})" for n in kernel.nodes if isinstance(n, Reduce)]
    body.line("return failed;")
    work = iterations((*kernel.rows, *kernel.columns)) * (1 + (work_of(kernel.nodes) + len(kernel.values)) // 8)
    return Function("\n".join(body.lines), tuple(declarations), tasks, work, lengths)
