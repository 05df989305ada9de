"""Stages 7 and 8: from a program to kernels, and from kernels to a plan."""

from .fuse import Fused, fuse
from .machine import CPU, GPU, Machine
from .storage import assign_storage

__all__ = ["CPU", "GPU", "Fused", "Machine", "assign_storage", "fuse"]
