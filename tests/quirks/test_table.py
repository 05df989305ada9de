"""Each entry in the table is needed, and no torch has a quirk that its entry's `before` denies.

A remedy does no harm where torch behaves, and quirks come and go between versions. So the need for an entry is shown on
one version: the one that CI pins, or the oldest if the entry has a `before`.
"""

import inspect

import pytest
import torch

from mutsafe_backend.quirks import Remedy, entries
from mutsafe_backend.quirks.table import QUIRKS

from .probes import PROBES

OLDEST, PINNED = "2.11.", "2.14."
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU or the stub")


def cases(quirks):
    for quirk in quirks:
        is_per_operator = quirk.name in PROBES and inspect.signature(PROBES[quirk.name]).parameters
        for arguments in [[operator] for operator in quirk.listed] if is_per_operator else [[]]:
            name = "-".join(map(str, [quirk.name, *arguments]))
            yield pytest.param(quirk, arguments, id=name, marks=[NEEDS_CUDA] * (quirk.device == "cuda"))


def assert_entry_is_current(quirk, arguments):
    if not quirk.is_in_this_torch:
        assert not PROBES[quirk.name](*arguments), "this torch still misbehaves, and the entry's `before` denies it"
    elif torch.__version__.startswith(OLDEST if quirk.before else PINNED):
        assert PROBES[quirk.name](*arguments), "this torch behaves: remove the entry, or give it a `before`"
    else:
        pytest.skip("another version of torch shows that the entry is needed")


@pytest.mark.parametrize(("quirk", "arguments"), list(cases(QUIRKS)))
def test_torch_has_the_quirk(quirk, arguments):
    assert_entry_is_current(quirk, arguments)


def test_each_entry_has_a_probe_of_its_own():
    assert sorted(quirk.name for quirk in QUIRKS) == sorted(PROBES)


@pytest.mark.parametrize("remedy", [each for each in Remedy if each is not Remedy.REWRITE_GRAPH], ids=str)
def test_no_entry_hides_another(remedy):
    """`find` gives only the first entry that covers an operator. Graph rewrites are all applied."""
    for device in ("cpu", "cuda"):
        quirks = [quirk for quirk in entries(remedy) if quirk.device in (None, device)]
        for quirk in quirks:
            for listed in quirk.listed:
                overloads = (
                    [getattr(listed, name) for name in listed.overloads()] if hasattr(listed, "overloads") else [listed]
                )
                assert all(other.fix is quirk.fix for other in quirks if any(map(other.covers, overloads))), listed
