"""The devices on which Triton kernels run: a GPU, or the interpreter for CPU tensors."""

import functools
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from ..errors import ToolchainError
from . import modules
from .parallel import parallel_map


class Variant(NamedTuple):
    """The Triton function `name` in `text`, with all that it is specialized for."""

    text: str
    name: str
    types: tuple[str, ...]  # Triton's names for the types of the run-time parameters.
    divisors: tuple[int, ...]  # What divides each of their values.
    constants: tuple[int | str, ...]  # The values of the constexpr parameters. A string names a type.
    warps: int  # How many warps of 32 threads run a program.
    asserts: bool


# Launches so many programs, with pointers given as addresses. Returns the mask of the checks known to have failed.
Run = Callable[[int, Sequence[Any]], int]


class Device(Protocol):
    is_interpreter: bool

    def prepare(self, variants: Iterable[Variant]) -> None:
        """Compiles the variants that are not compiled yet."""

    def runner(self, variant: Variant) -> Run:
        """The function that launches a prepared variant."""


def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def obstacle(device: torch.device) -> str | None:
    """Why Triton cannot serve this device, if it cannot."""
    if not is_installed():
        return "Triton is not installed"
    if device.type == "cpu":
        return None
    from ..compat import triton_compiler

    try:
        if triton_compiler.has_driver():
            triton_compiler.driver()
    except Exception as error:
        return f"Triton cannot build its GPU driver, which takes a C compiler and Python's headers: {error}"
    return None


@functools.cache
def device_for(device: torch.device) -> Device:
    if device.type != "cpu":
        return Gpu(device.index or 0)
    from ..triton_interpreter import Interpreter

    return Interpreter(modules.execute)


class Gpu:
    is_interpreter = False

    def __init__(self, index: int) -> None:
        from ..compat import triton_compiler

        self._triton = triton_compiler
        self._index = index
        self._binaries: dict[Variant, Any] = {}
        self._launchers: dict[tuple[Any, ...], Variant] = {}  # The variant for which each launcher was built.

    def prepare(self, variants: Iterable[Variant]) -> None:
        missing = [variant for variant in dict.fromkeys(variants) if variant not in self._binaries]
        if not missing or not self._triton.has_driver():  # Fake tensors can be on a GPU that is not there.
            return
        with self.selected():
            target = self._triton.driver().get_current_target()

        def build(variant: Variant) -> Any:
            binary = compile_for(target, variant)
            signature = self._triton.launcher_signature(variant.types, variant.constants)
            if self._launchers.setdefault(signature, variant) is variant:
                self._triton.build_launcher(binary)
            return binary

        # Triton's passes release the GIL, and its assembler and the C compiler are processes of their own.
        self._binaries.update(zip(missing, parallel_map(build, missing)))

    def runner(self, variant: Variant) -> Run:
        driver, index = self._triton.driver(), self._index
        current_device, current_stream = driver.get_current_device, driver.get_current_stream
        with self.selected():
            start = self._triton.load(self._binaries[variant], variant.constants)

        def run(programs: int, args: Sequence[Any]) -> int:
            if current_device() == index:
                start(programs, current_stream(index), args)
            else:
                with self.selected():
                    start(programs, current_stream(index), args)
            return 0  # A failed check is a device assert, which a later call reports, as in eager.

        return run

    def time(self, variant: Variant, programs: int, args: Sequence[Any]) -> float:
        """The median time of many launches, each with a cold cache."""
        launch = functools.partial(self.runner(variant), programs, args)
        with self.selected():
            return self._triton.driver().get_benchmarker()(launch, warmup=2, rep=10, return_mode="median")

    def is_capturing(self) -> bool:
        with self.selected():
            return self._triton.driver().get_device_interface().is_current_stream_capturing()

    def description(self) -> str:
        """The GPU's name and Triton's version, which key the autotuner's stored timings."""
        return f"{self._triton.driver().get_device_interface().get_device_name(self._index)}, {self._triton.VERSION}"

    def selected(self) -> AbstractContextManager[Any]:
        """A context in which this GPU is current. Unlike `set_device`, leaving it initializes no other device."""
        return self._triton.driver().get_device_interface().device(self._index)


def compile_for(target: Any, variant: Variant) -> Any:
    """Compiles a variant for Triton's `target`, which needs no GPU."""
    from ..compat import triton_compiler

    function = modules.execute(variant.text, triton_compiler.GLOBALS)[variant.name]
    try:
        return triton_compiler.build(
            function, target, variant.types, variant.divisors, variant.constants, variant.warps, variant.asserts
        )
    except Exception as error:
        raise ToolchainError(f"Triton failed on {variant.name} in {function.fn.__code__.co_filename}") from error
