"""Stage 8: from kernels and calls to a plan, in which every value has its memory."""

from .storage import assign_storage

__all__ = ["assign_storage"]
