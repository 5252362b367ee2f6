"""What `precision` promises, on data that spoils a fast transform."""

import zlib

import numpy as np
import pytest

import convws
from awkward import DATA, EXACT, KERNELS, draw, excess
from convws._cpu.winograd.costs import candidates
from fuzz_precision import (
    draw_aimed_case,
    draw_case,
    draw_evolved_case,
    draw_reciprocal_case,
    draw_tone_case,
    forward_excess,
    gradient_excess,
)
from problems import conv, deconv
from targets import forced_target

LAYERS = {
    "fft": [
        conv((1, 1, 9000), (1, 1, 513)),
        conv((1, 1, 90, 130), (1, 1, 21, 21), padding=20),
        conv((2, 3, 40, 50), (4, 3, 9, 11), padding=4, padding_mode="reflect"),
        conv((1, 1, 20, 24, 30), (1, 1, 5, 7, 9), padding="same"),
        conv((1, 1, 7000), (1, 1, 5001), padding=1000),
        conv((1, 2, 90, 100), (2, 2, 15, 15), stride=2),
        deconv((1, 2, 40, 50), (2, 1, 13, 15), stride=2),
    ],
    "winograd": [
        conv((2, 32, 30, 30), (32, 32, 3, 3), padding=1),
        conv((1, 64, 20, 20), (40, 64, 3, 3), padding=1),
        conv((1, 3, 40, 40), (16, 3, 3, 3), padding=1),
        conv((1, 16, 30, 30), (16, 16, 5, 5), padding=2),
        conv((1, 48, 1500), (32, 48, 3)),
        conv((1, 32, 41, 41), (32, 32, 3, 3), padding=1, stride=2),
        deconv((1, 64, 19, 21), (64, 16, 4, 4), stride=2, padding=1),
    ],
}


