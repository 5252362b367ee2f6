"""Winograd and FFT: their values, their scratch, their bits, and what wild values do to them."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import convws
import reference
from algorithms import assert_matches, assert_same_bits
from convws._cpu import machine
from gradients import assert_right, check_gradients_on_declared_scratch, noisy_operands, operands
from guard_pages import JUNK_BYTES, POOL_ALIGNMENT, guarded_bytes, guarded_copy, needs_mprotect
from layouts import LAYOUTS
from problems import MIB, Problem, conv, deconv
from strategies import MAX_SIZE, budgets_mb, counts, paddings, per_axis
from targets import forced_target

FAST = ("winograd", "fft")
PLAIN = {
    "conv": conv((2, 10, 13, 11), (14, 5, 3, 3), padding=1, groups=2),
    "deconv": deconv((2, 10, 9, 11), (10, 7, 3, 3), padding=1, groups=2),
}
# Each is large enough to be cut into several blocks. Keys begin with the algorithm.
LAYERS = {
    "winograd-3x3": conv((2, 32, 41, 43), (32, 32, 3, 3), padding=1),
    "winograd-small-maps": conv((19, 21, 7, 7), (19, 21, 3, 3), padding=1),
    "winograd-5x5": conv((1, 7, 47, 53), (9, 7, 5, 5), padding=2, padding_mode="reflect"),
    "winograd-1x7": conv((2, 11, 29, 61), (7, 11, 1, 7), padding=(0, 3)),
    "winograd-strided": conv((2, 7, 59, 61), (9, 7, 3, 3), stride=2, padding=1),
    "winograd-dilated": conv((1, 11, 47, 53), (9, 11, 3, 3), padding=3, dilation=3),
    "winograd-volume": conv((1, 5, 11, 23, 19), (7, 5, 3, 3, 3), padding=1),
    "winograd-up": deconv((2, 13, 29, 31), (13, 7, 4, 4), stride=2, padding=1),
    "fft-signal": conv((1, 2, 20011), (2, 2, 513)),
    "fft-image": conv((1, 2, 150, 160), (2, 2, 25, 25), padding=12),
    "fft-volume": conv((1, 2, 23, 29, 37), (3, 2, 5, 4, 7), padding=2, padding_mode="circular"),
    "fft-up": deconv((3, 2, 61, 67), (2, 3, 9, 11), padding=2),
    "fft-strided": conv((1, 2, 30011), (2, 2, 513), stride=3, dilation=2, padding=300),
    "fft-long": conv((1, 1, 24001), (1, 1, 9001), padding=4000),
    "fft-strided-up": deconv((2, 2, 61, 67), (2, 3, 9, 11), stride=2, dilation=(1, 2), padding=2),
    "fft-four-axes": conv((1, 1, 9, 10, 17, 40), (2, 1, 3, 1, 5, 7), padding=1),
}
CHOSEN_BY_AUTO = ("winograd-3x3", "fft-signal", "fft-image")


@pytest.fixture(params=FAST, scope="session")
def fast(request):
    return request.param


def algorithm_of(name):
    return name.partition("-")[0]


@st.composite
def winograd_taps(draw, rank):
    """Each axis is strided or dilated, and the last has at least two taps in a stride phase."""
    steps = st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 2), (1, 3)])
    stride, dilation = zip(*(draw(steps) for _ in range(rank)))
    sides = draw(st.sampled_from([(3, 3), (5, 5), (1, 7), (4, 4), (2, 3)]))
    return (draw(st.integers(1, 3)), *sides)[-rank:], stride, dilation


def fft_taps(rank):
    steps = st.one_of(st.just((1,) * rank), per_axis(rank, 1, 6 if rank == 1 else 3))
    return st.tuples(per_axis(rank, 1, {1: 70, 2: 11, 3: 4}[rank]), steps, steps)


@st.composite
def covered(draw, algorithm, operation):
    rank = draw(st.sampled_from([2, 1, 3]))
    batch, groups, inputs, outputs = draw(counts(rank))
    kernel, stride, dilation = draw({"winograd": winograd_taps, "fft": fft_taps}[algorithm](rank))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]
    padding = draw(paddings(rank, ["valid", "same", "same_lower"]))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    sizes = []
    for pad, span, step in zip(reference.per_axis(padding, rank), spans, stride):
        if operation == "conv":
            shortfall = span - 1 - sum(reference.conv_pads(pad, 1, span, step))
        else:
            cropped = 0 if isinstance(pad, str) else sum(reference.before_and_after(pad))
            shortfall = math.ceil((cropped + 1 - span) / step)
        sizes.append(1 + max(shortfall, 0) + draw(st.integers(0, MAX_SIZE[rank])))

    if operation == "conv":
        channels = groups * outputs, inputs
        geometry["padding_mode"] = draw(st.sampled_from(list(reference.NUMPY_PAD_MODES)))
    else:
        channels = groups * inputs, outputs
        geometry["output_padding"] = [draw(st.integers(0, step - 1)) for step in stride]
    return Problem(operation, (batch, groups * inputs, *sizes), (*channels, *kernel), geometry)


def check_between_guards(problem, dtype, algorithm, budget):
    options = {"algorithm": algorithm, "workspace_mb": budget}
    plan = problem.plan(dtype=dtype, **options)
    assert plan.algorithm == algorithm
    assert plan.workspace_bytes <= max(budget * MIB, plan.minimum_bytes)
    for side, junk in zip(("after", "before"), JUNK_BYTES):
        scratch = guarded_bytes(plan.workspace_bytes, side, POOL_ALIGNMENT)
        scratch[:] = junk
        arrays = [guarded_copy(array, side) for array in problem.integers(dtype)]
        out = guarded_copy(np.full(plan.output_shape, np.nan, dtype), side)
        problem.run(*arrays, out=out, pool=convws.WorkspacePool.over(scratch), **options)
        assert_matches(out, problem.expected, algorithm)


@needs_mprotect
@given(data=st.data(), budget=budgets_mb, threads=st.sampled_from([1, 2, 5]))
def test_against_scipy(fast, operation, dtype, data, budget, threads):
    convws.set_num_threads(threads)
    check_between_guards(data.draw(covered(fast, operation)), dtype, fast, budget)


@needs_mprotect
@given(data=st.data(), budget=budgets_mb, threads=st.sampled_from([1, 2, 5]))
def test_gradients_against_scipy(fast, operation, dtype, data, budget, threads):
    convws.set_num_threads(threads)
    problem = data.draw(covered(fast, operation))
    check_gradients_on_declared_scratch(problem, dtype, algorithm=fast, workspace_mb=budget)


@given(data=st.data(), budget=budgets_mb)
def test_prepared_layer(fast, operation, dtype, data, budget):
    problem, pool = data.draw(covered(fast, operation)), convws.WorkspacePool()
    x, w, bias = problem.integers(dtype)
    layer = problem.layer(w, bias, algorithm=fast, workspace_mb=budget, pool=pool)
    assert_matches(layer(x), problem.expected, fast)
    assert (layer.plan(x).algorithm, layer.plan(x).workspace_bytes) == (
        fast,
        pool.stats().peak_bytes,
    )
    assert_matches(layer(x[-1:]), problem.expected[-1:], fast)


def test_one_layer_takes_any_size_and_dtype(fast, operation):
    problem = PLAIN[operation]
    x, w, bias = problem.integers()
    layer = problem.layer(w, bias, algorithm=fast)
    for part in (x, x[:1, :, :3, :2], x.astype("float64"), np.tile(x[:1], (1, 1, 5, 6)), x):
        assert_matches(layer(part), problem.reference(part, w, bias).round(), fast)


@needs_mprotect
@pytest.mark.parametrize("name", LAYERS)
def test_named_layer(name):
    problem, fast = LAYERS[name], algorithm_of(name)
    x, w, bias = problem.integers()
    for budget in (0, 0.3, 1024):
        options = {"algorithm": fast, "workspace_mb": budget}
        check_between_guards(problem, "float32", fast, budget)
        check_gradients_on_declared_scratch(problem, "float32", **options)
        assert_matches(problem.layer(w, bias, **options)(x), problem.expected, fast)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(fast, operation, layout):
    problem, lay = PLAIN[operation], LAYOUTS[layout]
    assert_matches(problem.run(*map(lay, problem.integers()), algorithm=fast), problem.expected)
    assert_right(problem.backward(*map(lay, operands(problem)), algorithm=fast), problem)


@pytest.mark.parametrize("layout", ["reversed", "stepped", "fortran"])
def test_strided_out(fast, operation, layout):
    problem = PLAIN[operation]
    out = LAYOUTS[layout](np.full(problem.expected.shape, np.nan, "float32"))
    problem.run(*problem.integers(), out=out, algorithm=fast)
    assert_matches(out, problem.expected)


def test_channels_last(fast, operation):
    problem, options = PLAIN[operation], {"algorithm": fast, "channels_last": True}
    x, w, bias = problem.integers()
    x, gradient = (np.moveaxis(array, 1, -1).copy() for array in (x, problem.gradient()))
    assert_matches(np.moveaxis(problem.run(x, w, bias, **options), -1, 1), problem.expected)
    grads = problem.backward(gradient, x, w, **options)
    assert_right(grads._replace(x=np.moveaxis(grads.x, -1, 1)), problem)


def test_uint8_input(fast, operation):
    problem = PLAIN[operation]
    _, w, bias = problem.integers()
    x = np.random.default_rng(0).integers(0, 256, problem.x_shape, np.uint8)
    y = problem.run(x, w, bias, algorithm=fast)
    assert y.dtype == np.float32
    assert_matches(y, problem.reference(x, w, bias))


def test_float16(fast, operation):
    problem = PLAIN[operation]
    y = problem.run(*problem.integers("float16"), algorithm=fast)
    grads = problem.backward(*operands(problem, "float16"), algorithm=fast)
    assert {array.dtype.name for array in (y, *grads)} == {"float16"}
    assert_matches(y, problem.expected)
    assert_right(grads, problem)


@pytest.mark.parametrize("budget", [0.2, 1024])
@pytest.mark.parametrize("name", LAYERS)
def test_same_bits_at_any_thread_count(name, budget):
    problem, runs = LAYERS[name], []
    options = {"algorithm": algorithm_of(name), "workspace_mb": budget}
    (x, w, bias), arrays = problem.noise(), noisy_operands(problem)
    wild = x.copy()
    wild.flat[:: x.size // 3 + 1] = 1e20  # so that some blocks go the plain way
    for threads in (1, 2, 7):
        convws.set_num_threads(threads)
        forward = [problem.run(given_x, w, bias, **options) for given_x in (x, wild)]
        prepared = problem.layer(w, bias, **options)(x)
        runs.append((*forward, prepared, *problem.backward(*arrays, **options)))
    for run in runs[1:]:
        for result, expected in zip(run, runs[0]):
            assert_same_bits(result, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_are_shared_among_threads(name):
    """The control: layers that always ran on one thread would give equal bits for nothing."""
    sizes = set()
    for threads in (1, 7):
        convws.set_num_threads(threads)
        sizes.add(LAYERS[name].plan(algorithm=algorithm_of(name)).workspace_bytes)
    assert len(sizes) == 2


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize(
    ("taps", "side", "is_winograd"), [(5, 6, True), (5, 14, True), (7, 7, False), (7, 10, False)]
)
def test_auto_avoids_winograd_where_padding_spoils_its_only_tile(taps, side, is_winograd, target):
    problem = conv((2, 64, side, side, side), (64, 64, taps, taps, taps), padding=taps // 2)
    with forced_target(target):
        assert (problem.plan().algorithm == "winograd") == is_winograd


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize(("side", "dilation"), [(5, 1), (10, 2), (20, 4)])
def test_a_tile_that_would_be_all_edges_is_cut_smaller(side, dilation, target):
    """At "high", the outputs at the edges of the large tile would be summed directly."""
    x = (256 // dilation**2, 64, side, side)
    problem = conv(x, (192, 64, 3, 3), padding=dilation, dilation=dilation)
    with forced_target(target):
        high, fast = (
            problem.layer(np.ones(problem.w_shape, "float32"), algorithm="winograd", precision=p)
            .plan(x)
            .prepared_bytes
            for p in ("high", "fast")
        )
    assert high < 0.8 * fast


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_autos_choice_ignores_the_thread_count(name, backward):
    for budget in (0, 0.05, 0.3, 2, 1024):
        chosen = set()
        for threads in (1, 2, 7, 64):
            convws.set_num_threads(threads)
            chosen.add(LAYERS[name].plan(backward=backward, workspace_mb=budget).algorithm)
        assert len(chosen) == 1, budget


def places(shape):
    """Masks over the batch and the spatial axes."""
    sizes = shape[2:]
    indices = {
        "element": (0, 0, *(n // 2 for n in sizes)),
        "first corner": (0, 0, *(0 for _ in sizes)),
        "last corner": (-1, 0, *(-1 for _ in sizes)),
        "region": (-1, 0, *(slice(n // 3, n // 2 + 1) for n in sizes)),
        "margin": (..., slice(sizes[-1] // 3)),
    }
    for place, index in indices.items():
        mask = np.zeros((shape[0], 1, *sizes), bool)
        mask[index] = True
        yield place, mask


@functools.cache
def reaches(name):
    """Each place, its elements of x, and the outputs whose windows hold one of them."""
    problem = LAYERS[name]
    ones = np.ones((1, 1, *problem.w_shape[2:]))
    return [
        (place, mask, problem.reference(mask, ones) > 0.5)
        for place, mask in places(problem.x_shape)
    ]


@functools.cache
def background(name, kind):
    """x, w and bias, and their result."""
    x, w, bias = LAYERS[name].noise()
    if kind == "zeros":
        x[..., : 3 * x.shape[-1] // 4] = 0
    return x, w, bias, LAYERS[name].reference(x, w, bias)


@pytest.mark.parametrize("kind", ["noise", "zeros"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize(
    ("name", "choice"),
    [*((name, algorithm_of(name)) for name in LAYERS), *((n, "auto") for n in CHOSEN_BY_AUTO)],
)
def test_wild_values_stay_in_their_windows(name, choice, value, kind):
    problem, (clean, w, bias, expected) = LAYERS[name], background(name, kind)
    assert problem.plan(algorithm=choice).algorithm == algorithm_of(name)
    for place, mask, reach in reaches(name):
        x = clean.copy()
        x[:, -1:][mask] = value
        y = problem.run(x, w, bias, algorithm=choice)
        inside = np.broadcast_to(reach, y.shape)
        assert inside.any(), place
        assert_matches(y[~inside], expected[~inside])
        plain = problem.run(x, w, bias, algorithm="implicit")[inside]
        if np.isfinite(value):
            assert_matches(y[inside], plain)
        else:
            np.testing.assert_array_equal(y[inside], plain, place)


@pytest.mark.parametrize("operand", ["x", "gradient"])
@pytest.mark.parametrize("name", LAYERS)
def test_infinity_in_a_border_element_gives_implicits_gradients(name, operand):
    problem = LAYERS[name]
    for corner in (0, -1):
        gradient, x, w = noisy_operands(problem)
        {"x": x, "gradient": gradient}[operand].flat[corner] = np.inf
        found = problem.backward(gradient, x, w, algorithm=algorithm_of(name))
        plain = problem.backward(gradient, x, w, algorithm="implicit")
        assert not np.isfinite(plain.w).all()
        for result, expected in zip(found, plain):
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(result[~finite], expected[~finite])
            assert_matches(result[finite], expected[finite])


@needs_mprotect
@pytest.mark.parametrize("value", [1, np.nan, 1e20])
@pytest.mark.parametrize(
    "sizes", [(7, 1200), (3800,), (79, 59), (71, 8), (18, 20, 23), (8, 9, 10, 8)], ids=str
)
def test_a_block_that_wraps_around_its_padding(sizes, value, dtype):
    """The sizes lead to every radix. The corners' outputs are repaired across the block's ends."""
    problem = conv((1, 1, *sizes), (1, 1, *sizes), padding=[n - 1 for n in sizes])
    x, w = (np.abs(array) for array in problem.noise(dtype)[:2])
    x[..., -(sizes[-1] // 2) :] *= 1e-9
    x.flat[0] = x.flat[x.size // 2] = value
    options = {"algorithm": "fft"}
    scratch = guarded_bytes(problem.plan(dtype=dtype, **options).workspace_bytes, "after", 64)
    scratch[:] = 0xFF
    found = problem.run(x, w, pool=convws.WorkspacePool.over(scratch), **options)
    expected = problem.run(x, w, algorithm="implicit", dtype="float64")
    np.testing.assert_allclose(found, expected, rtol=1e-3 if dtype == "float32" else 1e-10)


@pytest.mark.parametrize("shape", [(600, 600), (100, 100, 100)], ids=str)
def test_operands_of_one_size_take_blocks_little_larger_than_the_result(shape):
    problem = conv((1, 1, *shape), (1, 1, *shape), padding=[n - 1 for n in shape])
    convws.set_num_threads(1)
    with forced_target(nominal_threads=1):
        plan = problem.plan(dtype="float32")
    assert plan.algorithm == "fft"
    assert plan.workspace_bytes < 3 * 1.6 * 4 * math.prod(plan.output_shape)


@pytest.mark.parametrize("shape", [(300_000,), (400, 400)], ids=str)
def test_a_tile_of_megabytes_is_stored_whole(shape):
    """It is stored in steps, between which Ctrl-C is seen."""
    problem = conv((1, 1, *shape), (1, 1, *shape), padding=[n - 1 for n in shape])
    x, w, _ = problem.noise("float64")
    with forced_target(nominal_threads=1):
        found = problem.run(x, w, algorithm="fft")
    assert_matches(found[0, 0], signal.correlate(x[0, 0], w[0, 0]))


@pytest.mark.parametrize("data", ["noise", "relu", "offset"])
@pytest.mark.parametrize("kernel", [(3, 3), (5, 5), (1, 7)])
def test_error_bound_on_deep_layers(fast, dtype, kernel, data):
    problem = conv((2, 1024, 24, 24), (16, 1024, *kernel), padding="same")
    x, w, _ = problem.noise(dtype)
    x = {"noise": x, "relu": np.maximum(x, 0), "offset": x + 100}[data]
    # SciPy is slow at this depth, so the plain way in float64 stands in for it.
    exact = {"algorithm": "implicit", "dtype": "float64"}
    expected = problem.run(x, w, **exact)
    assert_matches(problem.run(x, w, algorithm=fast), expected)
    assert_matches(problem.layer(w, algorithm=fast)(x), expected)
    gradient = problem.gradient(dtype, noise=True)
    found = problem.backward(gradient, x, w, algorithm=fast)
    for result, expected in zip(found, problem.backward(gradient, x, w, **exact)):
        assert_matches(result, expected)


@pytest.mark.parametrize(
    ("name", "problem", "stored"),
    [
        ("winograd", PLAIN["conv"], "int64"),
        ("winograd", conv((1, 2, 9, 9), (2, 2, 1, 1)), "float32"),
        ("winograd", conv((1, 2, 40), (2, 2, 31)), "float32"),
        ("winograd", conv((1, 2, 9, 9), (2, 2, 3, 3), stride=2, dilation=2), "float32"),
        ("winograd", deconv((1, 2, 3, 3), (2, 2, 10, 10), stride=5), "float32"),
        ("fft", PLAIN["conv"], "int64"),
    ],
)
def test_a_case_not_covered_is_refused(name, problem, stored):
    refused = functools.partial(pytest.raises, ValueError, match=f"'{name}' does not cover")
    with refused():
        problem.run(*problem.integers(stored), algorithm=name)
    with refused():
        problem.plan(dtype=stored, algorithm=name)
    with refused():
        problem.backward(*operands(problem, stored), algorithm=name)
    assert problem.plan(dtype=stored).algorithm != name


@pytest.mark.slow
@pytest.mark.parametrize("name", machine.TARGETS)
def test_forced_targets(fast, name):
    problem = PLAIN["conv"]
    with forced_target(name):
        assert_matches(problem.run(*problem.integers(), algorithm=fast), problem.expected)
        assert_right(problem.backward(*operands(problem), algorithm=fast), problem)
