"""Builds C kernels for aarch64 and runs them in QEMU, while torch stays on this processor."""

import contextlib
import ctypes
import shutil
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mutsafe_backend.codegen import c
from mutsafe_backend.codegen.c import operations
from mutsafe_backend.codegen.emitter import Built
from mutsafe_backend.runtime import toolchain

_COMPILER, _EMULATOR, _LIBRARIES = "aarch64-linux-gnu-gcc", "qemu-aarch64", "/usr/aarch64-linux-gnu"
_MEMORY, _FIRST_TENSOR = 1 << 28, 1 << 20  # The batch lies before the tensors.


class Guest:
    """Stands in for the toolchain: for its compiler, for the libraries that it builds, and for its runtime."""

    def __init__(self, process, memory, flags):
        self._process, self._memory, self._lock = process, memory, threading.Lock()
        self._base = int(process.stdout.readline())
        self._compiler = toolchain.Compiler((_COMPILER, *flags), "aarch64")
        self.compiler = self.runtime = self
        self.batches_run = 0

    def _ask(self, request):
        with self._lock:
            print(request, file=self._process.stdin, flush=True)
            return int(self._process.stdout.readline())

    def load(self, source):
        path, ask = self._compiler.build(source), self._ask

        class Library:
            def __getitem__(self, name):
                address = ask(f"{name} {path}")
                assert address, f"the emulator cannot load {name} from {path}"
                return ctypes.c_void_p(address)

        return Library()

    def runner(self, words, tensors, integers):
        def run(*arguments):
            floats = torch.tensor(arguments[tensors + integers :], dtype=torch.float64).view(torch.int64).tolist()
            values = [0, *(each.data_ptr() for each in arguments[:tensors]), *arguments[tensors:][:integers], *floats]
            self._memory.view(torch.int64)[: len(words)] = torch.tensor([values[n] + constant for n, constant in words])
            self.batches_run += 1
            return self._ask("run")

        return run

    def on_copies(self, launch):
        """`launch`, with each tensor's whole storage copied to the shared file and back."""

        def launch_in_guest(*arguments):
            copies, end = {}, _FIRST_TENSOR

            def moved(tensor):
                nonlocal end
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in copies:
                    copies[storage.data_ptr()] = (torch.empty(0, dtype=torch.uint8).set_(storage), end)
                    end += -(-storage.nbytes() // 64) * 64
                address = self._base + copies[storage.data_ptr()][1] + tensor.storage_offset() * tensor.itemsize
                return SimpleNamespace(data_ptr=lambda: address)

            arguments = [moved(each) if isinstance(each, torch.Tensor) else each for each in arguments]
            for data, start in copies.values():
                self._memory[start : start + len(data)] = data
            failed = launch(*arguments)
            for data, start in copies.values():
                data.copy_(self._memory[start : start + len(data)])
            return failed

        return launch_in_guest


@contextlib.contextmanager
def emulated(folder, processor):
    """Inside, C kernels are built for `processor`, a name that GCC's `-mcpu` takes, and run in the emulator."""
    if not (shutil.which(_COMPILER) and shutil.which(_EMULATOR) and Path(_LIBRARIES, "include").exists()):
        pytest.skip("needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    program, file, runtime = folder / "guest", folder / "memory", Path(toolchain.__file__).parent
    subprocess.run([_COMPILER, "-O1", "-I", runtime, Path(__file__).with_name("guest.c"), "-o", program], check=True)
    memory = torch.from_file(str(file), shared=True, size=_MEMORY, dtype=torch.uint8)
    command, emit = [_EMULATOR, "-L", _LIBRARIES, "-cpu", "max,sve256=on", program, file], c.emit
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        guest = Guest(process, memory, (*toolchain._REQUIRED, *toolchain._GCC, f"-mcpu={processor}"))
        patch.setattr(c, "toolchain", lambda: guest)
        patch.setattr(c, "emit", lambda work, trace: [Built(b.sources, guest.on_copies(b.launch)) for b in emit(work)])
        patch.setattr(operations, "has_vector_form", lambda function, operands: False)
        yield guest
