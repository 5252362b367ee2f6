"""Search for data that breaks the bound of `precision="high"`.

    python tests/helpers/fuzz_precision.py FIRST_SEED STOP_SEED

The input is a bright pattern, which the windows or the weights partly avoid, over a dim background.
The background fades by small steps, so some windows' sums fall just above the accuracy check's
threshold, where an error bound that is too low would show.
"""

import itertools
import math
import sys

import numpy as np

import convws
from awkward import EXACT, excess
from convws._cpu.winograd.matrices import error_growth, matrix
from problems import conv, deconv


def _up_and_down(rng, count):
    """Equal steps up, and then equal steps back to zero: their roundings add up."""
    period = max(2, count // rng.choice([1, 2, 4]))
    ups = int(np.clip(period * rng.uniform(0.25, 0.75), 1, period - 1))
    return np.where(np.arange(count) % period < ups, 1, -ups / (period - ups))


# Values along the channels; `signs` are shared between x and w.
PROFILES = {
    "equal": lambda rng, signs: np.ones_like(signs),
    "noise": lambda rng, signs: rng.normal(size=signs.size),
    "positive": lambda rng, signs: np.abs(rng.normal(size=signs.size)),
    "signs": lambda rng, signs: signs,
    "alternating": lambda rng, signs: np.where(np.arange(signs.size) % 2, 1, rng.uniform(0.5, 1)),
    "up and down": lambda rng, signs: _up_and_down(rng, signs.size),
    "signs, up and down": lambda rng, signs: signs * _up_and_down(rng, signs.size),
    "uneven": lambda rng, signs: 10 ** rng.uniform(-4, 0, signs.size),
}


def _problem(rng, algorithm, channels=(5, 16, 40, 64, 128, 256), fft_channels=(1, 2, 6)):
    if algorithm == "fft":
        channels, taps = rng.choice(fft_channels), rng.choice([7, 12])
        return conv((12, channels, 40, 40), (2, channels, taps, taps), padding=taps // 2)
    channels, size = rng.choice(channels), rng.choice([8, 14, 18])
    x = (24, channels, size, size)
    return rng.choice(
        [
            *[conv(x, (24, channels, 3, 3), padding=1)] * 4,
            conv(x, (16, channels, 5, 5), padding=2),
            conv(x, (16, channels, 3, 3), padding=1, stride=2),
            conv((24, channels, 90), (24, channels, 3), padding=2, dilation=2),
            conv((8, channels, 3, 8, 8), (16, channels, 3, 3, 3), padding=1),
            deconv(x, (channels, 16, 4, 4), stride=2, padding=1),
        ]
    )


def _bright_pixels(rng, shape):
    places = np.indices(shape)[2:]
    lattice = (places % rng.integers(2, 7) == 0).all(0)
    region = places[rng.integers(len(places))] < rng.integers(1, 7)
    return [lattice, region, rng.random(shape) < rng.choice([0.02, 0.1])][rng.integers(3)]


def _dim_windows(rng, shape, kernel):
    """Holes just large enough for a window, so that the bright pixels fill most of each tile."""
    places, gap = np.indices(shape), rng.integers(2, 8)
    starts = (rng.integers(16, size=(shape[0], *(1,) * (len(shape) - 1))) for _ in kernel)
    return np.all([(p + s) % (k + gap) < k for p, s, k in zip(places[2:], starts, kernel)], 0)


def draw_case(seed, algorithm, dtype="float32"):
    """Return a problem, and its x and w."""
    rng = np.random.default_rng(seed)
    problem = _problem(rng, algorithm)
    batch, channels, *space = problem.x_shape
    signs, ones = rng.choice([-1.0, 1.0], channels), (1,) * len(space)
    bright, weights = (
        PROFILES[name](rng, signs).reshape(-1, *ones) for name in rng.choice(list(PROFILES), 2)
    )
    outputs, kernel = problem.w_shape[problem.operation == "deconv"], problem.w_shape[2:]
    taps = rng.normal(size=(outputs, 1, *kernel)) ** rng.integers(3)
    w = weights * taps * rng.uniform(1, 2, (outputs, 1, *ones))

    # Some weights are pruned, and the bright values keep to those channels, or to any.
    is_pruned = rng.random((channels, *ones)) < rng.choice([0, 0.1, 0.5, 1])
    w *= ~(is_pruned & (rng.random(kernel) < rng.choice([0.3, 0.8, 1 - is_pruned.all()])))
    if is_pruned.any() and rng.random() < 0.5:
        bright = bright * is_pruned
    decades = rng.choice([3, 3, 9]) + 2 * (dtype == "float64") + 2 * (algorithm == "fft")
    fade = np.logspace(0, -decades, batch).reshape(-1, 1, *ones)
    dim = fade * np.abs(rng.normal(size=problem.x_shape)) ** rng.integers(2)
    dim *= rng.random((batch, 1, *space)) < rng.choice([0.1, 1, 1])
    scale = rng.uniform(1, 2, (batch, 1, *ones)) * rng.choice([1, 1, 1e-12, -9999, 1e9])
    dim *= signs.reshape(-1, *ones) ** rng.integers(2)
    x = np.where(_bright_pixels(rng, (batch, 1, *space)), bright, dim)
    w = w.swapaxes(0, 1) if problem.operation == "deconv" else w
    return problem, (scale * x).astype(dtype), np.ascontiguousarray(w, dtype)


def _between_spikes(rng, count):
    """Large sums that later channels cancel. Every small step between rounds the same way."""
    steps = np.full(count, 10 ** rng.uniform(-6, -3))
    spikes = [np.array([0, -1]), np.arange(0, count, 32), np.array([0, 32 % count])][
        rng.integers(3)
    ]
    steps[spikes] = (-1) ** np.arange(spikes.size)
    return steps


def draw_reciprocal_case(seed, algorithm, dtype="float32"):
    """Likewise, with x as the reciprocal of the weights, so that their products are equal steps.

    Neither operand looks regular, and every sum over the channels returns to zero.
    """
    rng = np.random.default_rng(seed)
    problem = _problem(
        rng, algorithm, channels=[2, 32, 64, 128, 256, 512], fft_channels=[6, 32, 96]
    )
    batch, channels, *space = problem.x_shape
    ones = (1,) * len(space)
    steps = rng.choice([_up_and_down, _between_spikes])(rng, channels).reshape(-1, *ones)
    weights = np.sqrt(np.abs(steps)) * rng.choice([-1, 1], steps.shape)
    weights *= rng.uniform(1, rng.choice([1.001, 2]), steps.shape)
    outputs, kernel = problem.w_shape[problem.operation == "deconv"], problem.w_shape[2:]
    taps = rng.normal(size=(outputs, 1, *kernel)) ** rng.integers(3)
    w = weights * taps * rng.uniform(1, 2, (outputs, 1, *ones))

    shape = (batch, 1, *space)
    stripes = math.prod(
        rng.choice([-1, 1], (batch, 1, *p.shape)) for p in np.indices(space, sparse=True)
    )
    pattern = [np.ones(shape), rng.normal(size=shape), stripes * rng.uniform(0.9, 1, shape)]
    bright = steps / weights * pattern[rng.choice([0, 1, 2, 2])]
    is_bright = ~_dim_windows(rng, shape, kernel) if seed % 4 else _bright_pixels(rng, shape)
    first = {"float32": -0.5, "float64": -2}[np.dtype(dtype).name] - 0.5 * (algorithm == "fft")
    dim = np.logspace(first, first - 3, batch).reshape(-1, 1, *ones) * np.abs(steps) / weights
    x = np.where(is_bright, bright, dim)
    w = w.swapaxes(0, 1) if problem.operation == "deconv" else w
    x *= rng.uniform(1, 2, (batch, 1, *ones))
    return problem, x.astype(dtype), np.ascontiguousarray(w, dtype)


def draw_aimed_case(seed, algorithm="winograd", dtype="float32"):
    """Likewise, of one tile, with the errors of all its points aimed at one output.

    The first channel is large. Every other product is just under half a unit in the last place of
    its point's sum, so it is lost, and has the sign that makes those losses add up.
    """
    rng, size = np.random.default_rng(seed), 6 + seed % 3
    problem = conv((400, 32, size, size), (16, 32, 3, 3))
    b, g, a = (matrix(role, size, 3) for role in ("input", "weights", "output"))
    taps, (row, column) = rng.normal(size=(3, 3)), rng.integers(size - 2, size=2)
    points, back, inverse = g @ taps @ g.T, np.outer(a[row], a[column]), np.linalg.inv(b)
    w = np.broadcast_to(taps / 4096, problem.w_shape).copy()
    w[:, 0] = taps

    # Outside the output's window, spread the sums over the points so that all count, or else at
    # random.
    shares = (np.abs(a).T / error_growth(size, 3)).max(1)
    shares = np.outer(shares, shares).reshape(-1, 1)
    is_bright = np.ones((size, size), bool)
    is_bright[row : row + 3, column : column + 3] = False
    terms = (np.kron(b, b) * points.reshape(-1, 1) * shares)[:, is_bright.ravel()]
    wanted = back.reshape(-1, 1) / shares * rng.choice([-1, 1], (size**2, 20))
    bright = np.linalg.lstsq(terms, wanted, rcond=1e-3)[0].T
    bright[::2] = rng.normal(size=bright[::2].shape)
    x = np.zeros((20, 20, *problem.x_shape[1:]))
    x[:, :, 0, is_bright] = (bright / np.abs(bright).max(1, keepdims=True))[:, None]
    decades = np.linspace(-2.7, -0.3, 20) - 1.7 * (np.dtype(dtype) == "float64")
    x[:, :, 0, ~is_bright] = 10 ** decades[:, None] * np.sign(taps).ravel()
    x = x.reshape(problem.x_shape)
    steps = 0.49 * np.spacing(np.abs(points * (b @ x[:, :1] @ b.T)).astype(dtype)) * np.sign(back)
    x[:, 1:] = inverse @ (steps * 4096 / points) @ inverse.T
    return problem, x.astype(dtype), w.astype(dtype)


def draw_tone_case(seed, algorithm="fft", dtype="float32"):
    """Likewise, with bursts of a tone that the weights reject. Few frequencies hold all of each."""
    rng = np.random.default_rng(seed)
    taps, gap = 64 * rng.choice([15, 31, 62]), rng.choice([1, 1, 4])
    problem = conv((16, 1, taps * rng.integers(4, 12)), (1, 1, taps))
    places = np.arange(problem.x_shape[-1])
    pattern = rng.normal(size=rng.choice([2, 2, 4, 8]))
    tone = np.resize(np.kron(pattern - pattern.mean(), np.eye(gap)[0]), places.size)
    phase = places / taps % rng.integers(4, 8)
    bursts = np.where(phase < 2, np.sin(np.pi * phase / 2) ** rng.choice([0, 2]), 0)
    dim = np.logspace(-2, -6, 16).reshape(-1, 1, 1) * (1 if dtype == "float32" else 0.02)
    x, w = tone * bursts * rng.uniform(1, 2, dim.shape) + dim, places[:taps] % gap == 0
    return problem, x.astype(dtype), w.astype(dtype).reshape(problem.w_shape)


def draw_evolved_case(seed, algorithm="winograd", dtype="float32", generations=400):
    """Likewise, of single tiles that are mutated and selected for their error over the bound."""
    rng, tiles, parents = np.random.default_rng(seed), 1024, 32
    size, taps = [(6, 3), (5, 3), (6, 3), (8, 3), (6, 5), (8, 5)][seed % 6]
    problem = conv((tiles, 1, size, size), (16, 1, taps, taps))
    w = rng.normal(size=problem.w_shape) * (rng.random(problem.w_shape) < rng.choice([0.2, 0.5, 1]))
    w = w.astype(dtype)
    found, exact = problem.layer(w, algorithm=algorithm), problem.layer(w, **EXACT)
    sizes = problem.layer(np.abs(w), **EXACT)
    x = rng.normal(size=problem.x_shape) * 10 ** rng.uniform(-3, 0, problem.x_shape)
    for tile, (row, column) in zip(x, rng.integers(size - taps + 1, size=(tiles, 2))):
        window = tile[:, row : row + taps, column : column + taps]
        window[:] = np.sign(window) * 10 ** rng.uniform(-5, -1)
    x, digits = x.astype(dtype), np.finfo(dtype).precision
    for _ in range(generations):
        shares = np.abs(found(x) - exact(x)) / (sizes(np.abs(x)) + 1e-300)
        best = np.argsort(shares.max((1, 2, 3)))[-parents:]
        x = x[np.concatenate([best, rng.choice(best, tiles - parents)])]
        changes = rng.normal(size=x.shape) * 10 ** rng.uniform(-digits - 1, 0.3, (tiles, 1, 1, 1))
        x[parents:] *= 1 + (changes * (rng.random(x.shape) < 1.5 / size**2))[parents:]
    return problem, x, w


def forward_excess(problem, x, w, found):
    """Return the largest error of a result over what the manual allows."""
    exact, sizes, terms = (
        problem.run(take(x), take(w), **EXACT) for take in (np.asarray, np.abs, np.ones_like)
    )
    return excess(found, exact, sizes, terms)


def gradient_excess(problem, gradient, x, w, **options):
    """Likewise of the gradients of x and w."""
    found = problem.backward(gradient, x, w, **options)
    exact, sizes, terms = (
        problem.backward(take(gradient), take(x), take(w), **EXACT)
        for take in (np.asarray, np.abs, np.ones_like)
    )
    return max(map(excess, found[:2], exact[:2], sizes[:2], terms[:2]))


if __name__ == "__main__":
    convws.set_num_threads(1)
    draws = [
        *itertools.product(("winograd", "fft"), (draw_case, draw_reciprocal_case)),
        ("winograd", draw_aimed_case),
        ("winograd", draw_evolved_case),
        ("fft", draw_tone_case),
    ]
    for (algorithm, draw), dtype in itertools.product(draws, ("float32", "float64")):
        name, worst = f"{algorithm}, {draw.__name__}, {dtype}", 0
        for seed in range(int(sys.argv[1]), int(sys.argv[2])):
            problem, x, w = draw(seed, algorithm, dtype)
            share = forward_excess(problem, x, w, problem.run(x, w, algorithm=algorithm))
            worst = max(worst, share)
            if share > 1:
                print(f"{name}, seed {seed}: {share:.3g} times the bound")
        print(f"{name}: the largest error is {worst:.3g} of the bound")
