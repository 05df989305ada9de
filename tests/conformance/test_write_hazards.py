"""Writes whose source, or a later reader, needs the old contents of the destination."""

import concurrent.futures

import torch

from tests.support import conformance, mixed, ramp


@conformance
def test_delay_line_advances(compile):
    """Rows copied from a snapshot of earlier rows all get the old values."""

    def f(line, sample):
        line[2:] = line[:-2].clone()
        return line[-1] + sample

    line, sample = ramp(9, 3), -ramp(3)
    return line, compile(f)(line, sample)


@conformance
def test_mirror_after_indexed_write(compile):
    """An update that reads mirrored rows after an indexed write sees none of its own writes."""

    def f(grid, rows, patch):
        grid.index_copy_(0, rows, patch)
        grid.sub_(grid.flip(0))

    grid, rows, patch = ramp(6, 5), torch.tensor([4, 1]), -ramp(2, 5)
    compile(f)(grid, rows, patch)
    return grid, rows, patch


@conformance
def test_rows_permuted_from_own_snapshot(compile):
    """Indexed assignment from a clone of the target reads the clone, not the target."""

    def f(table, order):
        table[order] = table.clone()

    table, order = ramp(5, 3), torch.tensor([3, 4, 0, 1, 2])
    compile(f)(table, order)
    return table, order


@conformance
def test_repeated_index_doubles_once(compile):
    """A gathered row added to itself is doubled once, however often its index repeats."""

    def f(table, picks):
        picks = picks - 3
        table[picks] += table[picks]

    table, picks = ramp(3, 20), torch.tensor([[4, 4, 4]])
    compile(f, dynamic=True)(table, picks)
    return table, picks


@conformance
def test_columns_swapped_in_reshaped_clone(compile):
    """Swapping columns in a reshaped clone leaves the original alone."""

    def f(flat):
        boxes = flat.clone().reshape(-1, 3)
        boxes[:, [1, 2]] = boxes[:, [2, 1]]
        return boxes

    flat = ramp(6, dtype=torch.int64)
    return flat, compile(f)(flat)


@conformance
def test_result_survives_same_op_in_place(compile):
    """A result keeps its value when the same operation is then applied in place to its operand."""

    def f(level):
        root = level.sqrt()
        level.sqrt_()
        return root

    level = torch.tensor(81.0)
    return level, compile(f)(level)


@conformance
def test_scatter_result_survives_reset(compile):
    """An out-of-place scatter is unaffected by a later reset of the tensor it started from."""

    def f(board, row):
        patched = torch.select_scatter(board, row, 0, 2)
        board.fill_(-1)
        return patched

    board, row = ramp(5, 3), ramp(3) * 50
    return board, row, compile(f)(board, row)


@conformance
def test_snapshot_between_two_writes(compile):
    """A clone taken between two in-place writes holds the first write only."""

    def f(score, banned):
        score.index_fill_(1, banned, -40.0)
        snapshot = score.clone()
        score.clamp_(0, 6)
        return snapshot

    score, banned = ramp(3, 5), torch.tensor([0, 3])
    return score, compile(f)(score, banned)


@conformance
def test_complex_view_keeps_buffer_alive(compile):
    """Memory still reachable through a complex view is not reused for another result."""

    def f(pairs):
        wave = torch.view_as_complex(pairs * 2)
        shifted = torch.view_as_real(wave) - 5
        return shifted, torch.view_as_real(wave + 3)

    pairs = ramp(5, 2)
    return pairs, compile(f)(pairs)


@conformance
def test_times_one_is_a_copy(compile):
    """x * 1 must keep the values from before a mutation of an overlapping input."""

    def f(x, y):
        y.add_(-1)
        copy = x * 1
        x.add_(3)
        return copy

    base = mixed(8)
    return compile(f)(base, base[1:5]), base


@conformance
def test_foreach_update_of_complex_tensors(compile):
    """An in-place foreach update works on complex tensors."""

    def f(waves):
        torch._foreach_mul_(waves, 2 - 1j)

    waves = [torch.complex(ramp(3), -ramp(3)), torch.complex(ramp(2, 2), ramp(2, 2))]
    compile(f)(waves)
    return waves


@conformance
def test_calls_from_several_threads(compile):
    """Concurrent calls share no scratch memory, and earlier results stay valid."""
    f = compile(lambda x, w: ((x - x.mean(0)) @ w).softmax(-1))
    w, xs = torch.randn(64, 64) / 8, [torch.randn(200, 64) for _ in range(32)]
    f(xs[0], w)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda x: f(x, w), xs))


@conformance
def test_last_write_to_a_repeated_index_wins_even_if_it_restores_the_old_value(compile):
    def f(x, places, values):
        x[places] = torch.where(values > x[places], values, x[places])

    x = torch.zeros(3, device="cpu")  # On a GPU any of the writes may win.
    compile(f)(x, torch.tensor([1, 1], device="cpu"), torch.tensor([5.0, -1.0], device="cpu"))
    return x


@conformance
def test_product_accumulated_into_its_own_addend(compile):
    total = ramp(3, 3)
    compile(lambda total, x: torch.addmm(total, x.sin(), x, out=total))(total, ramp(3, 3))
    return total
