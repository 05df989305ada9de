"""The operators that alias their input although their schemas deny it, and the safe forms that admit it."""

import torch

from ...compat.operators import Operator

aten = torch.ops.aten

SAFE_VIEWS: dict[Operator, Operator] = {
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten._unsafe_view.default: aten.view.default,
}
