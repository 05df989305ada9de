"""Interprets kernels in the ways most likely to expose a race between their programs."""

import contextlib
import math
from unittest import mock

from mutsafe_backend.codegen.triton.kernel import TritonKernel
from mutsafe_backend.ir.expr import SCORE_TILE
from mutsafe_backend.schedule.gpu.blocks import Blocks
from mutsafe_backend.schedule.gpu.nest import has_ordered_stores
from mutsafe_backend.triton_interpreter import Interpreter

_MOST_BLOCKS = 6  # Along one axis. A large tensor gets larger blocks, or a test would take minutes.


@contextlib.contextmanager
def stressed():
    """Kernels that are emitted and run inside have tiny blocks, and their programs run in reverse order."""
    in_order = set()  # On a CPU the last of several writes to one element wins, and tests may expect that.
    geometry, launch = TritonKernel.geometry, Interpreter.launch

    def tiny(kernel, symbols, misaligned, chosen):
        if not kernel.device.is_interpreter:
            return geometry(kernel, symbols, misaligned, chosen)
        rows, columns = kernel.extents(symbols)
        tallest = SCORE_TILE if kernel.kernel.statements[0].attends else math.inf
        found = geometry(kernel, symbols, misaligned, Blocks(min(_tiny(rows, 2), tallest), _tiny(columns, 4), 1))
        if has_ordered_stores(kernel.kernel):
            in_order.add(found.variant.name)
        return found

    def backwards(interpreter, variant, programs, args):
        step = 1 if variant.name.startswith(tuple(in_order)) else -1
        with mock.patch.object(interpreter, "order", lambda count: range(count)[::step]):
            return launch(interpreter, variant, programs, args)

    with mock.patch.object(TritonKernel, "geometry", tiny), mock.patch.object(Interpreter, "launch", backwards):
        yield


def _tiny(extent, least):
    return min(max(least, 1 << (extent // _MOST_BLOCKS).bit_length()), 1024)
