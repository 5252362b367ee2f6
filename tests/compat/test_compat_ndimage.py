"""The ndimage drop-ins give SciPy's results, on any kind of array and inside the budget."""

import functools
import importlib
import inspect
import itertools

import dask.array
import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose, assert_array_equal

import convws
import fuzz_filters
from allocation import PYTHON_OBJECT_BYTES, peak_bytes
from convws.compat import ndimage
from fuzz_filters import MODES, Sliced
from guard_pages import guarded_bytes, guarded_copy, needs_mprotect
from targets import forced_target

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 4096, (300, 700), "uint16")
CALLS = {
    "gaussian_filter": {"sigma": (2, 3)},
    "uniform_filter": {"size": (31, 4), "origin": (-9, 1)},
    "convolve": {"weights": RNG.normal(1, 1, (5, 4)) / 20, "origin": (2, -1)},
}


def both(name, x, **keywords):
    """Return our result and SciPy's."""
    theirs = getattr(scipy.ndimage, name)(np.array(x), **keywords)
    return getattr(ndimage, name)(x, **keywords), theirs


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_are_scipys(name):
    def described(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    *ours, budget, progress = described(ndimage)
    if (theirs := described(scipy.ndimage))[-1][0] == "kwargs":  # which go to `gaussian_filter`
        theirs[-1:] = [("truncate", budget[1], 4.0), ("radius", budget[1], None)]
    assert (ours, budget[0], progress[0]) == (theirs, "workspace_mb", "progress")


@pytest.mark.parametrize("module", ["ndimage", "scipy"])
def test_a_missing_name_is_referred_to_scipy(module):
    with pytest.raises(ImportError, match=r"'medfilt'.*import it from scipy\."):
        exec(f"from convws.compat.{module} import medfilt")
    with pytest.raises(AttributeError, match=r"'medfilt'.*import it from scipy\."):
        _ = importlib.import_module(f"convws.compat.{module}").medfilt


@pytest.mark.parametrize("first", range(0, 120, 60))
def test_random_derivatives(first):
    for seed in range(first, first + 60):
        fuzz_filters.check(seed, names=fuzz_filters.OTHERS)


DERIVATIVES = {
    "sobel": {},
    "laplace": {"mode": ["wrap", "mirror"]},
    "gaussian_laplace": {"sigma": 2, "mode": ["wrap", "reflect"]},
    "gaussian_gradient_magnitude": {"sigma": (1, 2)},
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_keep_no_whole_temporary(name):
    x = RNG.random((1200, 1500), "float32")
    call = functools.partial(getattr(ndimage, name), x, output=x.copy(), **DERIVATIVES[name])
    assert_array_equal(call(workspace_mb=1), getattr(scipy.ndimage, name)(x, **DERIVATIVES[name]))
    assert peak_bytes(lambda: call(workspace_mb=1)) < 2**20 + PYTHON_OBJECT_BYTES


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_of_lazy_arrays_and_in_models(name):
    ours = functools.partial(getattr(ndimage, name), **DERIVATIVES[name])
    theirs = getattr(scipy.ndimage, name)(x := RNG.random((70, 90), "f"), **DERIVATIVES[name])
    assert_array_equal(ours(dask.array.from_array(x, (30, 40))).compute(), theirs)
    assert_allclose(convws.Network(ours)(x), theirs, atol=1e-5)


@pytest.mark.parametrize("is_in_file", [False, True])
@pytest.mark.parametrize("name", [*CALLS, *DERIVATIVES])
def test_progress_rises_to_its_total(name, is_in_file):
    reports, x = [], Sliced(IMAGE, (50, 50)) if is_in_file else IMAGE
    keywords = {**(CALLS | DERIVATIVES)[name], "workspace_mb": 0.5}
    getattr(ndimage, name)(x, progress=lambda *report: reports.append(report), **keywords)
    done, totals = zip(*reports)
    assert list(done) == sorted(done)
    assert set(totals) == {done[-1]}
    assert len(reports) > 1 or not is_in_file


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_random_calls(first):
    for seed in range(first, first + 50):
        fuzz_filters.check(seed)


@pytest.mark.slow
def test_random_calls_on_wider_vectors():
    with forced_target("avx512"):
        for seed in range(30):
            fuzz_filters.check(seed, ["f8"])


@pytest.mark.parametrize("order", range(5))
def test_derivatives_of_gaussians(order):
    ours, theirs = both("gaussian_filter", IMAGE / 4096, sigma=1.7, order=(order, 1))
    assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(("value", "sigma"), [(255, 2), (1, 2.5)])
def test_a_gaussian_keeps_a_flat_float32_image(value, sigma):
    x = np.full((64, 64), value, "float32")
    assert_array_equal(ndimage.gaussian_filter(x, sigma), x, strict=True)


def test_a_large_mean_keeps_a_flat_float32_image():
    x = np.full((128, 128), 1000.1, "float32")
    assert_array_equal(ndimage.convolve(x, np.full((101, 101), 1 / 101**2)), x, strict=True)


SMOOTHING = {
    "convolve": {"weights": np.full((7, 9), 1 / 63)},
    "correlate": {"weights": RNG.dirichlet(np.ones(30)).reshape(5, 6)},
    "convolve1d": {"weights": np.full(301, 1 / 301)},
    "correlate1d": {"weights": RNG.dirichlet(np.ones(12)), "axis": 0},
    "gaussian_filter": {"sigma": (2.5, 11)},
    "gaussian_filter1d": {"sigma": 3.3},
    "uniform_filter": {"size": (7, 101)},
}


def filtered_by_route(route, name, x, **keywords):
    call = functools.partial(getattr(ndimage, name), workspace_mb=0, **keywords)
    if route == "dask":
        lazy = pytest.importorskip("dask.array").from_array(x, (50, 400))
        return call(lazy).compute(scheduler="synchronous")
    if route == "memory":
        return call(x)
    y = x.copy()
    array = Sliced(y, (16, 16)) if route == "file" else y
    call(array, output=array)
    return y


@pytest.mark.parametrize("route", ["memory", "in place", "file", "dask"])
@pytest.mark.parametrize("name", SMOOTHING)
def test_smoothing_keeps_flat_regions_and_the_range(name, route):
    values = [1, 255, 1000.1, 1e-40, np.finfo("float32").max]
    for mode, value in zip(MODES, np.float32(values), strict=True):
        x = np.full((100, 800), value)
        x[:20, :100] = 0
        x = np.roll(x, (15, 160), (0, 1))
        y = filtered_by_route(route, name, x, mode=mode, cval=value, **SMOOTHING[name])
        assert_array_equal(y[50:, 420:], x[50:, 420:], strict=True)
        assert 0 <= y.min() < y.max() == value


@pytest.mark.parametrize("name", SMOOTHING)
def test_a_mask_is_ignored_as_in_scipy(name):
    x = np.ma.masked_less(IMAGE[:40].astype("float32"), 1000)
    keywords = dict(SMOOTHING[name])
    if "weights" in keywords:
        keywords["weights"] = np.ma.masked_greater(keywords["weights"], 0.01)
    ours, theirs = (getattr(module, name)(x, **keywords) for module in (ndimage, scipy.ndimage))
    assert type(ours) is type(theirs) is np.ndarray
    assert_array_equal(ours, theirs, strict=True)
    output = x.copy()
    assert getattr(ndimage, name)(x, output=output, **keywords) is output
    assert_array_equal(output.data, theirs)
    assert_array_equal(output.mask, x.mask)


@pytest.mark.parametrize("route", ["file", "dask"])
def test_masked_slices_are_refused(route):
    with pytest.raises(TypeError, match="mask would be ignored"):
        filtered_by_route(route, "gaussian_filter", np.ma.masked_less(IMAGE, 1000), sigma=1)


def test_a_kernel_that_is_symmetric_but_for_rounding():
    """SciPy sums it in pairs. It would do so to any kernel of tiny weights, which is wrong."""
    weights = np.hanning(9) / 4 + np.arange(9) * 2e-17
    assert (weights != weights[::-1]).any()
    assert_array_equal(*both("correlate1d", IMAGE / 3, weights=weights), strict=True)
    assert_allclose(ndimage.correlate1d([0, 1e20, 0], [1e-20, 2e-20, 3e-20]), [3, 2, 1])


def test_integers_are_truncated_after_each_pass_as_in_scipy():
    """Flat regions are where the last bit of a sum decides."""
    steps = np.arange(200, dtype="uint16").repeat(40) * np.ones((30, 1), "uint16")
    for sigma in (0.7, 1, 2.5):
        assert_array_equal(*both("gaussian_filter", steps, sigma=sigma), strict=True)


def test_integers_beyond_the_mantissa_and_below_zero():
    x = np.array([2**62, 3 * 2**52, 5, 0, 2**40 + 1], "uint64")
    assert_array_equal(ndimage.correlate1d(x, [2]), 2 * x, strict=True)
    assert ndimage.correlate1d(x, [-1])[2] == 2**64 - 5


def test_float32_is_summed_in_float64_where_weights_cancel():
    x = (1e6 + IMAGE / 16).astype("float32")
    assert_array_equal(*both("correlate1d", x, weights=[0.3, -0.7, 0.4]), strict=True)


def test_a_mean_keeps_nans_and_outliers_in_their_boxes():
    x = np.ones((2, 500))
    x[:, 100] = np.nan, 1e30
    y = ndimage.uniform_filter(x, (1, 77))
    assert_array_equal(np.flatnonzero((y != 1).any(0)), np.arange(62, 139))


def test_zeros_of_a_kernel_are_no_part_of_its_footprint():
    x = np.where(IMAGE < 9, np.nan, IMAGE)
    assert_array_equal(*both("correlate", x, weights=[[0, 1, 0], [1, -4, 1], [0, 1, 0]]))


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (2, 1, 1)])
def test_the_smallest_arrays(shape):
    x = np.full(shape, 3.0)
    assert_array_equal(*both("gaussian_filter", x, sigma=1, mode="constant"), strict=True)
    assert_array_equal(*both("convolve", x, weights=np.full((2,) * x.ndim, 2)), strict=True)
    assert_array_equal(*both("convolve", x, weights=np.zeros((2,) * x.ndim)), strict=True)


