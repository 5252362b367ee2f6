"""No byte outside an argument is touched. A failure here is a segmentation fault."""

import ctypes
import errno
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algorithms import assert_matches
from guard_pages import guarded_copy, needs_mprotect
from problems import NAMED, SMALL
from strategies import budgets_mb, problems

pytestmark = [needs_mprotect, pytest.mark.parametrize("side", ["before", "after"])]


def check_beside_guard_pages(problem, side, dtype, **settings):
    arrays = [guarded_copy(array, side) for array in problem.integers(dtype)]
    out = guarded_copy(np.full(problem.expected.shape, np.nan, dtype), side)
    problem.run(*arrays, out=out, **settings)
    assert_matches(out, problem.expected, settings["algorithm"])


@given(data=st.data(), budget=budgets_mb)
def test_drawn_geometry(operation, algorithm, side, data, budget):
    problem = data.draw(problems(operation))
    check_beside_guard_pages(problem, side, "float32", algorithm=algorithm, workspace_mb=budget)


@pytest.mark.parametrize("name", NAMED)
def test_named_layer(name, algorithm, dtype, side):
    check_beside_guard_pages(NAMED[name], side, dtype, algorithm=algorithm)


@pytest.mark.parametrize("name", SMALL)
def test_channels_last(name, algorithm, side):
    problem = SMALL[name]
    x, w, bias = problem.integers()
    expected = np.moveaxis(problem.expected, 1, -1)
    x = guarded_copy(np.moveaxis(x, 1, -1), side)
    out = guarded_copy(np.full(expected.shape, np.nan, "float32"), side)
    problem.run(x, w, bias, out=out, channels_last=True, algorithm=algorithm)
    assert_matches(out, expected, algorithm)


@pytest.mark.parametrize("name", SMALL)
def test_layer_on_borrowed_weights(name, algorithm, side):
    problem = SMALL[name]
    x, w, bias = (guarded_copy(array, side) for array in problem.integers())
    layer = problem.layer(w, bias, copy=False, algorithm=algorithm)
    assert_matches(layer(x), problem.expected, algorithm)


def test_guard_page_starts_at_the_very_next_byte(side):
    """The control. write() reports an unreadable address instead of crashing on it."""
    array = guarded_copy(np.zeros(5, "float32"), side)
    first, last = array.ctypes.data, array.ctypes.data + array.nbytes - 1
    inside, outside = (first, first - 1) if side == "before" else (last, last + 1)
    write = ctypes.CDLL(None, use_errno=True).write
    write.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        assert write(writer, inside, 1) == 1
        assert (write(writer, outside, 1), ctypes.get_errno()) == (-1, errno.EFAULT)
