"""`upfirdn` and `resample_poly` give SciPy's results, inside the budget."""

import inspect

import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal

from allocation import PYTHON_OBJECT_BYTES, peak_bytes
from convws.compat import scipy as signal
from convws.compat._scipy.extension import MODES

PADTYPES = (*MODES, "mean", "median", "minimum", "maximum")


def assert_as_scipy(name, *arguments, workspace_mb=1024, **keywords):
    ours = getattr(signal, name)(*arguments, workspace_mb=workspace_mb, **keywords)
    theirs = getattr(scipy.signal, name)(*arguments, **keywords)
    # SciPy takes the background away in the signal's own precision.
    is_rounded = arguments[-1] in PADTYPES[-4:] if isinstance(arguments[-1], str) else False
    rounded = arguments[0] if is_rounded and arguments[0].dtype.kind in "fc" else theirs
    tolerance = 50 * np.finfo(rounded.dtype).eps * abs(theirs).max(initial=1)
    assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)


def draw_signal(rng):
    shape = [int(rng.choice([1, 2, 5])) for _ in range(rng.integers(3))]
    shape.insert(axis := int(rng.integers(len(shape) + 1)), int(rng.choice([2, 7, 300, 9000])))
    dtype = np.dtype(rng.choice(["f4", "f4", "f8", "i2", "c8"]))
    x = rng.uniform(-50, 50, shape) + (1j * rng.uniform(0, 9, shape) if dtype.kind == "c" else 0)
    return x.astype(dtype)[..., :: rng.choice([1, -1])], axis


@pytest.mark.parametrize("name", ["upfirdn", "resample_poly"])
def test_signatures_are_scipys(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (signal, scipy.signal))
    assert [*ours] == [*theirs, "workspace_mb"]
    assert all(ours[each].default == theirs[each].default for each in theirs)


@pytest.mark.parametrize("mode", MODES)
def test_random_upfirdn(mode):
    rng = np.random.default_rng([*MODES].index(mode))
    for _ in range(12):
        (x, axis), (up, down) = draw_signal(rng), rng.choice([1, 1, 2, 3, 6, 37, 80], 2)
        h = rng.uniform(0, 1, rng.choice([1, 4, 25, 200])).astype(rng.choice(["f4", "f8"]))
        budget, cval = rng.choice([0, 1024]), rng.choice([0, 2.5])
        assert_as_scipy("upfirdn", h, x, up, down, axis, mode, cval, workspace_mb=budget)


@pytest.mark.parametrize("padtype", PADTYPES)
def test_random_resample_poly(padtype):
    rng = np.random.default_rng(PADTYPES.index(padtype))
    for up, down in ((160, 147), (1, 3), (2, 1), (6, 4), (147, 320)):
        (x, axis), budget = draw_signal(rng), rng.choice([0, 1024])
        window = [("kaiser", 5.0), "hann", rng.random(12)][rng.integers(3)]
        assert_as_scipy("resample_poly", x, up, down, axis, window, padtype, workspace_mb=budget)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_gap_reaches_only_the_outputs_that_it_is_part_of(value):
    h, x = np.ones(3200), np.ones(2000)
    x[1000] = value
    assert_array_equal(signal.upfirdn(h, x, 160, 147), scipy.signal.upfirdn(h, x, 160, 147))


def test_empty_signals():
    assert_as_scipy("upfirdn", [1.0, 2, 3], np.ones((2, 0)))
    assert_as_scipy("resample_poly", np.ones((0, 2)), 3, 2)
    assert_as_scipy("resample_poly", np.ones((9, 0)), 3, 2)


@pytest.mark.parametrize("padtype", ["constant", "mean", "line"])
def test_scratch_keeps_to_the_budget(padtype):
    def call():
        return signal.resample_poly(x, 2, 3, padtype=padtype, workspace_mb=1)

    x = np.ones((1_000_000, 2), "int16")
    assert call().nbytes + 2**20 + PYTHON_OBJECT_BYTES > peak_bytes(call)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"up": 1.5}, "up must be an integer"),
        ({"down": 0}, "must be >= 1"),
        ({"padtype": "zeros"}, "padtype must be one of"),
        ({"padtype": "mean", "cval": 1}, "cval has no effect"),
        ({"window": np.eye(2)}, "window must be 1-D"),
        ({"axis": 1}, "out of bounds"),
    ],
)
def test_bad_settings(keywords, error):
    with pytest.raises(ValueError, match=error):
        signal.resample_poly(np.ones(9), **{"up": 2, "down": 3, **keywords})


def test_a_tap_that_is_not_finite_does_not_meet_the_padding():
    arguments = np.arange(1.0, 6), 1, 2, 0, [1, 1, np.nan]
    assert_allclose(signal.resample_poly(*arguments), scipy.signal.resample_poly(*arguments))


@pytest.mark.parametrize("cval", [None, "3"])
def test_cval_must_be_a_number(cval):
    with pytest.raises(TypeError, match="cval must be a number"):
        signal.upfirdn([1.0, 1], [1.0, 2, 3], cval=cval)
