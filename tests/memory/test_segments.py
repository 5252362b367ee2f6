"""Placement on bare integers."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from convws._memory.segments import best_fit, gaps


def place(capacity, taken, size, alignment=1):
    _, start = best_fit([(capacity, taken)], size, alignment)
    taken.append((start, start + size))
    return start


def test_the_smallest_gap_of_any_block_is_chosen():
    blocks = [(100, []), (100, [(0, 10), (40, 50), (70, 100)]), (19, [])]
    assert best_fit(blocks, 19, 1) == (2, 0)
    assert best_fit(blocks, 20, 1) == (1, 50)
    assert best_fit(blocks, 30, 1) == (1, 10)
    assert best_fit(blocks, 31, 1) == (0, 0)
    assert best_fit(blocks, 101, 1) is None


def test_cuts_alternate_between_the_ends():
    taken = []
    assert [place(100, taken, 10) for _ in range(5)] == [0, 90, 10, 80, 20]
    assert list(gaps(100, taken, 1)) == [(30, 80)]


def test_a_released_span_merges_with_both_neighbours():
    assert list(gaps(30, [(10, 20)], 1)) == [(0, 10), (20, 30)]
    assert list(gaps(30, [], 1)) == [(0, 30)]


def test_both_ends_keep_the_alignment():
    taken = []
    assert [place(1100, taken, 100, alignment=256) for _ in range(4)] == [0, 768, 256, 512]
    assert list(gaps(1100, taken, 256)) == [(1024, 1100)]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 50), min_size=2, max_size=12))
def test_a_chain_needs_only_its_largest_neighbouring_pair(sizes):
    capacity = max(map(sum, pairwise(sizes)))
    taken = []
    for size in sizes:
        del taken[:-1]
        assert 0 <= place(capacity, taken, size) <= capacity - size


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    capacity=st.integers(0, 200),
    alignment=st.sampled_from([1, 4, 16]),
    steps=st.lists(st.tuples(st.integers(1, 60), st.none() | st.integers(0, 9)), max_size=25),
)
def test_placement_agrees_with_a_map_of_every_byte(capacity, alignment, steps):
    taken = []
    for size, released in steps:
        if taken and released is not None:
            del taken[released % len(taken)]
        used = {byte for span in taken for byte in range(*span)}
        possible = [
            (0, start)
            for start in range(0, capacity - size + 1, alignment)
            if used.isdisjoint(range(start, start + size))
        ]
        found = best_fit([(capacity, taken)], size, alignment)
        assert found in (possible or [None])
        if found:
            taken.append((found[1], found[1] + size))
