"""Fixtures for the checker's tests."""

import pytest
import torch

from mutsafe_backend.checker import write_log
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.lowering.ops import matmul

from ..support import Compiler
from .corpus import CORPUS, arguments


@pytest.fixture(scope="session")
def compiled_corpus():
    """The compilation of every graph of the corpus, forward and backward."""
    with recording() as compilations, pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "_TINY_SIDE", 0)  # The corpus has its small products for the sake of library calls.
        for program, inputs, keywords in CORPUS:
            torch.compiler.reset()
            results = Compiler(target="c", strict=True)(program, **keywords)(*arguments(**inputs))
            if inputs.get("requires_grad"):
                results.sum().backward()
    return compilations


@pytest.fixture
def comparisons(monkeypatch):
    """A list that grows by one whenever the checker compares two sets of bytes."""
    made = []
    may_overlap, disjoint = write_log.Access.may_overlap, write_log.disjoint
    monkeypatch.setattr(write_log.Access, "may_overlap", lambda a, b: made.append(a) or may_overlap(a, b))
    monkeypatch.setattr(write_log, "disjoint", lambda a, b: made.append(a) or disjoint(a, b))
    return made
