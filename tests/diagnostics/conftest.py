import dataclasses

import pytest

from mutsafe_backend.codegen.targets import Targets
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.statements import Store


@pytest.fixture
def options(request):
    """These tests are about kernels, so `aten` will not do. They stay on the CPU, as one passes a bad index."""
    target = request.config.getoption("--target")
    return {"target": "auto" if target == "aten" else target, "strict": True}


@pytest.fixture
def kernels_run():
    with recording() as compilations:
        yield
    assert any(compilation.launcher.kernel_sources for compilation in compilations), "no kernel was compiled"


@pytest.fixture
def miscompile(monkeypatch):
    """`miscompile(word)` makes the emitter scale by 1.5 what is stored for the operators named with that word."""

    def install(word):
        def spoil(statement):
            is_hit = isinstance(statement, Store) and any(word in origin.operator for origin in statement.origins)
            return dataclasses.replace(statement, body=statement.body * 1.5) if is_hit else statement

        def spoiled(kernel):
            return dataclasses.replace(kernel, statements=tuple(map(spoil, kernel.statements)))

        def emitter(self, device, sound=Targets.emitter):
            return lambda batches: sound(self, device)([list(map(spoiled, batch)) for batch in batches])

        monkeypatch.setattr(Targets, "emitter", emitter)

    return install
