"""<conv(x, w), y> equals <x, deconv(y, w)>: a check that needs no reference values."""

import numpy as np
import pytest
from hypothesis import given

import convws
from algorithms import EXACT_ALGORITHMS
from reference import conv_pads, per_axis
from strategies import budgets_mb, problems


def explicit_pads(problem):
    geometry, sizes = problem.geometry, problem.x_shape[2:]
    spans = [(k - 1) * d + 1 for k, d in zip(problem.w_shape[2:], geometry["dilation"])]
    paddings = per_axis(geometry["padding"], len(sizes))
    return list(map(conv_pads, paddings, sizes, spans, geometry["stride"]))


@given(problem=problems("conv"), budget=budgets_mb)
def test_deconv_is_the_adjoint_of_conv(algorithm, problem, budget):
    settings = {name: problem.geometry[name] for name in ("stride", "dilation", "groups")}
    settings |= {"algorithm": algorithm, "workspace_mb": budget}
    padding = problem.geometry["padding"]
    if padding in ("full", "causal"):  # deconv has no such names
        padding = explicit_pads(problem)

    x, w, _ = problem.integers("float64")
    forward = convws.conv(x, w, padding=padding, **settings)
    y = np.random.default_rng(1).integers(-9, 10, forward.shape).astype("float64")
    backward = convws.deconv(y, w, padding=padding, output_size=x.shape[2:], **settings)

    assert backward.shape == x.shape
    tolerance = 0 if algorithm in EXACT_ALGORITHMS else 1e-6
    assert np.vdot(forward, y) == pytest.approx(np.vdot(x, backward), rel=0, abs=tolerance)
