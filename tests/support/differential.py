"""Runs a case eagerly and compiled, and requires the same of both.

A case is a function of one argument, `compile`. It builds its own inputs, wraps the function under
test in `compile(fn, **keywords_of_torch_compile)`, and returns a tree of everything that can be
observed afterwards: outputs, inputs, their bases, gradients.
"""

import contextlib

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mutsafe_backend import MutsafeWarning
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.lowering.table import RULES, rule_for

from .comparison import assert_same
from .plans import kernels


class Compiler:
    """`torch.compile` with this backend and some default options."""

    def __init__(self, **options):
        self.options = options

    def __call__(self, fn, *, options=None, **keywords):
        return torch.compile(fn, backend="mutsafe", options=self.options | (options or {}), **keywords)


def assert_matches_eager(case, *, target, uncompiled=None, tolerance=None, **options):
    """The case runs under `strict`, unless `uncompiled` is a pattern for the warning that it must give."""
    torch.manual_seed(0)
    expected = case(lambda fn, **_: fn)
    torch.manual_seed(0)
    strict = uncompiled is None
    with expect_compilation(target) if strict else pytest.warns(MutsafeWarning, match=uncompiled):
        actual = case(Compiler(target=target, strict=strict, **options))
    assert_same(expected, actual, tolerance=tolerance)


@contextlib.contextmanager
def expect_compilation(target):
    """Fail if the block ran wholly in eager, where any comparison with eager would pass."""
    with recording() as compilations:
        yield
    assert compilations, "no graph was compiled"
    if target != "aten":
        missed = [
            node.target
            for compilation in compilations
            for node in compilation.decomposed.graph.nodes
            if _needs_a_kernel(node)
        ]
        assert kernels(compilations) or not missed, f"no kernel was generated for {missed}"


def _needs_a_kernel(node):
    """Some cases consist of views or library calls alone."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and node.target in RULES and rule_for(node, lambda _: "c") and not _is_empty(node)


def _is_empty(node):
    return statically_known_true(node.meta["val"].numel() == 0)


def conformance(case, *, uncompiled=None):
    """Turn a case into a test."""

    def test(target):
        assert_matches_eager(case, target=target, uncompiled=uncompiled)

    # Not functools.wraps: pytest would take the case's argument for a fixture.
    test.__name__, test.__doc__, test.__module__ = case.__name__, case.__doc__, case.__module__
    test.case, test.uncompiled = case, uncompiled  # For tests that run the case in other ways.
    return test


def broken_in_torch_2_11(reason):
    """For a case that fails there with any backend, or with none."""
    return pytest.mark.skipif(torch.__version__ < "2.12", reason=f"in torch 2.11, {reason}")


def changed_after_torch_2_14(how):
    """For a test of what torch does there, and does no longer in the newest release."""
    return pytest.mark.skipif(torch.__version__ >= "2.15", reason=f"in newer torch, {how}")


def runs_uncompiled(reason):
    """In place of `@conformance`: the case must match eager, with a warning that matches `reason`."""
    return lambda case: conformance(case, uncompiled=reason)
