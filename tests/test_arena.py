"""Placements, against an independent overlap checker."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from convws.arena import place

BUFFERS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 5), st.integers(5, 9)), max_size=12)


@given(BUFFERS, st.none() | st.integers(0, 300), st.sampled_from([1, 3, 64]))
def test_live_buffers_share_no_byte(buffers, capacity, alignment):
    result = place(buffers, capacity, alignment)
    placed = [(at, *b) for at, b in zip(result.offsets, buffers) if at is not None]
    cells = [{(x, t) for x in range(at, at + n) for t in range(a, b)} for at, n, a, b in placed]
    assert all(a.isdisjoint(b) for a, b in combinations(cells, 2))
    assert all(at % alignment == 0 for at, *_ in placed)
    assert len(placed) == len(buffers) if capacity is None else result.size <= capacity
