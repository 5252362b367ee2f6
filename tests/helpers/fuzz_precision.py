"""Search for data that breaks the bound of `precision="high"`.

    python tests/helpers/fuzz_precision.py FIRST_SEED STOP_SEED

The input is a bright pattern, which the windows or the weights partly avoid, over a dim background.
The background fades by small steps, so some windows' sums fall just above the accuracy check's
threshold, where an error bound that is too low would show.
"""

import sys

import numpy as np

import convws
from awkward import EXACT, excess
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


def _problem(rng, algorithm):
    if algorithm == "fft":
        channels, taps = rng.choice([1, 2, 6]), rng.choice([7, 12])
        return conv((12, channels, 40, 40), (2, channels, taps, taps), padding=taps // 2)
    channels, size = rng.choice([5, 16, 40, 64, 128, 256]), rng.choice([8, 14, 18])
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
    for algorithm in ("winograd", "fft"):
        worst = 0
        for seed in range(int(sys.argv[1]), int(sys.argv[2])):
            problem, x, w = draw_case(seed, algorithm)
            share = forward_excess(problem, x, w, problem.run(x, w, algorithm=algorithm))
            worst = max(worst, share)
            if share > 1:
                print(f"{algorithm}, seed {seed}: {share:.3g} times the bound")
        print(f"{algorithm}: the largest error is {worst:.3g} of the bound")