def seeded(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


@pytest.fixture
def same_tile(monkeypatch):
    """Have "high" take the tile of "fast", which is the larger."""
    monkeypatch.setattr("convws._cpu.winograd.costs._DOUBTFUL_ERROR", np.inf)
    with forced_target():
        yield


@pytest.fixture
def largest_tile(monkeypatch):
    """A smaller tile errs less, and which is faster depends on the CPU."""

    def largest(*args, **kwargs):
        return [max(candidates(*args, **kwargs), key=lambda tile: tile.points)]

    monkeypatch.setattr("convws._cpu.winograd.planning.candidates", largest)
    with forced_target():
        yield


def check(problem, x, w, **options):
    return forward_excess(problem, x, w, problem.run(x, w, **options))


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("algorithm", LAYERS)
def test_every_output_is_within_the_bound(algorithm, data, dtype):
    for kernel in KERNELS:
        rng = seeded(algorithm, data, kernel, str(dtype))
        problem, budget = rng.choice(LAYERS[algorithm]), rng.choice([0, 1024, 1024])
        x = draw(DATA, data, rng, problem.x_shape, dtype)
        w = draw(KERNELS, kernel, rng, problem.w_shape, dtype)
        assert check(problem, x, w, algorithm=algorithm, workspace_mb=budget) <= 1, kernel


LONG_FILTERS = [
    conv((1, 1, 60000), (1, 1, 2001), padding=1000),
    conv((1, 2, 40000), (3, 2, 3001)),
    conv((1, 1, 200, 520), (2, 1, 41, 41), padding=20),
    conv((1, 2, 400, 150), (2, 2, 61, 31), padding="same", padding_mode="reflect"),
]


@pytest.mark.parametrize("data", ["decay", "step", "masked region", "black background"])
@pytest.mark.parametrize("problem", LONG_FILTERS, ids=range(len(LONG_FILTERS)))
def test_dim_regions_that_are_transformed_again_are_within_the_bound(problem, data, dtype):
    for kernel, others in [("noise", "noise"), ("positive", "nan"), ("tiny tails", "sparse fill")]:
        rng = seeded(problem.x_shape, data, kernel)
        x = draw(DATA, data, rng, problem.x_shape, dtype)
        x[..., :20] = draw(DATA, others, rng, x[..., :20].shape, dtype)
        w = draw(KERNELS, kernel, rng, problem.w_shape, dtype)
        options = {"algorithm": "fft", "workspace_mb": rng.choice([1, 1024])}
        convws.set_num_threads(1)
        found = problem.run(x, w, **options)
        assert forward_excess(problem, x, w, found) <= 1, kernel
        convws.set_num_threads(3)
        np.testing.assert_array_equal(problem.run(x, w, **options), found)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("algorithm", LAYERS)
def test_adversarial_data_is_within_the_bound(algorithm, seed, dtype):
    problem, x, w = draw_case(seed, algorithm, dtype)
    assert check(problem, x, w, algorithm=algorithm, workspace_mb=[1024, 0.5][seed % 2]) <= 1


@pytest.mark.usefixtures("largest_tile")
@pytest.mark.parametrize("algorithm", LAYERS)
def test_adversarial_data_breaks_the_bound_without_the_check(algorithm):
    cases = (draw_case(seed, algorithm) for seed in range(8))
    assert sum(check(*case, algorithm=algorithm, precision="fast") > 1 for case in cases) >= 4


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("algorithm", LAYERS)
def test_roundings_that_agree_are_within_the_bound(algorithm, seed, dtype):
    problem, x, w = draw_reciprocal_case(seed, algorithm, dtype)
    assert check(problem, x, w, algorithm=algorithm, workspace_mb=[1024, 1024, 0.5][seed % 3]) <= 1


@pytest.mark.parametrize("seed", [145, 146, 166, 197])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_bound_allows_for_points_whose_errors_agree(dtype, seed):
    assert check(*draw_aimed_case(seed, dtype=dtype), algorithm="winograd") <= 1


@pytest.mark.parametrize("seed", range(6))
def test_the_bound_holds_for_tiles_that_are_selected_to_break_it(seed):
    assert check(*draw_evolved_case(seed, generations=60), algorithm="winograd") <= 1


@pytest.mark.parametrize("seed", [0, 1, 10, 17, 20, 22])
def test_the_bound_allows_for_data_of_a_few_frequencies(dtype, seed):
    assert check(*draw_tone_case(seed, dtype=dtype), algorithm="fft") <= 1


@pytest.mark.parametrize("seed", range(100, 108))
@pytest.mark.parametrize("algorithm", LAYERS)
def test_layers_and_gradients_are_within_the_bound_on_adversarial_data(algorithm, seed):
    problem, x, w = draw_case(seed, algorithm)
    assert forward_excess(problem, x, w, problem.layer(w, algorithm=algorithm)(x)) <= 1
    # In the backward pass of the opposite operation, this x is the output's gradient.
    shape = problem.plan().output_shape
    if problem.operation == "conv":
        opposite = deconv(shape, w.shape, output_size=x.shape[2:], **problem.geometry)
    else:
        opposite = conv(shape, w.shape, **problem.geometry)
    other = draw(DATA, "step", seeded(seed), shape, "float32")
    assert gradient_excess(opposite, x, other, w, algorithm=algorithm) <= 1


def test_channels_that_cancel_in_the_spectrum_leave_their_errors():
    """The bright rows add nothing to any output, so the outputs' sizes do not show them."""
    problem = conv((16, 3, 40, 40), (1, 3, 7, 7), padding=3)
    x, w = np.zeros(problem.x_shape, "float32"), np.ones(problem.w_shape, "float32")
    x[:, 0], w[:, 2] = np.logspace(-3, -6, 16).reshape(-1, 1, 1), -2
    x[:, :, :6] = np.reshape([1.1, 1.5, 1.3], (3, 1, 1))
    assert check(problem, x, w, algorithm="fft") <= 1


@pytest.mark.parametrize("place", [(0, 8), (32, 64), (0, 64)])
@pytest.mark.parametrize("channels", [3, 6])
def test_spikes_that_cancel_in_the_spectrum_leave_their_errors(channels, place):
    """A spike's spectrum repeats a few values here, so their errors gather in a few outputs."""
    problem, rng = conv((48, channels, 200, 200), (1, channels, 31, 31)), seeded(channels, place)
    x, w = np.zeros(problem.x_shape, "float32"), np.zeros(problem.w_shape, "float32")
    taps = w[0, :, :1, :1]
    taps[:] = rng.uniform(1, 2, taps.shape)
    steps = np.reshape([1] * (channels - 1) + [1 - channels], taps.shape) / taps
    x[:] = np.logspace(-5.5, -4, 48).reshape(-1, 1, 1, 1)
    x[(..., *place)] = rng.uniform(1, 2, (48, 1)) * steps.ravel()
    # Beside these, the spike does not stand out enough to be left out of the transform.
    x[..., 70:120, 70:120] = rng.normal(size=(48, 1, 50, 50)) / 200 * steps
    products = x[..., :170, :170] * taps.astype(float)
    exact, sizes = (each.sum(1, keepdims=True) for each in (products, np.abs(products)))
    assert excess(problem.run(x, w, algorithm="fft"), exact, sizes, w.size) <= 1


def pruned_channels_and_a_mask(x, w):
    x, w = np.abs(x), np.abs(w)
    x[:, 4:, 10:40, 10:40], w[:, :4] = 0, 0
    return x, w


def a_lattice_under_missing_taps(x, w):
    x, w = x.copy(), w.copy()
    x[:, :16, ::3, ::3], w[:, :16, 1, 1] = 1e9, 0
    return x, w


@pytest.mark.parametrize("target", [None, "avx2"])
@pytest.mark.parametrize("spoil", [pruned_channels_and_a_mask, a_lattice_under_missing_taps])
def test_zeros_that_avoid_each_other(spoil, target):
    problem = conv((1, 64, 56, 56), (64, 64, 3, 3), padding=1)
    x, w = spoil(*problem.noise()[:2])
    with forced_target(target):
        assert problem.plan().algorithm == "winograd"
        network = convws.Network(lambda x: convws.conv2d(x, w, padding=1), x.shape)
        results = problem.run(x, w), problem.layer(w)(x), network(x)
        direct = problem.run(x, w, algorithm="implicit")
    for y in results:
        assert forward_excess(problem, x, w, y) <= 1
        assert y.min() >= 0 or w.min() < 0
        assert np.mean(y != direct) > 1 / 3  # Winograd's own


@pytest.mark.parametrize("channels", [17, 20, 32])
def test_norms_do_not_clear_an_input_that_meets_only_zeros(channels):
    """Between the bright pixels, the input is one channel, and only that channel is pruned."""
    problem = conv((2, channels, 12, 12), (16, channels, 3, 3), padding=1)
    x, w = np.zeros(problem.x_shape, "float32"), np.ones(problem.w_shape, "float32")
    x[:, 7], w[:, 7] = 1.1, 0
    x[:, 0, ::4, ::4] = 3.3
    assert check(problem, x, w, algorithm="winograd") <= 1


@pytest.mark.parametrize("channel", [5, 37, 127])
def test_partial_sums_meet_each_input_with_its_own_weight(channel):
    """The dim pixels' largest value is in the only channel that is pruned."""
    problem = conv((2, 128, 12, 12), (16, 128, 3, 3), padding=1)
    x, w = np.zeros(problem.x_shape, "float32"), np.ones(problem.w_shape, "float32")
    x[:, channel], w[:, channel] = 1.1, 0
    x[:, 64, ::4, ::4] = 3.3
    assert check(problem, x, w, algorithm="winograd") <= 1


def test_norms_do_not_count_pixels_that_a_stride_phase_skips():
    """The odd columns have one tap, so half of those in a transformed window meet no weight."""
    problem = conv((2, 16, 4, 41), (16, 16, 1, 3), stride=(1, 2))
    x, w = np.zeros(problem.x_shape, "float32"), np.ones(problem.w_shape, "float32")
    x[..., 3::6] = seeded().uniform(1, 2, x[..., 3::6].shape)
    w *= seeded().uniform(1, 2, w.shape)
    assert check(problem, x, w, algorithm="winograd") <= 1


@pytest.mark.parametrize("data", ["noise", "relu"])
@pytest.mark.parametrize("channels", [32, 64, 256])
def test_partial_sums_clear_the_outputs_that_merely_cancel(channels, data, same_tile):
    problem = conv((2, channels, 14, 14), (32, channels, 3, 3), padding=1)
    x, (_, w, bias) = draw(DATA, data, seeded(data), problem.x_shape, "float32"), problem.noise()
    w[3], w[4] = 0, w[4] * 1e-25  # as training leaves some filters
    high, fast = (
        problem.layer(w, bias, algorithm="winograd", precision=p)(x) for p in ("high", "fast")
    )
    np.testing.assert_array_equal(high, fast)


@pytest.mark.parametrize("algorithm", LAYERS)
def test_fast_breaks_the_bound_but_errs_only_by_the_largest_value(algorithm):
    """The first half is the control of the test above."""
    problem, rng = LAYERS[algorithm][0], seeded(algorithm)
    x, w, _ = problem.noise()
    x = np.where(rng.random(x.shape[2:]) < 0.002, np.float32(1e9), x)
    assert check(problem, x, w, algorithm=algorithm, precision="fast") > 10
    found, exact = (
        problem.run(x, w, algorithm=algorithm, precision="fast"),
        problem.run(x, w, **EXACT),
    )
    assert np.abs(found - exact).max() < 1e-4 * np.abs(exact).max()


@pytest.mark.parametrize("data", ["nan", "nan region", "infinity"])
@pytest.mark.parametrize("algorithm", LAYERS)
def test_fast_keeps_what_is_not_finite_in_its_windows(algorithm, data):
    for problem in LAYERS[algorithm]:
        x, w = draw(DATA, data, seeded(data), problem.x_shape, "float32"), problem.noise()[1]
        found = problem.run(x, w, algorithm=algorithm, precision="fast")
        np.testing.assert_allclose(found, problem.run(x, w, **EXACT), atol=0.02)


@pytest.mark.parametrize("precision", ["high", "fast"])
@pytest.mark.parametrize("algorithm", LAYERS)
def test_clean_data_is_left_to_the_transform(algorithm, precision, same_tile):
    """A check that sent everything to direct sums would meet the bound too."""
    own = conv((3, 32, 30, 30), (32, 32, 3, 3), padding=1)
    problem = own if algorithm == "winograd" else LAYERS[algorithm][0]
    x, w, _ = problem.noise()
    high, fast = (problem.run(x, w, algorithm=algorithm, precision=p) for p in ("high", "fast"))
    assert np.mean(high == fast) > 0.99
    layer = problem.layer(w, algorithm=algorithm, precision=precision)
    assert np.mean(layer(x) == problem.run(x, w, algorithm="implicit")) < 0.5
    gradient = problem.gradient("float32", noise=True)
    high, fast = (
        problem.backward(gradient, x, w, algorithm=algorithm, precision=p) for p in ("high", "fast")
    )
    np.testing.assert_array_equal(high.w, fast.w)


@pytest.mark.parametrize("algorithm", LAYERS)
def test_a_window_of_zeros_gives_the_bias(algorithm):
    for problem in LAYERS[algorithm][:4]:
        x = draw(DATA, "black background", seeded(algorithm), problem.x_shape, "float32")
        _, w, bias = problem.noise()
        y = problem.layer(w, bias, algorithm=algorithm)(x)
        is_blank = problem.run(x, np.abs(w), **EXACT) == 0
        assert is_blank.any()
        assert not (y - bias.reshape(-1, *[1] * (x.ndim - 2)))[is_blank].any()


@pytest.mark.parametrize("algorithm", LAYERS)
def test_weights_that_are_not_finite_reach_their_own_channel(algorithm):
    problem = conv((1, 16, 30, 30), (4, 16, 5, 5))
    x, w, _ = problem.noise()
    x[..., :15] = 0
    w[1, 2, 3, 4], w[2, 0, 0, 0] = np.nan, np.inf
    for precision in ("high", "fast")[: 1 + (algorithm == "fft")]:
        found = problem.run(x, w, algorithm=algorithm, precision=precision)
        np.testing.assert_allclose(found, problem.run(x, w, **EXACT), atol=1e-3)


def test_a_retry_whose_spectrum_would_overflow_gives_way_to_direct_sums():
    problem = conv((1, 2, 60000), (1, 2, 2001))
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=problem.x_shape), rng.normal(size=problem.w_shape)
    x[0, 0] *= np.where(np.arange(60000) % 12000 < 1000, 1e28, 1)
    x[0, 1] *= 1e-3
    w[0, 1] = 0
    x[0, 1, 20711], w[0, 1, 1000] = 1e22, 1e18  # a spike, but dim beside the other channel
    x, w = x.astype("float32"), w.astype("float32")
    found = problem.run(x, w, algorithm="fft")
    assert found[0, 0, 19711] == np.inf
    assert forward_excess(problem, x, w, found) <= 1


