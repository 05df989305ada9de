"""Stage 7: from a program to kernels and library calls, in an order that lets writes happen in place."""

from .fuse import Fused, fuse

__all__ = ["Fused", "fuse"]
