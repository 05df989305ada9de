"""Runs Triton kernels on CPU tensors, in Triton's interpreter, so that they can be tested without a GPU.

Only `target="triton"` on a CPU imports this package, which needs Triton. The interpreter is Triton's own front end
over a builder that computes with NumPy.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import triton.language as tl

from .language import BUILDER, GLOBALS, scalar

if TYPE_CHECKING:
    from ..runtime.triton_devices import Run, Variant

_LOCK = threading.Lock()  # The builder holds the running program's number and its failed assertions.


class Interpreter:
    """The `Device` of CPU tensors. `execute` runs a kernel's text with some globals, and returns what it defines."""

    is_interpreter = True

    def __init__(self, execute: Callable[[str, Mapping[str, Any]], dict[str, Any]]) -> None:
        self._load = functools.cache(lambda text: execute(text, GLOBALS))

    def prepare(self, variants: Iterable["Variant"]) -> None:
        for variant in variants:
            self._load(variant.text)

    def runner(self, variant: "Variant") -> "Run":
        return functools.partial(self.launch, variant)

    def launch(self, variant: "Variant", programs: int, args: Sequence[Any]) -> int:
        """Runs the programs one after the other, and returns the mask of the checks that failed."""
        function = self._load(variant.text)[variant.name]
        given = [scalar(value, type_name) for value, type_name in zip(args, variant.types, strict=True)]
        constants = [tl.str_to_ty(each, None) if isinstance(each, str) else each for each in variant.constants]
        with _LOCK, np.errstate(all="ignore"):
            failed = BUILDER.failed = set()
            for program in self.order(programs):
                BUILDER.grid_idx = (program, 0, 0)
                function(*given, *constants)
        # The message of an assertion starts with "check <number>:".
        return sum(1 << number for number in {int(message.split(":")[0].split()[1]) for message in failed})

    def order(self, programs: int) -> Iterable[int]:
        """The order in which the programs run. Tests reverse it to expose races."""
        return range(programs)
