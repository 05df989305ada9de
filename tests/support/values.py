"""Small helpers for writing test programs."""

import torch
from torch._dynamo.exc import TorchDynamoException

from mutsafe_backend import MutsafeError


def ramp(*shape, dtype=torch.float32):
    """Distinct, non-zero values in a tensor that is no view of another."""
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) + 1).to(dtype).clone()


def mixed(*shape):
    """Small whole numbers of both signs, in no order, in a tensor that is no view of another."""
    return (torch.arange(torch.Size(shape).numel()) * 7 % 11 - 4.0).reshape(shape).clone()


def outcome(call):
    """What the call returns, or "raised" if it is refused. A failure to compile is no refusal."""
    try:
        return call()
    except (TorchDynamoException, MutsafeError):
        raise
    except (IndexError, RuntimeError):
        return "raised"
