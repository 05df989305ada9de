"""What a comparison with eager needs of a GPU."""

import argparse
import contextlib
from unittest import mock

import torch
from torch._dynamo.variables.torch import get_overridable_functions
from torch.utils._device import _device_constructors


def add_options(add):
    """The sweeps' options `device` and `values`."""
    add("--device", type=_available, choices=("cpu", "cuda"), default="cpu")
    add("--no-values", dest="values", action="store_false", help="compare all but values, as the stub of CUDA needs")


def _available(device):
    if device == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("cuda needs a GPU, and torch finds none")
    return device


def turn_off_tf32():
    """cuDNN rounds float32 operands to 10 bits by default, which no tolerance here allows for."""
    torch._C._set_cudnn_allow_tf32(False)  # Importing the operator samples makes the public setter raise.


def default_device(device):
    """A context in which new tensors are made on `device`, inside compiled functions too."""
    if device == "cpu":
        return contextlib.nullcontext()
    # In torch 2.11, Dynamo applies the default device to only a few of the functions that make tensors.
    get_overridable_functions().update(_device_constructors())
    return torch.device(device)


def device_fault(device):
    """The error with which the GPU refuses all further work, as after a device assert, or None if it still works."""
    if torch.device(device).type == "cuda" and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            return str(error)
    return None


@contextlib.contextmanager
def recording_replays():
    """Gives a list that gets an item for each replay of a CUDA graph meanwhile."""
    replays, replay = [], torch.cuda.CUDAGraph.replay

    def recorded(graph):
        replays.append(None)
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", recorded):
        yield replays


def start_method(device):
    """How to start a worker process. A forked one cannot use CUDA once its parent has so much as counted the GPUs."""
    return "fork" if device == "cpu" else "spawn"
