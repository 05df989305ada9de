"""A stand-in for the GPU's driver, under Triton's real compiler and its real compiled kernels.

It holds each launch to what its binary was compiled to assume, and then runs the kernel's text in the
interpreter, so CPU tensors serve as the GPU's memory.
"""

import inspect
import struct
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.triton_binaries import target_named
from mutsafe_backend.runtime.triton_devices import Variant, device_for

_PARAMETER_BYTES = 4096


@dataclass
class Launch:
    text: str
    programs: int
    device: int
    stream: int
    warps: int
    constants: tuple
    addresses: list


class MockDriver:
    def __init__(self):
        self.device = 0
        self.first_stream = 100
        self.capturing = False
        self.launches = []
        self.trials = []
        self.loaded = []  # The binaries, in order.
        self.cost = lambda launch: 1.0
        self.utils = SimpleNamespace(
            load_binary=self._load,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        )

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.first_stream + device

    def get_current_target(self):
        return target_named("sm_90")

    def get_device_interface(self):
        return SimpleNamespace(
            is_current_stream_capturing=lambda: self.capturing,
            get_device_name=lambda _: "mock",
            device=lambda index: mock.patch.object(self, "device", index),
        )

    def get_benchmarker(self):
        from triton.testing import do_bench

        def benchmark(launch, **keywords):
            inspect.signature(do_bench).bind(launch, **keywords)
            assert not self.capturing
            launch()
            self.trials.append(self.launches.pop())
            return self.cost(self.trials[-1])

        return benchmark

    def _load(self, name, binary, shared, device):
        self.loaded.append(binary)
        # No module, or Triton would ask the real driver to unload it. The function knows its device.
        return None, device, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        text = Path(source.fn.fn.__code__.co_filename).read_text()
        types = tuple(name for name in source.signature.values() if name != "constexpr")
        # As a C compiler lays them out, followed by the two pointers that Triton adds.
        assert struct.calcsize("".join("i" if name == "i32" else "q" for name in types) + "qq") <= _PARAMETER_BYTES

        def launch(x, y, z, stream, function, _packed, description, enter, _exit, *args):
            if enter is not None:
                enter(description)
            assert 0 < x < 2**31 and y == z == 1 and function == self.device
            assert len(args) == len(source.signature)
            args, constants = args[: len(types)], args[len(types) :]
            args = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]
            for (position,), attributes in source.attrs.items():
                assert all(args[position] % divisor == 0 for _, divisor in attributes)
            addresses = [arg for arg, name in zip(args, types) if name.startswith("*")]
            self.launches.append(Launch(text, x, self.device, stream, metadata.num_warps, constants, addresses))
            variant = Variant(text, source.name, types, (), constants, metadata.num_warps, metadata.debug)
            assert device_for(torch.device("cpu")).launch(variant, x, args) == 0

        return launch
