"""The overlap arithmetic, against sets of addresses."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from mutsafe_backend.footprint import Footprint, collisions

footprints = st.builds(
    lambda start, axes, width: Footprint.at(start * width, [n for n, _ in axes], [s for _, s in axes], width),
    st.integers(0, 12),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3),
    st.sampled_from([1, 2, 4]),
)
quickly = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def addresses(footprint):
    steps = ([n * stride for n in range(size)] for size, stride in footprint.axes)
    return [footprint.start + sum(offsets) for offsets in itertools.product(*steps)]


@quickly
@given(st.lists(footprints, min_size=2, max_size=4))
def test_collisions_are_exact(tensors):
    sets = [set(addresses(each)) for each in tensors]
    expected = {(a, b) for a in (0, 1) for b in range(len(sets)) if a != b and sets[a] & sets[b]}
    assert set(collisions(tensors, {0, 1})) == expected


@quickly
@given(footprints, footprints)
def test_what_is_claimed_of_a_footprint_holds(outer, inner):
    covered = addresses(outer)
    assert outer.may_overlap_itself() or len(set(covered)) == len(covered)
    assert not outer.is_dense() or len(covered) == outer.length
    assert not outer.contains(inner) or set(addresses(inner)) <= set(covered)


def test_large_interleaved_views_are_told_apart():
    def columns(first, count):
        return Footprint.at(4 * first, (10**6, count), (4096, 1), 4)

    assert not columns(0, 2048).overlaps(columns(2048, 2048))
    assert columns(0, 2049).overlaps(columns(2048, 2048))
