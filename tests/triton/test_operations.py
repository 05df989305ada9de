"""Every operation of the IR against eager, on the numbers where implementations differ."""

import itertools
import math

import pytest
import torch

from mutsafe_backend.ir.expr import INTEGER_TYPES, KERNEL_TYPES, TRANSCENDENTALS, Op, Scalar, apply, const, where
from mutsafe_backend.ir.values import Host

from .kernels import loops

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1 / 3, 1e-40, 1e-310, 7e4, 3e38, math.inf, -math.inf, math.nan]
SHARED = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "fmod")},
    **{name: getattr(torch, name) for name in ("eq", "ne", "lt", "le")},
}
BITWISE = {name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")}
BINARY = {*SHARED, *BITWISE, "div", "shl", "shr", "copysign", "pow", "atan2"} - {"neg", "abs", "not"}


def samples(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        return torch.tensor(FLOATS, dtype=torch.float64).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, 2, 7, 100, -2, -7, limits.min, limits.max]).to(dtype)


def pairs(left, right):
    return left.repeat_interleave(len(right)), right.repeat(len(left))


def evaluate(bench, expressions, *inputs):
    """The results of one kernel that stores each of `expressions(*elements)`."""
    over = loops(len(inputs[0]))
    bodies = expressions(*(bench.load(tensor, *over) for tensor in inputs))
    results = [torch.empty(len(inputs[0]), dtype=body.dtype) for body in bodies]
    bench.run(over, (), *(bench.define(result, over, body) for result, body in zip(results, bodies)))
    return results


def assert_identical(actual, expected, label=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}")
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan()), label


def compare(bench, table, a, b, check=assert_identical):
    def operands(name, *both):
        return both if name in BINARY else both[:1]

    results = evaluate(bench, lambda x, y: [apply(name, *operands(name, x, y)) for name in table], a, b)
    for (name, eager), result in zip(table.items(), results):
        expected = eager(*operands(name, a, b))
        if name in ("minimum", "maximum"):  # Eager does not settle which zero is the larger.
            result, expected = (result + 0.0, expected + 0.0) if a.is_floating_point() else (result, expected)
        check(result, expected, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_exact_float_operations(bench, dtype):
    table = SHARED | {name: getattr(torch, name) for name in ("div", "floor", "ceil", "trunc", "copysign")}
    table["rint"] = torch.round
    # Eager's vectorised fmod overflows on a large quotient, and its sqrt is not always the nearest number.
    table["fmod"] = lambda a, b: torch.stack([torch.fmod(x, y) for x, y in zip(a, b)])
    table["sqrt"] = lambda a: torch.tensor([math.sqrt(x) if x >= 0 else math.nan for x in a.tolist()], dtype=dtype)
    compare(bench, table, *pairs(samples(dtype), samples(dtype)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_transcendentals_are_within_a_few_units_in_the_last_place(bench, dtype):
    def close(actual, expected, name):
        limits = torch.finfo(dtype)
        tolerances = {"rtol": 5 * limits.eps, "atol": 4 * limits.tiny * limits.eps}
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{name}: {text}", **tolerances)

    table = {name: getattr(torch, name) for name in TRANSCENDENTALS}
    compare(bench, table, *pairs(samples(dtype), samples(dtype)), check=close)


@pytest.mark.parametrize("dtype", INTEGER_TYPES, ids=str)
def test_integers_wrap_truncate_and_keep_their_sign(bench, dtype):
    table = SHARED | BITWISE | {"div": lambda a, b: torch.div(a, b, rounding_mode="trunc")}
    compare(bench, table, *pairs(samples(dtype), samples(dtype)[1:-2]))
    shifts = {"shl": torch.bitwise_left_shift, "shr": torch.bitwise_right_shift}
    compare(bench, shifts, *pairs(samples(dtype), torch.tensor([0, 1, 8 * dtype.itemsize - 1], dtype=dtype)))


def test_logic(bench):
    table = BITWISE | {name: SHARED[name] for name in ("eq", "ne", "lt", "le", "minimum", "maximum")}
    compare(bench, table, *pairs(samples(torch.bool), samples(torch.bool)))


@pytest.mark.parametrize("source", KERNEL_TYPES, ids=str)
def test_casts(bench, source):
    x = samples(source)
    targets = [dtype for dtype in KERNEL_TYPES if dtype != source]
    for target, result in zip(targets, evaluate(bench, lambda a: [a.to(dtype) for dtype in targets], x)):
        defined = x.abs() < 100 if source.is_floating_point and target in INTEGER_TYPES else slice(None)
        assert_identical(result[defined], x.to(target)[defined], target)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_to_even_and_at_every_cast(bench, half):
    eps = torch.finfo(half).eps
    # The last is a tie only once it has been rounded to float32, as eager does first.
    x = torch.tensor([1 + eps / 2, 1 + 3 * eps / 2, 2 - eps / 4, 1 + eps / 2 + 1e-12], dtype=torch.float64)
    rounded, lost = evaluate(bench, lambda a: [a.to(half), a.to(half).to(torch.float64) - a], x)
    assert_identical(rounded, x.float().to(half))
    assert_identical(lost, x.float().to(half).double() - x)


def test_a_product_is_rounded_before_it_is_added(bench):
    x = torch.rand(64)
    (result,) = evaluate(bench, lambda a, square: [a * a - square], x, x * x)
    assert not result.any()


def test_constants_are_exact(bench):
    floats = itertools.product([-0.0, 0.1, 1e-40, math.inf, math.nan], KERNEL_TYPES[:4])
    cases = [*floats, (-(2**63), torch.int64), (2**31, torch.int64), (200, torch.uint8), (True, torch.bool)]
    results = evaluate(bench, lambda _: [const(*case) for case in cases], torch.zeros(3))
    for (number, dtype), result in zip(cases, results):
        assert_identical(result, torch.tensor([number] * 3, dtype=dtype), (number, dtype))
    x = torch.tensor([0.1 - 1e-12, 0.1, 0.1 + 1e-12], dtype=torch.float64)
    assert evaluate(bench, lambda a: [a < 0.1], x)[0].tolist() == [True, False, False]


def test_bitcasts(bench):
    x = torch.tensor([1.5, -0.0, math.inf])
    (bits,) = evaluate(bench, lambda a: [Op("bitcast", (a,), torch.int32)], x)
    (half,) = evaluate(bench, lambda a: [Op("bitcast", (a,), torch.bfloat16)], x.half())
    assert torch.equal(bits, x.view(torch.int32))
    assert_identical(half, x.half().view(torch.bfloat16))


def test_scalars_arrive_at_full_width(bench):
    real, whole, flag = (Scalar(Host("k"), dtype) for dtype in (torch.float64, torch.int64, torch.bool))
    reals, wholes = torch.empty((), dtype=torch.float64), torch.empty((), dtype=torch.int64)
    stores = bench.define(reals, (), real), bench.define(wholes, (), where(flag, whole, 0))
    bench.run((), (), *stores, given={real: 0.1, whole: 2**62 + 1, flag: True})
    assert (reals.item(), wholes.item()) == (0.1, 2**62 + 1)
