"""The result of each stage as text, for `dump_dir` and for torch's logs."""

from torch.fx import GraphModule

from ..codegen.launcher import Launcher
from ..frontend.aot_graph import AOTGraph
from ..fusion import Fused
from ..ir.kernel import Kernel
from ..ir.plan import Plan
from ..ir.printer import format_kernel, format_plan, format_program
from ..ir.program import Program

Product = AOTGraph | GraphModule | Program | Fused | Plan | Launcher


def listing(product: Product) -> tuple[str, str]:
    """A file name that starts with the number of the product's stage, and the product's text."""
    match product:
        case AOTGraph():
            return "03-partitioned.py", readable(product.module)
        case GraphModule():
            return "04-decomposed.py", readable(product)
        case Program():
            return "06-lowered.txt", format_program(product)
        case Fused():
            return "07-fused.txt", _format_fused(product)
        case Plan():
            return "08-plan.txt", format_plan(product)
    return "10-launcher.py", product.source


def readable(module: GraphModule) -> str:
    return module.print_readable(print_output=False, include_stride=True, include_device=True)


def kernel_code(launcher: Launcher) -> str:
    """The source of all kernels. One that several steps share is given once."""
    return "\n".join(dict.fromkeys(launcher.kernel_sources.values()))


def _format_fused(fused: Fused) -> str:
    lines = [
        format_kernel(step) if isinstance(step, Kernel) else f"call {step.origin.operator}: {step.reason}"
        for step in fused.steps
    ]
    lines += [f"not fused: {each.producer.operator} into {each.consumer}: {each.reason}" for each in fused.refusals]
    return "\n".join([*lines, ""])
