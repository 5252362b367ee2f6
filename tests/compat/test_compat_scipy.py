"""`convws.compat.scipy` gives what `scipy.signal` gives."""

import inspect
import itertools
import math
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import convws
from allocation import PYTHON_OBJECT_BYTES, peak_bytes
from convws.compat import scipy as ours

MIB = 2**20
ANY_RANK, TWO_AXES = ["convolve", "correlate"], ["convolve2d", "correlate2d"]
BY_FFT = ["fftconvolve", "oaconvolve"]
MODES, METHODS = ["full", "same", "valid"], ["auto", "direct", "fft"]
DTYPE_PAIRS = [
    ("float64", "float64"),
    ("float32", "float32"),
    ("complex128", "complex128"),
    ("float64", "complex64"),
    ("complex64", "float32"),
    ("int64", "int64"),
    ("uint8", "uint8"),
    ("uint8", "float32"),
    ("int64", "float32"),
]


def whole_numbers(shape, dtype, seed=0):
    """Their sums are exact in floats, and overflow a byte."""
    real, imaginary = np.random.default_rng(seed).integers(-9, 10, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_agrees(name, *arguments, **options):
    try:
        with np.errstate(invalid="ignore", over="ignore"):  # SciPy casts uninitialised memory
            expected = getattr(signal, name)(*arguments, **options)
    except ValueError:
        with pytest.raises(ValueError, match="'valid' mode"):
            getattr(ours, name)(*arguments, **options)
    else:
        assert_array_equal(getattr(ours, name)(*arguments, **options), expected, strict=True)


@pytest.mark.parametrize("name", ANY_RANK + TWO_AXES + BY_FFT)
def test_signature_is_scipys_with_a_budget(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    budget = ("workspace_mb", inspect.Parameter.KEYWORD_ONLY, 1024)
    assert parameters(ours) == [*parameters(signal), budget]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ANY_RANK)
@settings(max_examples=60)
@given(data=st.data(), rank=st.integers(1, 4), dtypes=st.sampled_from(DTYPE_PAIRS))
def test_any_rank(name, mode, data, rank, dtypes):
    shapes = array_shapes(min_dims=rank, max_dims=rank, max_side=[20, 7, 4, 3][rank - 1])
    arrays = [whole_numbers(data.draw(shapes), dtype, seed) for seed, dtype in enumerate(dtypes)]
    assert_agrees(name, *arrays, mode, "direct")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", TWO_AXES)
@settings(max_examples=60)
@given(
    shapes=st.tuples(*[array_shapes(min_dims=2, max_dims=2, max_side=7)] * 2),
    dtypes=st.sampled_from(DTYPE_PAIRS),
    boundary=st.sampled_from(["fill", "fill", "pad", "wrap", "circular", "symm", "symmetric"]),
    fillvalue=st.sampled_from([0, 3, 2.5, [[200]]]),
)
def test_two_axes(name, mode, shapes, dtypes, boundary, fillvalue):
    arrays = map(whole_numbers, shapes, dtypes, range(2))
    assert_agrees(name, *arrays, mode, boundary, fillvalue)


@pytest.mark.parametrize("name", TWO_AXES)
@pytest.mark.parametrize("fillvalue", [7, np.nan])
def test_fill_around_a_large_image(name, fillvalue):
    image, kernel = whole_numbers((40, 9000), float), whole_numbers((4, 3), float, 1)
    expected = getattr(signal, name)(image, kernel, fillvalue=fillvalue)
    for budget in (0, 1024):
        result = getattr(ours, name)(image, kernel, fillvalue=fillvalue, workspace_mb=budget)
        assert_array_equal(result, expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ANY_RANK)
@pytest.mark.parametrize("shapes", [[(20_000,), (500,)], [(40, 31), (200, 150)]], ids=str)
@pytest.mark.parametrize("dtype", ["float64", "complex128", "int64"])
def test_long_kernels(name, mode, shapes, dtype):
    arrays = list(map(whole_numbers, shapes, [dtype] * 2, range(2)))
    result, expected = (getattr(module, name)(*arrays, mode, "fft") for module in (ours, signal))
    assert_allclose(result, expected, rtol=0, atol=1e-9, strict=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shapes", [[(150_000,), (100_001,)], [(400, 300), (290, 300)]], ids=str)
def test_a_kernel_too_large_for_the_budget_is_taken_in_parts(mode, shapes):
    arrays = list(map(whole_numbers, shapes, [float] * 2, range(2)))
    expected = signal.fftconvolve(*arrays, mode)
    assert_allclose(ours.convolve(*arrays, mode, workspace_mb=4), expected, rtol=0, atol=1e-8)
    convws.set_default_pool(convws.WorkspacePool())
    peak = peak_bytes(lambda: ours.convolve(*arrays, mode, workspace_mb=4))
    assert peak - expected.nbytes <= 4 * MIB + PYTHON_OBJECT_BYTES


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids="-".join)
@pytest.mark.parametrize("name", ["correlate", "correlate2d"])
def test_the_image_is_not_copied(name, dtypes):
    image, kernel = map(whole_numbers, [(1100, 1100), (3, 3)], dtypes)
    arguments = (kernel, image) if name == "correlate" else (image, kernel, "full", "fill", 1)
    result = getattr(ours, name)(*arguments, workspace_mb=0.5)
    convws.set_default_pool(convws.WorkspacePool())
    peak = peak_bytes(lambda: getattr(ours, name)(*arguments, workspace_mb=0.5))
    # Over hundreds of tiles, the interpreter's lists of freed tuples fill up too.
    assert peak - result.nbytes <= MIB / 2 + 2 * PYTHON_OBJECT_BYTES


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("poisoned", [0, 1])
def test_non_finite_values_stay_local(method, poison, poisoned):
    arrays = [np.ones(20_000), np.ones(300)]
    arrays[poisoned][100] = poison
    for pair in (arrays, arrays[::-1]):
        assert_allclose(ours.convolve(*pair, method=method), np.convolve(*pair), rtol=1e-12)


def mean_kernel(*shape):
    return np.full(shape, 1 / np.prod(shape), "float32")


def exactly(value, kernel):
    """The result on a flat float32 image, rounded once."""
    return np.float32(float(np.float32(value)) * math.fsum(kernel.flat))


@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
@pytest.mark.parametrize("name", TWO_AXES)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_flat_image_keeps_its_value(name, boundary, dtype):
    for value, taps in itertools.product([1, 255, 1000.1], [3, 5, 21]):
        image = np.full((40, 50), value, dtype)
        result = getattr(ours, name)(image, mean_kernel(taps, taps), "same", boundary, image[0, 0])
        assert_array_equal(result, image, strict=True)


@pytest.mark.parametrize("budget", [0, 1024])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fill_leaves_no_frame_on_a_flat_image(dtype, budget):
    for shape, taps in [((70, 3000), (7, 5)), ((60, 70), (47, 47)), ((3, 40), (9, 4))]:
        image, kernel = np.full(shape, np.float32(1000.1), dtype), mean_kernel(*taps)
        result = ours.convolve2d(image, kernel, fillvalue=image[0, 0], workspace_mb=budget)
        assert np.ptp(result) == 0
        assert np.float32(result[0, 0]) == exactly(1000.1, kernel)


@pytest.mark.parametrize("name", ANY_RANK)
@pytest.mark.parametrize(
    ("shape", "taps"),
    [
        ((400_000,), (31,)),
        ((400_000,), (101,)),
        ((400_000,), (248,)),  # on ones, its sum is halfway between two float32 values
        ((30_000,), (29_901,)),
        ((1000, 1000), (1, 3)),
        ((700, 700), (699, 699)),
    ],
    ids=str,
)
def test_flat_data_stays_flat_wherever_scipy_sums_directly(name, shape, taps):
    kernel = mean_kernel(*taps)
    for value, method in [(1, "auto"), (255, "auto"), (1000.1, "auto"), (1000.1, "direct")]:
        data = np.full(shape, value, "float32")
        assert signal.choose_conv_method(data, kernel, "valid") == "direct"
        result = getattr(ours, name)(data, kernel, "valid", method)
        assert result.dtype == "float32"
        assert result.min() == result.max() == exactly(value, kernel)


@pytest.mark.parametrize("name", ANY_RANK)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("taps", [128, 256])
def test_a_step_keeps_its_levels_wherever_scipy_sums_directly(name, dtype, taps):
    step, kernel = np.repeat(np.array([0, 255], dtype), 200_000), np.full(taps, 1 / taps, dtype)
    assert signal.choose_conv_method(step, kernel, "same") == "direct"
    result, expected = (getattr(module, name)(step, kernel, "same") for module in (ours, signal))
    assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", [*ANY_RANK, *TWO_AXES, *BY_FFT])
def test_a_mask_is_ignored_as_in_scipy(name):
    image, kernel = (
        np.ma.masked_less(np.arange(n * n, dtype=float).reshape(n, n), n) for n in (9, 3)
    )
    result = getattr(ours, name)(image, kernel)
    assert type(result) is np.ndarray
    assert_allclose(result, getattr(signal, name)(image.data, kernel.data), atol=1e-9, strict=True)


def test_direct_sums_are_exact_with_a_large_kernel():
    image = np.zeros((200, 200))
    image[100, 100] = 1
    kernel = np.random.default_rng(0).random((31, 31))
    expected = np.pad(kernel, (100, 99))
    assert_array_equal(ours.convolve2d(image, kernel), expected)
    assert_array_equal(ours.convolve(image, kernel, method="direct"), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bits", [15, 17, 26, 40])
def test_integers_are_exact_or_wrap(method, bits):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(2**bits - 9, 2**bits, size) for size in (5000, 1000))
    assert_array_equal(ours.convolve(a, -b, method=method), np.convolve(a, -b), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "float16", ">f8", "uint64"])
