"""A plan holds no live Python object, so it can be stored, and checked and run after it is loaded."""

import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend import backend
from mutsafe_backend.frontend.source import SourceLine
from mutsafe_backend.ir.expr import Load
from mutsafe_backend.ir.index import Var
from mutsafe_backend.ir.plan import Launch
from mutsafe_backend.runtime.names import name_of, resolve

from ..support import Compiler, assert_same
from . import corpus
from .building import Sketch, define, load, tensor
from .verdicts import assert_accepted

_LEAVES = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def contents(item, seen):
    """The item and everything that it holds, cached attributes included."""
    if id(item) not in seen:
        seen[id(item)] = item
        yield item
        if type(item) in (list, tuple, frozenset, dict):
            parts = [*item, *item.values()] if type(item) is dict else item
        else:
            parts = vars(item).values() if is_ir(item) else ()
        for part in parts:
            yield from contents(part, seen)


def is_ir(item):
    return dataclasses.is_dataclass(type(item)) and type(item).__module__.startswith("mutsafe_backend.ir.")


def live_objects(plan):
    plain = (*_LEAVES, SourceLine, list, tuple, frozenset, dict)
    return [item for item in contents(plan, {}) if type(item) not in plain and not is_ir(item)]


def stored(plan):
    return pickle.loads(pickle.dumps(plan))


def constants_and_subgraphs(x, y, index):
    shifted = x + torch.tensor([1.0, 2.0, 3.0, 4.0])
    return torch.cond(x.sum() > 0, lambda a, b: a @ b, lambda a, b: a - b, (shifted, y))


def library_arguments(x, y, index):
    image = F.conv2d(x.expand(2, 4, 4, 4).contiguous(memory_format=torch.channels_last), y.view(4, 4, 1, 1), stride=2)
    return image, torch.fft.fft(x, norm="ortho") * 1j, torch.randint(9, (3,), dtype=torch.int16)


def effects_and_numbers(x, y, index):
    torch.ops.aten._print("")
    return x * (y.sum().item() * 2 + 1) + x.as_strided((4,), (2,), 1).sort().values


CASES = [
    *(corpus.pieces, corpus.cache, corpus.custom_operators, corpus.random_numbers, corpus.found_sizes),
    *(constants_and_subgraphs, library_arguments, effects_and_numbers),
]


def test_the_walk_notices_a_live_object():
    plan = Sketch(tensor("x", 4)).plan([{"key": (torch.ops.aten.mm.default,)}])
    assert live_objects(plan) == [torch.ops.aten.mm.default]


def test_the_plans_of_the_corpus_are_plain_and_pass_the_checker_after_pickling(compiled_corpus):
    for compilation in compiled_corpus:
        assert live_objects(compilation.plan) == []
        assert_accepted(stored(compilation.plan))


@pytest.fixture
def compile_by_pickle(monkeypatch):
    """A compiler that stores and loads each plan, checks it again, and runs what it loaded."""
    built, build = [], backend.build_launcher

    def build_from_pickle(plan, *args, **kwargs):
        assert live_objects(plan) == []
        built.append(stored(plan))
        assert_accepted(built[-1])
        return build(built[-1], *args, **kwargs)

    monkeypatch.setattr(backend, "build_launcher", build_from_pickle)
    yield Compiler(target="c", strict=True)
    assert any(isinstance(work, Launch) for plan in built for work in plan.work)


@pytest.mark.parametrize(("program", "dynamic"), [*((each, False) for each in CASES), (corpus.shift, True)])
def test_a_pickled_plan_gives_eagers_results(program, dynamic, compile_by_pickle):
    def run(function):
        torch.manual_seed(0)
        inputs = corpus.arguments()
        return function(*inputs), inputs

    assert_same(run(program), run(compile_by_pickle(program, fullgraph=True, dynamic=dynamic)))


def test_a_pickled_plan_raises_eagers_error(compile_by_pickle):
    with pytest.raises(IndexError, match=r"out of bounds .* in aten\.index_select"):
        compile_by_pickle(torch.index_select)(torch.ones(4, 4), 0, torch.tensor([1, 4]))


def test_terms_come_back_interned_however_deep():
    x, y, i = tensor("x", 8), tensor("y", 4), Var("i", 4)
    body = load(x, i * 2 + 1)
    for _ in range(5000):
        body = body * 3
    (statement,) = stored(Sketch(x).launch(define(y, [i], i, body)).plan(y)).program.nodes
    (found,) = statement.loads
    assert found.address is i * 2 + 1 and found is Load(found.value, i * 2 + 1, found.mask, found.dtype)
    assert statement.body is statement.body.args[0] * 3


def test_a_name_resolves_to_the_very_object_or_is_not_given():
    for item in (torch.ops.aten.add.Tensor, torch.ops.higher_order.cond, torch.sym_max, pow, IndexError):
        assert resolve(name_of(item)) is item

    def pow_():
        """A function that only shares its name with a builtin."""

    pow_.__name__ = "pow"
    assert name_of(pow_) is None and name_of(torch.Generator()) is None
    with pytest.raises(LookupError, match=r"absent\.op\.default"):
        resolve("absent.op.default")
