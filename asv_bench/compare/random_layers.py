"""Seeded layers of the kinds that networks and filters use."""

import math
import random

from benchmarks.workloads import Workload

KINDS = (
    "dense",
    "3x3",
    "pointwise",
    "depthwise",
    "grouped",
    "strided",
    "dilated",
    "deconv",
    "filter",
)
CHANNELS = (3, 8, 13, 16, 24, 32, 40, 50, 64, 96, 100, 128, 192, 256, 384, 512)
SIDES = {1: (50, 20_000), 2: (7, 224), 3: (6, 48)}
FILTER_SIDES = {1: (5_000, 500_000), 2: (64, 1500), 3: (24, 100)}
FILTER_TAPS = {1: (5, 2000), 2: (3, 63), 3: (3, 11)}
FLOPS = (1e6, 4e9)  # below this range, every algorithm takes the fixed cost of a call
LARGEST_ARRAY = 2**23  # elements


def random_layers(count, seed):
    rng = random.Random(seed)
    return [_affordable_layer(rng, KINDS[index % len(KINDS)]) for index in range(count)]


def _affordable_layer(rng, kind):
    while True:
        layer = _draw(rng, kind)
        elements = max(math.prod(layer.x_shape), math.prod(layer.output_shape))
        if FLOPS[0] <= layer.direct_flops <= FLOPS[1] and elements <= LARGEST_ARRAY:
            return layer


def _log_uniform(rng, low, high):
    return round(low * (high / low) ** rng.random())


def _draw(rng, kind):
    rank = rng.choice((1, 2, 2, 2, 2, 3))
    batch = rng.choice((1, 1, 1, 2, 3, 4, 8, 16, 32, 64))
    inputs, outputs = rng.choices(CHANNELS, k=2)
    side, taps = _log_uniform(rng, *SIDES[rank]), rng.choice((3, 3, 5, 7))
    stride = dilation = groups = 1
    match kind:
        case "dense":
            taps = rng.choice((5, 7, 9))
        case "3x3":
            rank, taps = max(rank, 2), 3
            side = _log_uniform(rng, *SIDES[rank])
        case "pointwise":
            taps = 1
        case "depthwise":
            groups = outputs = inputs
            stride = rng.choice((1, 1, 2))
        case "grouped":
            groups = rng.choice((2, 4, 8, 32))
            inputs, outputs = (groups * max(2, n // groups) for n in (inputs, outputs))
        case "strided":
            stride = rng.choice((2, 2, 3, 4))
        case "dilated":
            taps, dilation = 3, rng.choice((2, 3, 4, 6))
        case "deconv":
            taps, stride = rng.choice(((2, 2), (3, 1), (3, 2), (4, 2), (4, 2), (8, 4)))
        case "filter":
            inputs, outputs = 1, rng.choice((1, 1, 4, 8))
            side = _log_uniform(rng, *FILTER_SIDES[rank])
            taps = _log_uniform(rng, *FILTER_TAPS[rank]) | 1

    if kind == "deconv":
        operation, channels, padding = "deconv", (inputs, outputs), (taps - stride) // 2
    else:
        operation, channels, padding = "conv", (outputs, inputs // groups), taps // 2 * dilation
    sides = [side + rng.choice((0, 0, 1, side // 3)) for _ in range(rank)]
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    dtype = "float64" if rng.random() < 0.12 else "float32"
    shapes = (batch, inputs, *sides), channels + (taps,) * rank
    return Workload(operation, *shapes, geometry, kind, dtype)