def test_other_dtypes(dtype):
    a, b = np.zeros(700, dtype), np.ones(256, dtype)  # 256 must not wrap to False
    a[:300] = 1
    assert_agrees("convolve", a, b, "full", "direct")


@pytest.mark.parametrize("name", ANY_RANK)
def test_scalars_and_lists(name):
    assert_agrees(name, 3, 2j)
    assert_agrees(name, [1, 2, 3], (0, 1, 0.5))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shapes", [[(0, 2), (1, 2)], [(2, 2), (0, 2)]], ids=str)
@pytest.mark.parametrize("fillvalue", [0, 2])
def test_empty_planes(mode, shapes, fillvalue):
    assert_agrees("convolve2d", *map(np.ones, shapes), mode, "fill", fillvalue)


@pytest.mark.parametrize("name", ANY_RANK + TWO_AXES)
def test_long_double_goes_to_scipy(name):
    assert_agrees(name, np.ones((3, 3), np.longdouble) / 3, np.ones((2, 2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_objects_go_to_scipy(monkeypatch):
    thirds = [Fraction(1, 3)] * 2
    assert ours.convolve(thirds, [1, 1]).tolist() == [Fraction(n, 3) for n in (1, 2, 1)]
    monkeypatch.setitem(sys.modules, "scipy.signal", None)
    with pytest.raises(TypeError, match="install scipy"):
        ours.convolve(thirds, [1, 1])


PLANE = np.ones((2, 2), int)


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("convolve", ([1], [[1]]), "same dimensionality"),
        ("correlate", (1, [1]), "same dimensionality"),
        ("correlate", ([1], [1], "wide"), "Acceptable mode flags"),
        ("convolve", ([1], [1], "full", "fast"), "Acceptable method flags"),
        ("convolve", ([], [1], "full", "direct"), "cannot be empty"),
        ("convolve", (np.ones((2, 3)), np.ones((3, 2)), "valid"), "at least as large"),
        ("convolve2d", ([1], [1]), "convolve2d inputs must both be 2-D"),
        ("correlate2d", (PLANE, PLANE, "wide"), "Acceptable mode flags"),
        ("convolve2d", (PLANE, PLANE, "full", "edge"), "Acceptable boundary flags"),
        ("convolve2d", (PLANE, PLANE, "full", "fill", 1j), "could not cast `fillvalue` directly"),
        ("convolve2d", (PLANE, PLANE, "full", "fill", [1, 2]), "must be scalar or an array with"),
        ("convolve2d", (PLANE > 0, PLANE > 0), "not available for this type"),
    ],
)
def test_errors_are_scipys(name, arguments, message):
    for module in (signal, ours):
        with pytest.raises(ValueError, match=message):
            getattr(module, name)(*arguments)


@pytest.mark.parametrize("name", ANY_RANK + TWO_AXES)
def test_a_bad_budget(name):
    with pytest.raises(ValueError, match="workspace_mb"):
        getattr(ours, name)(PLANE, PLANE, workspace_mb=-1)


def test_infinities_in_both_operands():
    a, b = [1, np.inf, 1, 0, 1], [1, -np.inf]
    with np.errstate(invalid="ignore"):
        assert_array_equal(ours.convolve(a, b), np.convolve(a, b))


def test_a_nan_stays_local_under_a_kernel_of_many_parts():
    a, b = np.ones(20_000), np.ones(5000)
    a[7000] = np.nan
    assert_allclose(ours.convolve(a, b), np.convolve(a, b), rtol=1e-12)


def test_a_large_kernel_is_transformed_however_small_the_tails():
    """Direct sums would give every output, however small."""
    elements = np.linspace(-12, 12, 100)
    bell = np.exp(-(elements[:, None] ** 2) - elements**2)
    result, expected = ours.correlate(bell, bell), signal.correlate(bell, bell, method="fft")
    assert_allclose(result, expected, rtol=0, atol=1e-13 * expected.max())
    assert result.min() == 0 < bell.min() ** 2


@pytest.mark.parametrize("dtype", ["int16", "int64"])
def test_integers_too_many_for_one_exact_transform(dtype):
    a, b = np.random.default_rng(0).integers(2**15 - 9, 2**15, (2, 20_000)).astype(dtype)
    expected = np.convolve(a.astype(float), b.astype(float)).astype("int64").astype(dtype)
    assert_array_equal(ours.convolve(a, b), expected, strict=True)


@pytest.mark.parametrize("method", ["auto", "direct"])
def test_a_large_kernel_under_a_pools_limit(method):
    convws.set_default_pool(convws.WorkspacePool(limit_mb=1))
    a, b = whole_numbers((100_003,), float), whole_numbers((100_000,), float, 1)
    assert_array_equal(ours.correlate(a, b, "valid", method), np.correlate(a, b))


def test_a_large_kernel_of_four_axes():
    a, b = whole_numbers((9, 8, 9, 8), float), whole_numbers((6, 7, 8, 8), float, 1)
    assert_allclose(ours.convolve(a, b), signal.fftconvolve(a, b), rtol=0, atol=1e-9)


@pytest.mark.parametrize("shape", [(1, 1), (100, 100)])
def test_a_fill_stays_local_under_a_large_kernel(shape):
    image, kernel = np.ones((300, 300)), np.ones((47, 47))
    image[: shape[0], : shape[1]] = 1e20
    result = ours.convolve(image, kernel, "valid")
    assert_allclose(result, ours.convolve(image, kernel, "valid", "direct"), rtol=1e-10)
    assert result.min() == pytest.approx(2209)


LARGE_PAIRS = [
    [(400, 380), (390, 370), "float64"],
    [(30, 31, 32), (25, 26, 27), "float32"],
    [(30, 1, 31, 32), (25, 1, 26, 27), "int16"],
    [(90, 100), (70, 60), "complex128"],
    [(300, 200), (50, 45), "complex64"],
    [(9000,), (30_001,), "complex128"],
]


@pytest.mark.parametrize("budget", [pytest.param(1, marks=pytest.mark.slow), 1024])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [*ANY_RANK, "fftconvolve"])
@pytest.mark.parametrize("pair", LARGE_PAIRS, ids=str)
def test_two_large_operands(pair, name, mode, budget):
    arrays = list(map(whole_numbers, pair[:2], [pair[2]] * 2, range(2)))
    wide = [array.astype(np.result_type(array, float)) for array in arrays]
    expected, results = getattr(signal, name)(*wide, mode).round(), []
    for threads in (1, 3):
        convws.set_num_threads(threads)
        results.append(getattr(ours, name)(*arrays, mode, workspace_mb=budget))
    assert_array_equal(*results)
    if results[0].dtype.kind == "i":
        expected = expected.astype("int64").astype("int16")
    assert_allclose(results[0], expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("budget", [pytest.param(2, marks=pytest.mark.slow), 8])
@pytest.mark.parametrize("shape", [(600, 600), (60, 60, 60), (400_000,)], ids=str)
@pytest.mark.parametrize("dtype", ["float64", "complex64", "int16"])
def test_two_large_operands_stay_in_the_budget(shape, dtype, budget):
    arrays = whole_numbers(shape, dtype), whole_numbers(shape, dtype, 1)
    result = ours.correlate(*arrays, "same", workspace_mb=budget)
    convws.set_default_pool(convws.WorkspacePool())
    peak = peak_bytes(lambda: ours.correlate(*arrays, "same", workspace_mb=budget))
    assert peak - result.nbytes <= budget * MIB + 2 * PYTHON_OBJECT_BYTES


@pytest.mark.parametrize("budget", [1, 1024])
@pytest.mark.parametrize("name", ANY_RANK)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "dtypes", [("complex128", "complex64"), ("float64", ">c16"), ("complex128", "int16")], ids=str
)
def test_large_operands_with_any_complex(dtypes, order, name, budget):
    """In the small budget, there is no room to copy the kernel."""
    arrays = list(map(whole_numbers, [(150, 140), (130, 120)], dtypes, range(2)))[::order]
    expected = getattr(signal, name)(*(array.astype(complex) for array in arrays)).round()
    assert_allclose(getattr(ours, name)(*arrays, workspace_mb=budget), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("value", [0, np.nan, 1e20])
def test_two_large_operands_with_a_mark_on_black(value):
    image, kernel = np.zeros((40, 40, 60)), np.ones((20, 21, 22))
    image[..., :10], image[3, 4, 5] = 1, value
    result, expected = ours.convolve(image, kernel), ours.convolve(image, kernel, method="direct")
    assert_allclose(result, expected, rtol=1e-9, atol=0)


def test_a_little_data_amid_fills_under_a_kernel_nearly_as_large():
    image, kernel = np.full((40, 40, 60), 1e20), np.ones((20, 21, 22))
    image[:12, :12, :12] = 1
    expected = np.einsum("i,j,k", *[np.arange(1.0, 13)] * 3)
    assert_allclose(ours.convolve(image, kernel)[:12, :12, :12], expected, rtol=1e-9)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BY_FFT)
