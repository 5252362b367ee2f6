"""Quick local timings, skipped unless pytest is given --benchmark-only."""

import pytest

from problems import conv, deconv

LAYERS = {
    "resnet-stem": conv((8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    "resnet-56": conv((8, 64, 56, 56), (64, 64, 3, 3), padding=1),
    "bottleneck": conv((8, 256, 56, 56), (64, 256, 1, 1)),
    "mobilenet-depthwise": conv((8, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144),
    "dcgan-up": deconv((16, 256, 8, 8), (256, 128, 4, 4), stride=2, padding=1),
    "lenet-single": conv((1, 1, 28, 28), (6, 1, 5, 5), padding=2),
}

pytestmark = [
    pytest.mark.benchmark(max_time=0.5),
    pytest.mark.parametrize("name", LAYERS),
]


def time_warm(benchmark, name, call):
    benchmark.group = name
    call()  # compiles, and fills the pool
    benchmark(call)


def test_function(benchmark, name, algorithm):
    problem = LAYERS[name]
    arrays = problem.noise()
    benchmark.extra_info["workspace_bytes"] = problem.plan(algorithm=algorithm).workspace_bytes
    time_warm(benchmark, name, lambda: problem.run(*arrays, algorithm=algorithm))


def test_prepared_layer(benchmark, name):
    problem = LAYERS[name]
    x, w, bias = problem.noise()
    layer = problem.layer(w, bias)
    time_warm(benchmark, name, lambda: layer(x))
