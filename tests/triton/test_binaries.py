"""What only the compiled kernel can show. None of this needs a GPU."""

import re

import pytest
import torch

from mutsafe_backend.codegen.triton import emit
from mutsafe_backend.ir.expr import EXACT_FUNCTIONS, TRANSCENDENTALS, Reduce, apply
from mutsafe_backend.ir.index import Lookup, Symbol

from .kernels import Bench, compile_for, loops

ROWS, COLUMNS = 4096, 768
F32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture
def bench():
    return Bench("cuda:0")


def ghost(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launcher(*kernels):
    return emit([kernels])[0].launch


def assembly(*kernels):
    (variant,) = launcher(*kernels).expected()
    return compile_for("sm_90", variant).asm["ptx"]


def pointwise(bench, function, *shape, dtype=F32):
    over = loops(*shape)
    body = function(bench.load(ghost(*shape, dtype=dtype), *over).to(F32)).to(dtype)
    return bench.kernel(over, (), bench.define(ghost(*shape, dtype=dtype), over, body))


def transposed(bench, dtype):
    i, j = over = loops(ROWS, COLUMNS)
    element = bench.load(ghost(COLUMNS, ROWS, dtype=dtype), j, i)
    return bench.kernel(over, (), bench.define(ghost(ROWS, COLUMNS, dtype=dtype), over, element))


def embedding(bench, dtype):
    i, j = over = loops(ROWS, COLUMNS)
    row = Lookup(bench.load(ghost(ROWS, dtype=torch.int64), i), 50000)
    element = bench.load(ghost(50000, COLUMNS, dtype=dtype), row, j)
    return bench.kernel(over, (), bench.define(ghost(ROWS, COLUMNS, dtype=dtype), over, element))


def column_sum(bench, dtype):
    i, j = loops(COLUMNS, ROWS)
    total = Reduce("add", (j,), bench.load(ghost(ROWS, COLUMNS, dtype=dtype), j, i).to(F32))
    return bench.kernel((i,), (j,), bench.define(ghost(COLUMNS), (i,), total))


def norm_backward(bench, dtype, columns=COLUMNS):
    i, j = loops(ROWS, columns)
    x, gradient = (bench.load(ghost(ROWS, columns, dtype=dtype), i, j).to(F32) for _ in range(2))
    scaled = gradient * bench.load(ghost(columns, dtype=dtype), j).to(F32)
    result = (scaled - x * Reduce("add", (j,), scaled * x)).to(dtype)
    partial = bench.partial(ghost(ROWS // 16, columns), (i,), (j,), gradient * x, "add", 16)
    return bench.kernel((i,), (j,), bench.define(ghost(ROWS, columns, dtype=dtype), (i, j), result), partial)


def wide_norm_backward(bench, dtype):
    return norm_backward(bench, dtype, 32768)


@pytest.mark.parametrize("dtype, architecture", [(F32, "sm_90"), (BF16, "sm_90"), (BF16, "gfx942")], ids=str)
@pytest.mark.parametrize("build", [transposed, embedding, column_sum, norm_backward, wide_norm_backward])
def test_accesses_are_128_bits_wide_and_nothing_spills(bench, build, dtype, architecture):
    from benchmarks.triton_binaries import inspect

    facts = inspect(launcher(build(bench, dtype)).kernels[0], architecture)
    assert (facts.width, facts.spilled_bytes) == (128, 0)


def access_widths(ptx):
    return {int(lanes or 1) * int(bits) for lanes, bits in re.findall(r"(?:ld|st)\.global(?:\.v(\d))?\.b(\d+)", ptx)}


def test_shared_launches_and_sizes_given_at_run_time_keep_wide_accesses(bench):
    shared = [pointwise(bench, lambda x: x + 1, length, dtype=BF16) for length in (1000, 24, 4104)]
    assert access_widths(assembly(*shared)) == {128}
    i, j = over = loops(Symbol("n", 2, 100), width := Symbol("m", 2, 640))
    body = bench.load(ghost(), address=i * width + j) + bench.load(ghost(), address=j)
    assert access_widths(
        assembly(bench.kernel(over, (), bench.define(ghost(), over, body, address=i * width + j)))
    ) == {128}


def test_a_long_tensor_of_odd_length_has_wide_accesses_but_for_its_end(bench):
    assert access_widths(assembly(pointwise(bench, lambda x: x + 1, 100_001, dtype=BF16))) == {128, 16}


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_a_few_short_rows_have_wide_accesses(bench, architecture):
    from benchmarks.triton_binaries import inspect

    i, j = loops(3, 32)
    total = Reduce("add", (j,), bench.load(ghost(3, 32), i, j))
    kernel = bench.kernel((i,), (j,), bench.define(ghost(3), (i,), total))
    assert inspect(launcher(kernel).kernels[0], architecture).width == 128


def test_a_run_of_rows_loads_the_next_ones_before_it_reduces_these(bench):
    def loads(ptx):
        return len(re.findall(r"ld\.global", ptx))

    ptx = assembly(norm_backward(bench, BF16))
    before, loop = re.split(r"\n\$L__BB\w+:[^\n]*Loop Header", ptx)
    # Before the loop come the weight and the first rows; in it, the two streams' next rows.
    assert loads(before) * 2 == loads(loop[: loop.index("shfl")]) * 3 > 0


def test_only_what_a_later_pass_loads_again_is_kept_in_the_cache(bench):
    policies = re.compile(r"ld\.global\S*(evict_\w+)")
    assert set(policies.findall(assembly(wide_norm_backward(bench, F32)))) == {"evict_last", "evict_first"}
    assert not policies.search(assembly(norm_backward(bench, F32)))


def test_blocks_that_fit_need_no_masks(bench):
    masked = re.compile(r"@%p\d+ (ld|st)\.global")
    assert not masked.search(assembly(pointwise(bench, lambda x: x + 1, ROWS, COLUMNS)))
    assert masked.search(assembly(pointwise(bench, lambda x: x + 1, ROWS + 1, COLUMNS)))


def test_arithmetic_is_neither_approximated_nor_contracted_nor_flushed(bench):
    ptx = assembly(pointwise(bench, lambda x: apply("floor", apply("sqrt", x * x + x) / x), 1024))
    assert "div.rn.f32" in ptx and "sqrt.rn.f32" in ptx
    assert not re.search(r"approx|div\.full|fma\.|\.ftz", ptx)


def test_a_check_is_a_device_assert_whatever_its_message(bench):
    over = loops(1024)
    check = bench.check(over, bench.load(ghost(1024, dtype=torch.int32), *over) + 1 < 9, 'it\'s "bad" \\\n{é}')
    assert "__assertfail" in assembly(bench.kernel(over, (), check))
    assert "__assertfail" not in assembly(pointwise(bench, lambda x: x + 1, 1024))


@pytest.mark.parametrize("rows, is_wide", [(2**15 - 2**6, False), (2**15 + 1, True), (2**17, True)])
def test_indices_have_64_bits_only_where_32_would_overflow(bench, rows, is_wide):
    for kernel in (pointwise(bench, lambda x: x + 1, rows, 2**16), pointwise(bench, lambda x: x + 1, rows * 2**16)):
        (variant,) = launcher(kernel).expected()
        assert ("i64" in variant.constants) == is_wide
        assert access_widths(compile_for("sm_90", variant).asm["ptx"]) == {128}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_100", "gfx942"])
def test_every_function_exists_on_every_architecture(bench, architecture):
    over, stores = loops(64), []
    for dtype in (F32, torch.float64):
        x = bench.load(ghost(64, dtype=dtype), *over)
        for name in (*EXACT_FUNCTIONS, *TRANSCENDENTALS, "fmod"):
            x = apply(name, x, x + 1) if name in ("copysign", "pow", "atan2", "fmod") else apply(name, x)
        stores.append(bench.define(ghost(64, dtype=dtype), over, x))
    (variant,) = launcher(bench.kernel(over, (), *stores)).expected()
    assert compile_for(architecture, variant._replace(constants=(0, "i32", 128))).kernel


def test_the_text_does_not_depend_on_names(bench):
    def text(name):
        i, j = loops(8, width := Symbol(name, 2, 64))
        total = Reduce("add", (j,), bench.load(ghost(), address=i * width + j))
        return emit([[bench.kernel((i,), (j,), bench.define(ghost(8), (i,), total))]])[0].sources

    assert text("s0") == text("u7")