@given(data=st.data(), rank=st.integers(1, 4), dtypes=st.sampled_from(DTYPE_PAIRS))
def test_along_some_axes(name, mode, data, rank, dtypes):
    axes = data.draw(st.none() | st.lists(st.integers(-rank, -1), min_size=1, unique=True))
    first, second = (data.draw(array_shapes(min_dims=rank, max_dims=rank)) for _ in range(2))
    is_paired = [axes is not None and a - rank not in axes for a in range(rank)]
    second = [n if p and min(n, k) > 1 else k for n, k, p in zip(first, second, is_paired)]
    arrays = list(map(whole_numbers, [first, second], dtypes, range(2)))
    broadcast = [max(n, k) if p else n for n, k, p in zip(first, second, is_paired)]
    try:
        expected = signal.fftconvolve(np.broadcast_to(arrays[0], broadcast), arrays[1], mode, axes)
    except ValueError:
        with pytest.raises(ValueError, match="'valid' mode"):
            getattr(ours, name)(*arrays, mode, axes)
    else:
        result = getattr(ours, name)(*arrays, mode, axes)
        assert_allclose(result, expected, rtol=1e-5, atol=0.02, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "longdouble"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BY_FFT)
@pytest.mark.parametrize(
    "shapes", [[(1, 300), (5, 21)], [(5, 300), (1, 21)], [(1, 21), (5, 300)]], ids=str
)
def test_a_bank_of_filters_is_broadcast_in_every_mode(shapes, name, mode, dtype):
    arrays = list(map(whole_numbers, shapes, [dtype] * 2, range(2)))
    rows = zip(*(np.broadcast_to(array, (5, array.shape[1])) for array in arrays))
    expected = [signal.convolve(a, b, mode, "direct") for a, b in rows]
    result = getattr(ours, name)(*arrays, mode, axes=1)
    assert_allclose(result, expected, rtol=0, atol=1e-3, strict=True)


@pytest.mark.parametrize("poisoned", [0, 1])
def test_paired_rows_keep_a_nan_to_themselves(poisoned):
    arrays = [np.ones((3, 4, 9000)), np.ones((3, 4, 400))]
    arrays[poisoned][1, 2, 100] = np.nan
    expected = [np.convolve(a, b) for a, b in zip(*(array.reshape(12, -1) for array in arrays))]
    assert_allclose(ours.fftconvolve(*arrays, axes=2).reshape(12, -1), expected, rtol=1e-10)
