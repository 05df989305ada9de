"""Runs the kernels of CPU tensors as a GPU would be given them: with its blocks, compiled for sm_90, from their PTX."""

import contextlib
import ctypes
import functools
import struct
from unittest import mock

import numpy as np

from mutsafe_backend.codegen.triton.kernel import TritonKernel
from mutsafe_backend.schedule.gpu import blocks
from mutsafe_backend.schedule.gpu.nest import has_ordered_stores
from mutsafe_backend.triton_interpreter import Interpreter

from .fence import launch_spans
from .kernels import compile_for
from .ptx import warps
from .ptx.instructions import WARP
from .ptx.memory import Fault, Memory
from .ptx.parser import parse


@contextlib.contextmanager
def simulated():
    """To be used inside `fenced`, which knows the storages of a launch."""
    in_order = set()
    interpret = Interpreter.launch

    def for_gpu(kernel, rows, columns):
        if has_ordered_stores(kernel.kernel):
            in_order.add(kernel.kernel.name)
        return blocks.choose(kernel.nest, rows, columns)

    def simulate(interpreter, variant, programs, args):
        if launch_spans() is None:  # The mock driver is at work.
            return interpret(interpreter, variant, programs, args)
        # A CPU promises two things that a GPU does not: a bad index raises, and the last write to an element wins.
        scatters = variant.name.startswith(tuple(in_order))
        try:
            launch = _race_free(variant, programs, args, scatters)
        except warps.Trap:
            if failed := interpret(interpreter, variant, programs, args):
                return failed
            raise Fault(f"an assertion of {variant.name} fails only when compiled") from None
        if launch.memory.overwrites and scatters:
            return interpret(interpreter, variant, programs, args)
        launch.commit()
        return 0

    with mock.patch.object(TritonKernel, "blocks", for_gpu), mock.patch.object(Interpreter, "launch", simulate):
        yield


def _race_free(variant, programs, args, scatters):
    """Programs must keep apart, and one that stores over what it loads must give the same in either order of warps.

    Atomics, and a scatter's several writes to one element, may come in any order.
    """
    forwards = _Launch(variant, programs, args, range(variant.warps))
    memory = forwards.memory
    if memory.programs_race(scatters=scatters):
        raise Fault(f"the programs of {variant.name} race")
    if variant.warps > 1 and (memory.loaded & memory.stored).any():
        backwards = _Launch(variant, programs, args, range(variant.warps)[::-1])
        settled = memory.stored & ~memory.combined & (memory.loaded | (not scatters))
        if (memory.bytes != backwards.memory.bytes)[settled].any():
            raise Fault(f"the warps of {variant.name} race")
    return forwards


class _Launch:
    """Runs on copies of the storages."""

    def __init__(self, variant, programs, args, order):
        module, shared_bytes = _compiled(variant)
        memory = self.memory = Memory()
        at_once = min(programs, warps.PROGRAMS_AT_ONCE)
        self._copies = [
            (start, end - start, int(memory.reserve(end - start, misalignment=start % 512)[0]))
            for start, end in _merged(launch_spans())
        ]
        constants = module.tables | dict(zip(module.entry.parameters, map(self._encoded, args, variant.types)))
        constants |= dict.fromkeys(module.entry.parameters[len(args) :], bytes(8))  # Triton's own, which go unused.
        tables = {name: memory.reserve(len(table))[0] for name, table in constants.items()}
        shared = memory.reserve(shared_bytes, count=at_once).repeat(WARP)
        local = {name: memory.reserve(size, count=len(order) * len(shared)) for name, size in module.locals.items()}
        memory.allocate()
        for start, size, copy in self._copies:
            memory.bytes[copy : copy + size] = _bytes_at(start, size)
        for name, table in constants.items():
            memory.bytes[tables[name] :][: len(table)] = list(table)

        def symbols(warp, count):
            own = {name: starts.reshape(len(order), -1)[warp] for name, starts in local.items()}
            return tables | {name: each[: count * WARP] for name, each in (own | {"global_smem": shared}).items()}

        warps.run(module, memory, programs, order, symbols)

    def commit(self):
        changed = self.memory.stored | self.memory.combined
        for start, size, copy in self._copies:
            np.copyto(_bytes_at(start, size), self.memory.bytes[copy : copy + size], where=changed[copy : copy + size])

    def _encoded(self, argument, type):
        if type.startswith("*"):
            homes = (copy + argument - start for start, size, copy in self._copies if start <= argument < start + size)
            argument = next(homes, 0)
        return struct.pack({"fp64": "<d", "i32": "<i"}.get(type, "<q"), argument)


@functools.lru_cache(maxsize=256)
def _compiled(variant):
    binary = compile_for("sm_90", variant)
    return parse(binary.asm["ptx"]), binary.metadata.shared


def _merged(spans):
    merged = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
