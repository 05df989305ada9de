"""An empty cache for each test, and what the log says of it."""

import logging

import pytest
import torch
from torch.compiler._cache import CacheArtifactManager


@pytest.fixture(autouse=True)
def stored_graphs(tmp_path, monkeypatch):
    """The cache's directory. Here graphs are loaded, too."""
    monkeypatch.setenv("MUTSAFE_CACHE_DIR", str(tmp_path / "cache"))
    with CacheArtifactManager.with_fresh_cache():
        yield tmp_path / "cache"


@pytest.fixture
def anew(caplog):
    """Calls a function as a new process would, and returns its result and the log."""

    def call(function, *args):
        torch.compiler.reset()
        torch.manual_seed(0)
        caplog.clear()
        with caplog.at_level(logging.INFO, "mutsafe_backend"):
            return function(*args), caplog.text

    return call
