"""Stage 8: three passes from kernels and calls to a plan.

`assign_storage` gives every value a buffer, `batch_launches` groups the launches that may run at once, and
`place_lifetimes` adds the allocations and frees.
"""

from .batches import batch_launches
from .lifetimes import place_lifetimes
from .storage import assign_storage

__all__ = ["assign_storage", "batch_launches", "place_lifetimes"]
