"""Dot products along the input channels: their values, their scratch, their bits, and their use."""

import math

import numpy as np
import pytest

import convws
import engine
from algorithms import assert_matches, assert_same_bits
from convws import nn
from convws._cpu import machine, select
from convws._cpu.implicit import channel_dots
from engine import in_layout
from guard_pages import guarded_copy, needs_mprotect
from layouts import LAYOUTS
from problems import conv, deconv
from targets import forced_target

# At most four outputs, so that the narrowest vectors cover them too.
LAYERS = {
    "to RGB": conv((2, 64, 13, 11), (3, 64, 3, 3), padding=1),
    "pointwise": conv((3, 67, 13, 11), (2, 67, 1, 1)),
    "one position": conv((1, 16, 3), (1, 16, 3)),
    "strided": conv((9, 35, 15, 22), (4, 35, 5, 5), stride=(2, 3), padding=(2, 7)),
    "reflected": conv(
        (2, 19, 21, 18), (1, 19, 3, 2), dilation=3, padding=4, padding_mode="reflect"
    ),
    "grouped": conv((2, 51, 9, 14), (9, 17, 3, 3), padding=1, groups=3),
    "volume": conv((1, 17, 7, 8, 11), (2, 17, 3, 2, 2), stride=2, padding=(1, 0, 1)),
    "up": deconv((2, 70, 9, 7), (70, 3, 4, 3), stride=2, padding=1, output_padding=(0, 1)),
    "up, grouped": deconv((1, 64, 41), (64, 2, 8), stride=4, padding=2, groups=2),
}
# Small caches make these inputs far ones, which are prefetched.
CACHES = [{}, {"l1_bytes": 1024, "l2_bytes": 2048}]


def dotted(problem, arrays, monkeypatch, channels_last=True, budget=math.inf, threads=3):
    x, w, bias = arrays
    call = engine.described(problem, x, w, monkeypatch, channels_last=channels_last)
    schedule = select.select_forward(call.problem, "dots", budget, threads).schedule
    assert schedule.nbytes <= max(budget, channel_dots.minimum_bytes(call.problem))
    return engine.run(schedule, call, x=x, w=w, bias=bias)


def with_pixels(x, w, bias):
    return in_layout(x, True), w, bias


@needs_mprotect
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_values_from_nothing_but_its_arrays(name, channels_last, monkeypatch):
    problem = LAYERS[name]
    x, w, bias = problem.integers()
    for budget, side, caches in zip((0, math.inf), ("after", "before"), CACHES):
        arrays = [guarded_copy(a, side) for a in (in_layout(x, channels_last), w, bias)]
        with forced_target(**caches):
            found = dotted(problem, arrays, monkeypatch, channels_last, budget)
        assert_matches(found, in_layout(problem.expected, channels_last), "implicit")


def test_every_number_of_outputs(monkeypatch):
    for outputs in range(1, machine.current.lanes(np.dtype("float32")) + 1):
        problem = conv((1, 37, 5, 9), (outputs, 37, 3, 3), padding=1)
        found = dotted(problem, with_pixels(*problem.integers()), monkeypatch)
        assert_matches(found, in_layout(problem.expected, True), "implicit")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, monkeypatch):
    problem = LAYERS["up"]
    x, w, bias = problem.integers()
    found = dotted(problem, (LAYOUTS[layout](x), LAYOUTS[layout](w), bias), monkeypatch, False)
    assert_matches(found, problem.expected, "implicit")


@pytest.mark.parametrize("name", ["to RGB", "strided", "up"])
def test_bits_do_not_depend_on_threads_or_budget(name, monkeypatch):
    problem = LAYERS[name]
    arrays = with_pixels(*problem.noise())
    first, *others = (
        dotted(problem, arrays, monkeypatch, budget=budget, threads=threads)
        for threads, budget in ((1, math.inf), (7, math.inf), (2, 0))
    )
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("wild", [np.nan, np.inf])
@pytest.mark.parametrize("channel", [0, 66])
def test_a_wild_value_stays_in_its_pixel(wild, channel, monkeypatch):
    problem = LAYERS["pointwise"]
    x, w, bias = problem.integers()
    x[1, channel, 5, 5] = wild
    expected = in_layout(problem.run(x, w, bias, algorithm="implicit"), True)
    np.testing.assert_array_equal(dotted(problem, with_pixels(x, w, bias), monkeypatch), expected)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["to RGB", "grouped", "up"])
def test_a_residual_and_a_clip(name, channels_last, monkeypatch):
    engine.check_residual_and_clip(LAYERS[name], "dots", channels_last, monkeypatch)


def test_auto_takes_dots_and_implicit_keeps_its_bits_in_any_layout(monkeypatch):
    problem = conv((2, 256, 19, 20), (3, 256, 3, 3), stride=3, padding=1)
    arrays = with_pixels(*problem.noise())
    assert_same_bits(problem.run(*arrays, channels_last=True), dotted(problem, arrays, monkeypatch))
    planar = problem.run(*problem.noise(), algorithm="implicit")
    pixels = problem.run(*arrays, channels_last=True, algorithm="implicit")
    assert_same_bits(pixels, in_layout(planar, True))


def test_all_tiles_of_a_network_share_the_dots(monkeypatch):
    rng, widths, schedule = np.random.default_rng(0), set(), channel_dots.schedule
    first = convws.Conv(rng.normal(0, 0.1, (128, 8, 3, 3)).astype("float32"), padding=1)
    last = convws.Conv(rng.normal(0, 0.1, (3, 128, 3, 3)).astype("float32"), stride=3, padding=1)

    def model(x):
        return nn.tanh(last(nn.relu(first(x))))

    def spy(problem, *rest):
        if problem.packed_like == channel_dots.CHOICES:
            widths.add(problem.geometry.axes)
        return schedule(problem, *rest)

    monkeypatch.setattr(channel_dots, "schedule", spy)
    x = rng.standard_normal((1, 8, 161, 147), np.float32)
    assert_matches(convws.Network(model, x.shape, workspace_mb=1)(x), model(x))
    assert widths


@pytest.mark.slow
@pytest.mark.parametrize("target", machine.TARGETS)
def test_forced_shapes(target, monkeypatch):
    with forced_target(target):
        for problem in LAYERS.values():
            found = dotted(problem, with_pixels(*problem.integers()), monkeypatch)
            assert_matches(found, in_layout(problem.expected, True), "implicit")