def test_spectra_that_would_overflow_are_not_used():
    problem = LAYERS["fft"][0]
    x, w = np.full(problem.x_shape, 1e25, "float32"), np.full(problem.w_shape, 1e10, "float32")
    assert check(problem, x, w, algorithm="fft", precision="fast") <= 1


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("algorithm", LAYERS)
def test_both_gradients_are_within_the_bound(algorithm, data):
    for other in ("noise", "relu", "beads", "decay", "black background", "uneven channels"):
        rng = seeded(algorithm, data, other)
        problem, (first, second) = rng.choice(LAYERS[algorithm]), rng.permutation([data, other])
        x = draw(DATA, first, rng, problem.x_shape, "float32")
        gradient = draw(DATA, second, rng, problem.plan().output_shape, "float32")
        w = draw(KERNELS, rng.choice(list(KERNELS)), rng, problem.w_shape, "float32")
        assert gradient_excess(problem, gradient, x, w, algorithm=algorithm) <= 1, other


@pytest.mark.parametrize("fill", [-9999, 1e20])
@pytest.mark.parametrize("share", [0.0013, 0.05])
@pytest.mark.parametrize("channels", [slice(None), slice(5, 6)])
def test_a_masked_fill_stays_out_of_the_weight_gradient(fill, share, channels):
    problem = conv((8, 64, 28, 28), (64, 64, 3, 3), padding=1)
    (x, w, _), gradient = problem.noise(), problem.gradient("float32", noise=True)
    is_missing = seeded(share).random((8, 1, 28, 28)) < share
    x[:, channels] = np.where(is_missing, fill, x[:, channels])
    gradient *= convws.conv(is_missing * 1.0, np.ones((1, 1, 3, 3)), padding=1) == 0
    found, exact = (problem.backward(gradient, x, w, **how).w for how in ({}, EXACT))
    np.testing.assert_allclose(found, exact, atol=0.02)