@pytest.mark.parametrize("workspace_mb", [0, 1])
@pytest.mark.parametrize("is_in_file", [False, True])
def test_in_place(is_in_file, workspace_mb):
    for (name, keywords), mode in itertools.product(CALLS.items(), MODES):
        x = IMAGE.copy()
        array = Sliced(x, (16, 16)) if is_in_file else x
        call = getattr(ndimage, name)
        assert call(array, output=array, mode=mode, workspace_mb=workspace_mb, **keywords) is array
        assert_array_equal(x, getattr(scipy.ndimage, name)(IMAGE, mode=mode, **keywords))


@pytest.mark.parametrize("shift", [0, 40])
def test_two_maps_of_one_file(shift, tmp_path):
    np.save(path := tmp_path / "x.npy", IMAGE)
    x, y = np.load(path, "r")[: 300 - shift], np.load(path, "r+")[shift:]
    with pytest.raises(ValueError, match="out overlaps x"):
        convws.conv(x[None], np.ones((1, 1, 1, 1)), out=y[None])
    ndimage.gaussian_filter(x, 3, output=y, workspace_mb=0)
    assert_array_equal(y, scipy.ndimage.gaussian_filter(IMAGE[: 300 - shift], 3))


@pytest.mark.parametrize("is_in_file", [False, True])
def test_a_pools_limit_refuses_before_any_write(is_in_file):
    convws.set_default_pool(convws.WorkspacePool(limit_mb=0.25))
    x = RNG.normal(size=(40, 30_000))
    y = x.copy()
    array = Sliced(y, (8, 8)) if is_in_file else y
    with pytest.raises(convws.WorkspaceError):
        ndimage.gaussian_filter(array, (1, 3000), output=array)
    assert_array_equal(y, x)


