"""The profiler's cheapest hooks."""

import torch
from torch.autograd import profiler

__all__ = ["IS_PROFILING", "named_range", "profiler"]

IS_PROFILING = "profiler._is_profiler_enabled"  # For generated code that has `profiler` among its globals.
named_range = torch._C._profiler._RecordFunctionFast
