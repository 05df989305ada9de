"""AOTAutograd's entry point."""

from torch._dynamo.backends.common import aot_autograd

__all__ = ["aot_autograd"]