def test_an_output_that_overlaps_the_input_otherwise():
    x = IMAGE.copy()
    ndimage.gaussian_filter(x[:-50], 2, output=x[50:], workspace_mb=0)
    assert_array_equal(x[50:], scipy.ndimage.gaussian_filter(IMAGE[:-50], 2))


@pytest.mark.parametrize("place", ["memory", "in place", "file", "file in place"])
@pytest.mark.parametrize("name", CALLS)
def test_the_budget_is_kept(name, place):
    x = np.tile(IMAGE, (3, 3)).astype("float32")
    y = x if "in place" in place else np.empty_like(x)
    if "file" in place:
        x, y = Sliced(x, (64, 64)), Sliced(y, (64, 64))
        y = x if "in place" in place else y

    def call():
        convws.set_default_pool(convws.WorkspacePool())
        getattr(ndimage, name)(x, output=y, workspace_mb=2, **CALLS[name])

    call()
    assert 2**16 < peak_bytes(call) <= 2 * 2**20 + PYTHON_OBJECT_BYTES


def test_neither_budget_nor_threads_change_a_bit():
    x, results = RNG.normal(size=(20, 90, 110)).astype("float32"), []
    for threads, workspace_mb in [(1, 0), (3, 0.3), (2, 1024)]:
        convws.set_num_threads(threads)
        smooth = ndimage.gaussian_filter(x, 2, workspace_mb=workspace_mb)
        results.append(ndimage.uniform_filter(smooth, 30, workspace_mb=workspace_mb).tobytes())
    assert len(set(results)) == 1


