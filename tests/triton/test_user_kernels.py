"""A user's own Triton kernel, between generated ones."""

import pytest
import torch

from mutsafe_backend.runtime import modules
from tests.support import Compiler

SOURCE = """
@triton.jit
def accumulate(total, term, LENGTH: tl.constexpr):
    at = tl.arange(0, LENGTH)
    tl.store(total + at, tl.load(total + at) + tl.load(term + at))
"""


@pytest.fixture
def accumulate(driver, monkeypatch):
    """Dynamo looks for a GPU before it traces a Triton kernel. The mock driver serves as one."""
    from mutsafe_backend.compat.triton_compiler import GLOBALS

    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda *_, **__: True)
    return modules.execute(SOURCE, GLOBALS)["accumulate"]


@pytest.mark.parametrize("start", [0, 64], ids=["whole", "view"])
def test_it_writes_the_callers_memory_in_program_order(accumulate, driver, launches, start):
    def program(memory, x):
        total = memory[start:] if start else memory
        before = total * 2
        accumulate[(1,)](total, x + 1, LENGTH=64)
        return before, total * 3

    memory, x = torch.randn(start + 64), torch.randn(64)
    old = memory.clone()
    before, after = Compiler(target="triton", strict=True)(program, fullgraph=True)(memory, x)
    new = old[start:] + (x + 1)
    torch.testing.assert_close((before, after, memory), (old[start:] * 2, new * 3, torch.cat([old[:start], new])))
    (launch,) = driver.launches
    assert launch.addresses[0] == memory[start:].data_ptr() and launches