def test_fills_under_a_kernel_with_zeros():
    x = np.where(seeded().random((1, 1, 384, 384)) < 0.05, 1e20, 1).astype("float32")
    y = convws.conv(x, np.eye(21, dtype="float32")[None, None] / 21, algorithm="fft")
    assert y.min() == pytest.approx(1)


def test_a_star_on_black_reaches_only_its_windows():
    x = np.zeros((1, 1, 256, 256), "float32")
    x[..., 100, 100] = 1e9
    y = convws.conv(x, np.full((1, 1, 21, 21), 1 / 441, "float32"), algorithm="fft")
    assert (np.count_nonzero(y), y.min()) == (441, 0)


def test_a_mean_over_a_disk_is_never_negative():
    x = np.zeros((1, 1, 256, 256), "float32")
    x[..., 100:130, 100:130] = 1
    disk = (np.hypot(*np.ogrid[-10:11, -10:11]) <= 10).astype("float32")[None, None]
    y, counts = (convws.conv(x, disk / disk.sum(), algorithm=a) for a in ("fft", "implicit"))
    np.testing.assert_allclose(y, counts, rtol=1e-3, atol=0)


def test_later_samples_leave_a_causal_layer_within_the_bound():
    problem = conv((1, 64, 4000), (64, 64, 3), padding=((2, 0),))
    x, w, _ = problem.noise()
    louder = x * np.where(np.arange(4000) > 2001, 100, 1).astype("float32")
    assert check(problem, louder, w, algorithm="winograd") <= 1
    quiet, loud = (problem.run(given, w, algorithm="implicit") for given in (x, louder))
    np.testing.assert_array_equal(quiet[..., :2002], loud[..., :2002])


@pytest.mark.parametrize("precision", ["exact", "local", None, 1])
def test_an_unknown_precision_is_refused(precision):
    x = np.ones((1, 1, 4), "float32")
    for call in (
        convws.conv,
        convws.deconv,
        convws.plan_conv,
        lambda x, w, **o: convws.Conv(w, **o),
    ):
        with pytest.raises((TypeError, ValueError), match="precision"):
            call(x, x, precision=precision)