@needs_mprotect
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("name", CALLS)
def test_nothing_outside_the_arrays_or_the_workspace_is_touched(name, side):
    for shape in [(61, 203), (9, 7), (33, 70, 3)]:
        x = guarded_copy(RNG.normal(size=shape), side)
        y, keywords = guarded_copy(x, side), CALLS[name] | {"axes": (0, 1)}
        convws.set_default_pool(pool := convws.WorkspacePool())
        expected = getattr(ndimage, name)(x, **keywords)
        memory = guarded_bytes(pool.stats().peak_bytes, side, 64)
        memory[:] = 0xFF
        convws.set_default_pool(convws.WorkspacePool.over(memory))
        assert_allclose(getattr(ndimage, name)(x, output=y, **keywords), expected, equal_nan=False)


def test_files(tmp_path):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    out = zarr.create_array(tmp_path / "y.zarr", shape=IMAGE.shape, chunks=(128, 128), dtype="f8")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", data=IMAGE, chunks=(50, 50))
        for sigma in (0, 2):
            assert ndimage.gaussian_filter(x, sigma, output=out, workspace_mb=1) is out
            assert_array_equal(out[:], scipy.ndimage.gaussian_filter(IMAGE, sigma, output="f8"))
        ndimage.uniform_filter(x, 9, output=file["x"], workspace_mb=0)
        assert_array_equal(x[:], scipy.ndimage.uniform_filter(IMAGE, 9))


@pytest.mark.parametrize("chunks", [(100, 250), ((1, 0, 290, 9), (700,))])
@pytest.mark.parametrize("mode", MODES)
def test_dask_arrays_give_lazy_results(mode, chunks):
    da = pytest.importorskip("dask.array")
    wide = [("gaussian_filter", {"sigma": (90, 0)}), ("uniform_filter", {"size": 1})]
    for name, keywords in [*CALLS.items(), *wide]:
        lazy, expected = both(name, da.from_array(IMAGE, chunks), mode=mode, cval=5, **keywords)
        assert isinstance(lazy, da.Array)
        assert_array_equal(lazy.compute(), expected, strict=True)
    with pytest.raises(ValueError, match="output must be None or a dtype"):
        ndimage.gaussian_filter(lazy, 1, output=np.empty_like(IMAGE))


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("gaussian_filter", {"sigma": (1, 1, 1)}),
        ("gaussian_filter", {"sigma": 1, "mode": ("wrap", "edge")}),
        ("gaussian_filter", {"sigma": 1, "order": (0, -1)}),
        ("gaussian_filter", {"sigma": 1, "radius": 1.5}),
        ("gaussian_filter", {"sigma": 1, "cval": 1j}),
        ("gaussian_filter", {"sigma": 1, "cval": "1"}),
        ("gaussian_filter1d", {"sigma": 1, "axis": 2}),
        ("uniform_filter", {"origin": (0, 2)}),
        ("uniform_filter", {"axes": (1, -1)}),
        ("correlate", {"weights": [1, 2]}),
        ("correlate", {"weights": [[1j]]}),
        ("convolve", {"weights": np.eye(3), "origin": 0.5}),
        ("convolve1d", {"weights": []}),
    ],
)
def test_errors_are_scipys_and_come_before_any_write(name, keywords):
    y = np.full((4, 5), 7.0)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        getattr(scipy.ndimage, name)(np.ones((4, 5)), output=y.copy(), **keywords)
    with pytest.raises(theirs.type):
        getattr(ndimage, name)(np.ones((4, 5)), output=y, **keywords)
    assert (y == 7).all()


def test_a_scalar_in_a_file_or_in_dask(tmp_path):
    h5py, da = pytest.importorskip("h5py"), pytest.importorskip("dask.array")
    x, weight = np.array(2, "f"), np.array(3.0)
    with h5py.File(tmp_path / "scalar.h5", "w") as file:
        stored = ndimage.correlate(file.create_dataset("x", data=x), weight)
    for found in (stored, ndimage.correlate(da.from_array(x), weight).compute()):
        assert (found.shape, found) == ((), 6)
