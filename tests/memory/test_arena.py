"""Placements, against an independent overlap checker."""

import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convws.arena import place

BUFFERS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 5), st.integers(5, 9)), max_size=12)


@given(BUFFERS, st.none() | st.integers(0, 300), st.sampled_from([1, 3, 64]))
def test_live_buffers_share_no_byte(buffers, capacity, alignment):
    result = place(buffers, capacity, alignment)
    placed = [(at, *b) for at, b in zip(result.offsets, buffers) if at is not None]
    elements = [{(x, t) for x in range(at, at + n) for t in range(a, b)} for at, n, a, b in placed]
    assert all(a.isdisjoint(b) for a, b in combinations(elements, 2))
    assert all(at % alignment == 0 for at, *_ in placed)
    assert len(placed) == len(buffers) if capacity is None else result.size <= capacity


def network(shape, seed, steps=60):
    generator = random.Random(seed)
    buffers = []
    for step in range(steps):
        stop, depth = step + 2, step // 15
        if shape == "residual" and step % 3 == 0:
            stop = step + 4
        if shape == "unet":
            depth = min(step, steps - 1 - step) // 6
            if step % 6 == 5 and step < steps // 2:
                stop = steps - step + 1
        buffers.append(((generator.choice([1, 1, 2]) << 20) >> depth, step, stop))
        buffers.append((generator.randrange(1 << 20), step, step + 1))
    return buffers


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", ["chain", "residual", "unet"])
def test_networks_come_near_the_bound(shape, seed):
    buffers = network(shape, seed)
    result = place(buffers)
    assert result.lower_bound <= result.size <= 1.05 * result.lower_bound
    assert place(buffers, result.size) == result


def test_huge_and_empty_buffers():
    result = place([(10**30, 0, 10**30), (1, 5, 6), (0, 0, 9), (7, 3, 3)])
    assert result.size == result.lower_bound == 10**30 + 1


def test_fragmentation_counts_only_what_had_room_in_total():
    result = place([(5, 0, 1), (3, 0, 1), (9, 0, 1)], capacity=8, alignment=8)
    assert (result.offsets, result.fragmented_bytes) == ((0, None, None), 3)


@pytest.mark.parametrize(
    ("buffer", "error"),
    [((-1, 0, 1), ValueError), ((1, 2, 1), ValueError), ((1.0, 0, 1), TypeError), (3, TypeError)],
)
def test_bad_buffers_are_named(buffer, error):
    with pytest.raises(error, match="buffer 0"):
        place([buffer])


def test_buffers_must_be_a_list():
    with pytest.raises(TypeError, match="buffers must be"):
        place(3)
