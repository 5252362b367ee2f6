"""A bias, a residual and an activation, applied by whichever kernel stores the result."""

import math

import numpy as np
import pytest
import scipy.special

import engine
from algorithms import assert_matches
from convws._core.geometry import Epilogue
from convws._cpu import select
from engine import in_layout
from problems import conv, deconv

LAYERS = {
    "wide": conv((2, 19, 21, 23), (37, 19, 3, 3), padding=1),
    "narrow": conv((1, 2, 9, 301), (3, 2, 3, 3), padding=1),
    "depthwise": conv((2, 35, 13, 11), (35, 1, 3, 3), padding=1, groups=35),
    "long rows": conv((1, 17, 9, 19), (17, 1, 9, 9), padding=4, groups=17),
    "pairs": conv((1, 36, 9, 11), (36, 2, 3, 3), padding=1, groups=18),
    "mostly padding": conv((1, 3, 2, 2), (5, 3, 3, 3), padding=9),
    "small input": conv((2, 1, 2, 2), (2, 1, 30, 30), padding="full"),
    "up": deconv((2, 5, 9, 21), (5, 18, 4, 4), stride=2, padding=1),
    "up with gaps": deconv((1, 3, 7, 13), (3, 2, 3, 3), stride=(1, 5)),
}
FORMULAS = {
    "identity": lambda x, a, b: x,
    "clip": np.clip,
    "leaky_relu": lambda x, a, b: np.where(x < 0, a * x, x),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: x * np.clip(a * x + b, 0, 1),
    "sigmoid": lambda x, a, b: scipy.special.expit(x),
    "silu": lambda x, a, b: x * scipy.special.expit(x),
    "tanh": lambda x, a, b: np.tanh(x),
    "elu": lambda x, a, b: np.where(x < 0, a * np.expm1(np.minimum(x, 0)), x),
    "gelu": lambda x, a, b: x * scipy.special.ndtr(x),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("algorithm", ["implicit", "im2col", "winograd", "fft"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_residual_and_a_clip(name, algorithm, channels_last, monkeypatch):
    problem = LAYERS[name]
    x, w, bias = problem.integers()
    x, residual = (in_layout(array, channels_last) for array in (x, problem.gradient()))
    call = engine.described(problem, x, w, monkeypatch, channels_last=channels_last)
    fused = call.problem._replace(epilogue=Epilogue("clip", -2, 50, adds_residual=True))
    if select._FORWARD[algorithm].unsupported_reason(fused):
        algorithm = "auto"
    expected = np.clip(in_layout(problem.expected, channels_last) + residual, -2, 50)
    for budget in (0, math.inf):
        schedule = select.select_forward(fused, algorithm, budget, 2).schedule
        y = engine.run(schedule, call, x=x, w=w, bias=bias, residual=residual)
        assert_matches(y, expected, algorithm)


def test_the_direct_fallback_applies_it_too(monkeypatch):
    problem = LAYERS["wide"]
    x, w, bias = problem.integers()
    x[0, 0, 5, 5] = np.nan
    call = engine.described(problem, x, w, monkeypatch)
    fused = call.problem._replace(epilogue=Epilogue("clip", 0, math.inf))
    schedule = select.select_forward(fused, "winograd", math.inf, 2).schedule
    expected = np.maximum(problem.expected, 0.0)
    expected[0, :, 4:7, 4:7] = np.nan
    np.testing.assert_allclose(engine.run(schedule, call, x=x, w=w, bias=bias), expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_each_activation(name, dtype, monkeypatch):
    x = np.concatenate(
        [np.linspace(-12, 12, 999), np.geomspace(1e-20, 1e20, 41) * [[1], [-1]]], None
    )
    x, w = np.append(x, np.nan).astype(dtype)[None, None], np.ones((1, 1, 1), dtype)
    call = engine.described(conv(x.shape, w.shape), x, w, monkeypatch)
    fused = call.problem._replace(epilogue=Epilogue(name, 0.25, 0.5))
    y = engine.run(select.select_forward(fused, "implicit", math.inf, 1).schedule, call, x=x, w=w)
    rounding = np.finfo(dtype).eps
    expected = FORMULAS[name](x.astype(float), 0.25, 0.5)
    np.testing.assert_allclose(
        y, expected, rtol=16 * rounding, atol=rounding * ("gelu" in name) + 1e-37
    )
