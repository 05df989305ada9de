"""What the manual says fails inside torch. Each must raise, and never give a wrong result."""

import pytest
import torch

from tests.support import changed_after_torch_2_14


@changed_after_torch_2_14("the fake kernel takes the offset")
def test_as_strided_scatter_on_an_offset_view_fails_with_no_backend_at_all():
    def f(x):
        return x[2:].as_strided_scatter(torch.ones(2), (2,), (2,), 5)

    assert f(torch.zeros(8)).tolist() == [0, 0, 0, 1, 0, 1]
    with pytest.raises(RuntimeError, match="as_strided_scatter"):
        torch.compile(f, backend="eager")(torch.zeros(8))
