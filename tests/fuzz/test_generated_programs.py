"""A short, repeatable run of the generator, and evidence that it can tell right from wrong."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings

from .generate import programs
from .judge import judge
from .program import Call, Program
from .undefined import RefuseUndefined, UndefinedResult
from .workers import numbered_program


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
@given(program=programs())
def test_generated_programs_match_eager(target, program):
    verdict = judge(program, "mutsafe", {"target": target})
    assert not verdict.failed, f"{verdict}\n{program.script('mutsafe', {'target': target})}"


def program_of(*statements, results=()):
    call = Call(buffers=(("buffer", "data(12, seed=0)"),), arguments=(("x", "buffer[2:10:2]"),))
    return Program(statements, results, (call,), dynamic=False, training=False, tolerance=1e-4)


@pytest.mark.parametrize(
    ("statement", "impostor", "noticed"),
    [
        ("y = x * 1", lambda x: (x * 1.01,), "values of result"),
        ("y = x * 1", lambda x: (x.double(),), "dtype"),
        ("y = x * 1", lambda x: (x.repeat_interleave(2)[::2],), "strides"),
        ("y = x * 1", lambda x: (x.repeat(2)[4:],), "storage offset"),
        ("y = x * 1", lambda x: (x.add_(0) * 1,), "version"),
        ("y = x.add_(1) * 1", lambda x: (x + 1,), "values of x"),
        ("y = x.zero_() * 1", lambda x: (x.as_strided((7,), (1,)).zero_()[::2] * 1,), "values of buffer"),
    ],
)
def test_judge_notices_a_wrong_backend(statement, impostor, noticed):
    verdict = judge(program_of(statement, results=("y",)), lambda graph, inputs: impostor, None)
    assert verdict.outcome == "wrong"
    assert noticed in verdict.detail


def test_judge_notices_shared_storage():
    program = program_of("y = x * 2", "z = x * 2", results=("y", "z"))
    verdict = judge(program, lambda graph, inputs: lambda x: (x * 2,) * 2, None)
    assert "share the storage" in verdict.detail


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[2::2].copy_(x[:-2:2]),
        lambda x: x.unfold(0, 2, 1).add_(1),
        lambda x: torch._foreach_add_([x[:4], x[2:]], 1),
    ],
)
def test_writes_that_depend_on_order_are_refused(write):
    with pytest.raises(UndefinedResult), RefuseUndefined():
        write(torch.ones(8))


def test_script_stands_alone(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(program_of("bump_(x)", "y = x + 1", results=("y",)).script("eager", None))
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("number", range(6))
def test_second_derivatives_match_eager(number, target):
    program = numbered_program(0, number, order=2)
    verdict = judge(program, "mutsafe", {"target": target})
    assert (verdict.outcome, verdict.uncompiled_because) == ("ok", ()), program.script("mutsafe", {"target": target})


def test_judge_notices_a_dropped_second_derivative():
    def impostor(x):
        return (x.detach().sin() + (x - x.detach()) * x.detach().cos(),)

    call = Call(buffers=(("buffer", "data(4, seed=0).requires_grad_()"),), arguments=(("x", "buffer"),))
    program = Program(("y = x.sin()",), ("y",), (call,), dynamic=False, training=True, tolerance=1e-4)
    verdicts = [judge(replace(program, order=order), lambda graph, inputs: impostor, None) for order in (1, 2)]
    assert [verdict.outcome for verdict in verdicts] == ["ok", "wrong"]
