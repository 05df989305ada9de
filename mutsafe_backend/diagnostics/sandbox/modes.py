"""The modes that decide what a call compiles to, kept so that the call can be repeated outside their blocks."""

import contextlib
from collections.abc import Iterator

import torch


class Modes:
    """The present grad mode, inference mode and autocast."""

    def __init__(self) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)) for device in ("cpu", "cuda")
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad), contextlib.ExitStack() as stack:
            for arguments in self._autocast:
                stack.enter_context(torch.autocast(*arguments))
            yield
