"""Generated programs on their way to a GPU."""

from dataclasses import replace

from tests.support.no_values import ignoring_values

from .generate import on_device
from .judge import judge
from .program import Call
from .test_generated_programs import program_of


def test_a_gpu_is_spared_the_call_with_a_bad_index():
    program = program_of("last = x[bad]", results=("last",))
    (call,) = program.calls
    calls = tuple(Call(call.buffers, (*call.arguments, ("bad", f"torch.tensor([{at}])"))) for at in (10**6, 1))
    program = replace(program, calls=calls)
    assert on_device(program, "cpu").calls == calls and on_device(program, "cuda").calls == calls[1:]
    assert "set_default_device('cuda')" in on_device(program, "cuda").script("mutsafe", None)


def test_without_values_all_else_is_still_compared():
    def outcome(impostor):
        return judge(program_of("y = x * 1", results=("y",)), lambda graph, inputs: impostor, None).outcome

    with ignoring_values():
        assert outcome(lambda x: (x * 2,)) == "ok"
        for impostor in (lambda x: (x.double(),), lambda x: (x.repeat_interleave(2)[::2],), lambda x: (x,)):
            assert outcome(impostor) == "wrong"
