"""The implicit algorithm's forms give the same bits, and every plan feeds many cores."""

import math

import numpy as np
import pytest

import engine
from algorithms import assert_matches, assert_same_bits
from convws._core.arrays import address, aligned_bytes
from convws._cpu import machine, select
from convws._cpu.implicit import (
    depthwise_gradient,
    depthwise_planning,
    pixel_planning,
    planar_planning,
    stencil,
)
from convws._cpu.program import Program
from engine import in_layout
from guard_pages import guarded_copy, needs_mprotect
from problems import conv, deconv
from targets import forced_target

DENSE = {
    "stem": conv((2, 3, 37, 41), (24, 3, 7, 7), stride=2, padding=3),
    "patches": conv((2, 3, 32, 48), (70, 3, 8, 8), stride=8),
    "pointwise": conv((3, 67, 13, 11), (83, 67, 1, 1)),
    "deep": conv((1, 700, 5, 7), (65, 700, 3, 3), padding=1),
    "reflected": conv((2, 9, 23, 19), (17, 9, 3, 2), dilation=3, padding=4, padding_mode="reflect"),
    "grouped": conv((2, 34, 11, 9), (38, 17, 3, 3), padding=1, groups=2),
    "signal": conv((1, 21, 1031), (33, 21, 5), stride=3, padding="causal"),
    "volume": conv((1, 5, 7, 9, 11), (18, 5, 3, 3, 3), padding=1),
    "up": deconv((2, 19, 13, 11), (19, 21, 3, 3), stride=2, padding=1, output_padding=1),
    "up-deep": deconv((1, 1021, 3, 4), (1021, 19, 5, 3), stride=(3, 2), padding=1),
    "short rows": conv((9, 3, 20, 15), (35, 3, 3, 3), stride=3, padding=1),
    "mostly padding": conv((29, 5, 7, 6), (21, 5, 9, 9), padding=4),
    "skipping": conv((5, 67, 13, 14), (19, 67, 3, 3), stride=4, padding=1),
    "far and thin": conv((3, 72, 83, 71), (13, 72, 1, 1)),
    "planes in one set": conv((2, 3, 16, 32), (35, 3, 3, 3), padding=1),
    "up-signal": deconv((1, 33, 101), (33, 18, 16), stride=8, padding=4),
}
NARROW = {
    "3x3": conv((2, 37, 19, 23), (37, 1, 3, 3), padding=1, groups=37),
    "strided": conv((1, 48, 31, 29), (48, 1, 5, 5), stride=2, padding=2, groups=48),
    "7x7": conv((3, 20, 7, 7), (20, 1, 7, 7), padding=3, groups=20),
    "strided 7x7": conv((1, 19, 18, 47), (19, 1, 7, 7), stride=2, padding=(4, 3), groups=19),
    "three phases": conv((2, 18, 7, 11), (18, 1, 2, 4), stride=3, padding=(0, 2), groups=18),
    "one column": conv((2, 16, 9, 1), (16, 1, 3, 3), stride=2, padding=(1, 4), groups=16),
    "cube": conv((1, 21, 5, 6, 23), (21, 1, 5, 5, 5), padding=2, groups=21),
    "dilated": conv((1, 17, 301), (17, 1, 4), dilation=5, padding=9, groups=17),
    "wrapped": conv((1, 32, 9, 70), (32, 1, 3, 3), padding=2, padding_mode="circular", groups=32),
    "pairs": conv((2, 38, 13, 11), (38, 2, 3, 3), padding=1, groups=19),
    "crowded": conv((2, 512, 9, 13), (512, 1, 3, 3), stride=(1, 2), padding=1, groups=512),
    "half a vector": conv((2, 8, 19, 23), (8, 1, 7, 7), padding=3, groups=8),
    "two halves": conv((3, 13, 19, 23), (13, 1, 5, 5), stride=2, padding=2, groups=13),
    "pairs of vectors": conv((2, 59, 13, 35), (59, 1, 5, 5), padding=2, groups=59),
    "strided pairs": conv((1, 125, 5, 7, 37), (125, 1, 3, 3, 3), stride=2, padding=1, groups=125),
    "wide rows": conv((1, 392, 21, 131), (392, 1, 3, 3), stride=2, padding=1, groups=392),
    "odd rows": conv((1, 24, 37, 13), (24, 1, 5, 3), padding=(4, 1), groups=24),
    "rows apart": conv((2, 16, 21, 7), (16, 1, 3, 5), stride=(2, 1), padding=2, groups=16),
    "rows far apart": conv((1, 16, 40, 27), (16, 1, 7, 5), stride=(3, 2), padding=3, groups=16),
    "rows that share none": conv((1, 16, 40, 27), (16, 1, 2, 5), stride=(3, 2), groups=16),
    "strided cube": conv((2, 17, 11, 6, 13), (17, 1, 5, 5, 5), stride=2, padding=2, groups=17),
    "long rows": conv((2, 19, 9, 31), (19, 1, 13, 17), padding=(6, 8), groups=19),
    "long strided rows": conv((1, 33, 11, 53), (33, 1, 9, 19), stride=2, padding=9, groups=33),
    "long signal": conv((2, 17, 101), (17, 1, 31), padding="causal", groups=17),
    "even rows": conv((1, 16, 9, 23), (16, 1, 2, 4), stride=(1, 2), padding=1, groups=16),
    "two taps": conv((3, 8, 5, 3), (8, 1, 2, 2), padding=1, padding_mode="reflect", groups=8),
    "one column of taps": conv((2, 35, 23, 6), (35, 1, 11, 1), padding=(5, 1), groups=35),
    "strided column": conv((1, 16, 23, 9), (16, 1, 5, 1), stride=(2, 3), padding=2, groups=16),
    "upright plane": conv((2, 17, 6, 11, 4), (17, 1, 3, 3, 1), padding=1, groups=17),
    "one row of taps": conv((1, 16, 9, 14), (16, 1, 1, 7), padding=(1, 3), groups=16),
    "many samples": conv((61, 20, 5, 6), (20, 1, 3, 3), padding=1, groups=20),
    "many samples up": deconv((47, 16, 3, 4), (16, 1, 3, 3), stride=2, padding=1, groups=16),
    "signals": conv((5, 18, 7), (18, 1, 3), padding=1, groups=18),
    "up": deconv((2, 19, 9, 11), (19, 1, 4, 3), stride=2, padding=1, groups=19),
}
FORMS = [(pixel_planning, *item) for item in DENSE.items()] + [
    (depthwise_planning, *item) for item in NARROW.items()
]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("form", "name", "problem"), FORMS, ids=[name for _, name, _ in FORMS])
def test_a_form_is_right_and_has_the_planar_bits(form, name, problem, channels_last, monkeypatch):
    def run(form, x, w, bias, budget=math.inf):
        x = in_layout(x, channels_last)
        call = engine.described(problem, x, w, monkeypatch, channels_last=channels_last)
        return engine.run(form.schedule(call.problem, budget, 3), call, x=x, w=w, bias=bias)

    expected = in_layout(problem.expected, channels_last)
    assert_matches(run(form, *problem.integers()), expected, "implicit")
    planar = run(planar_planning, *problem.noise())
    for budget in (math.inf, 200_000 + 2 * 4 * math.prod(problem.w_shape)):
        assert_same_bits(run(form, *problem.noise(), budget), planar)


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, "avx2"])
@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("channels", [8, 37, 75])
def test_pixels_that_share_a_cache_set_are_copied_in_parts(channels, taps, target):
    problem = conv((2, channels, 11, 19), (channels, 1, taps, taps), padding=2, groups=channels)
    x, w, bias = problem.integers()
    wide = np.full((2, 11, 19, 1024), np.nan, x.dtype)
    wide[..., :channels] = np.moveaxis(x, 1, -1)
    with forced_target(target):
        y = problem.run(wide[..., :channels], w, bias, channels_last=True, algorithm="implicit")
    assert_matches(np.moveaxis(y, -1, 1), problem.expected, "implicit")


def test_a_long_stride_fetches_only_the_rows_that_taps_meet(monkeypatch):
    problem = conv((1, 32, 512, 512), (32, 1, 3, 3), stride=(10**6, 1), padding=1, groups=32)
    call = engine.described(
        problem, (1, 512, 512, 32), problem.w_shape, monkeypatch, channels_last=True
    )
    launch = depthwise_planning.schedule(call.problem, math.inf, 1).steps[-1].action
    assert len(launch.job.source.coming.offsets) == 3


BUNDLED = {
    "two to three": conv((2, 38, 13, 21), (57, 2, 3, 3), padding=1, groups=19),
    "multiplier": conv((1, 21, 9, 70), (42, 1, 3, 3), stride=2, padding=1, groups=21),
    "wide outputs": conv((2, 15, 301), (95, 3, 5), padding=2, padding_mode="reflect", groups=5),
    "up": deconv((1, 36, 9, 11), (36, 3, 3, 4), stride=2, padding=1, groups=9),
}


@pytest.mark.parametrize("budget", [math.inf, 200_000, 40_000])
@pytest.mark.parametrize("problem", BUNDLED.values(), ids=BUNDLED)
def test_groups_that_are_copied_together_stay_apart(problem, budget, monkeypatch):
    def run(x, w, bias, channels_last):
        x = in_layout(x, channels_last)
        call = engine.described(problem, x, w, monkeypatch, channels_last=channels_last)
        schedule = planar_planning.schedule(call.problem, budget, 3)
        assert (schedule.steps[-1].action.job.bundle > 1) == channels_last
        return engine.run(schedule, call, x=x, w=w, bias=bias)

    assert_matches(run(*problem.integers(), True), in_layout(problem.expected, True), "implicit")
    x, w, bias = problem.noise()
    x[:, 4] = np.nan
    assert_same_bits(run(x, w, bias, True), in_layout(run(x, w, bias, False), True))


PLANES = {
    "3x3": conv((2, 5, 19, 37), (5, 1, 3, 3), padding=1, groups=5),
    "strided": conv((1, 3, 30, 67), (3, 1, 3, 3), stride=2, padding=[(0, 1), (1, 1)], groups=3),
    "5x5": conv((1, 1, 150, 33), (1, 1, 5, 5), padding=[(0, 9), (20, 2)]),
    "7x7": conv((2, 2, 17, 19), (2, 1, 7, 7), padding=3, groups=2),
    "one pixel": conv((3, 2, 1, 1), (2, 1, 3, 3), padding=1, groups=2),
}


@needs_mprotect
@pytest.mark.skipif(machine.current.vector_bytes < 32, reason="it needs masked loads")
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("step", [1, -1], ids=["dense", "mirrored"])
@pytest.mark.parametrize("problem", PLANES.values(), ids=PLANES)
def test_the_stencil_has_the_planar_bits_and_reads_only_its_arrays(
    problem, step, side, dtype, monkeypatch
):
    x, w, bias = (guarded_copy(array, side) for array in problem.noise(dtype))
    w = w[..., ::step, ::step]
    call = engine.described(problem, x, w, monkeypatch)
    found, planar = (
        engine.run(form.schedule(call.problem, math.inf, 3), call, x=x, w=w, bias=bias)
        for form in (stencil, planar_planning)
    )
    assert_same_bits(found, planar)


DEPTHWISE = {
    "ragged channels": conv((2, 37, 9, 11), (37, 1, 3, 3), padding=1, groups=37),
    "two blocks": conv(
        (1, 131, 6, 5), (131, 1, 5, 4), stride=(2, 1), padding=3, dilation=(1, 2), groups=131
    ),
    "rows of five": conv((2, 19, 8, 13), (19, 1, 5, 5), padding=(2, 1), groups=19),
    "rows of seven": conv((1, 24, 9, 30), (24, 1, 2, 7), stride=(2, 1), padding=3, groups=24),
    "pixels in one set": conv((1, 256, 5, 14), (256, 1, 3, 3), padding=1, groups=256),
    "many spans": conv((3, 16, 130, 101), (16, 1, 2, 1), padding=1, groups=16),
    "wrapped": conv(
        (2, 20, 700), (20, 1, 7), stride=2, padding=5, groups=20, padding_mode="circular"
    ),
}


@needs_mprotect
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("problem", DEPTHWISE.values(), ids=DEPTHWISE)
def test_the_depthwise_gradient_reads_only_its_arrays(problem, side, dtype, monkeypatch):
    x, w, _ = problem.integers(dtype)
    x, y = (guarded_copy(in_layout(a, True), side) for a in (x, problem.gradient(dtype)))
    call = engine.described(problem, x, w, monkeypatch, channels_last=True)
    schedule = depthwise_gradient.schedule(call.problem.for_weight_gradient(), math.inf, 3)
    dw, workspace = np.zeros_like(w), aligned_bytes(schedule.nbytes)
    workspace[:] = 255
    arrays = {"x": x, "y": y, "w": dw, "workspace": workspace}
    Program(schedule).run({name: address(array) for name, array in arrays.items()})
    np.testing.assert_array_equal(dw, problem.expected_gradients[1])


ORDINARY = {
    "stem": conv((4, 3, 256, 256), (48, 3, 7, 7), stride=2, padding=3),
    "3x3": conv((4, 96, 64, 64), (96, 96, 3, 3), padding=1),
    "one small map": conv((1, 640, 20, 20), (640, 640, 3, 3), padding=1),
    "pointwise": conv((1, 320, 40, 40), (960, 320, 1, 1)),
    "depthwise": conv((4, 192, 80, 80), (192, 1, 3, 3), padding=1, groups=192),
    "signal": conv((1, 128, 20000), (128, 128, 7), padding=3),
    "up": deconv((1, 96, 100, 100), (96, 48, 4, 4), stride=2, padding=1),
}


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("problem", ORDINARY.values(), ids=ORDINARY)
def test_a_layer_is_shared_among_many_threads(problem, channels_last, threads, monkeypatch):
    """Some may idle, where smaller tasks would repeat more work than they shared."""
    batch, channels, *space = problem.x_shape
    x = (batch, *space, channels) if channels_last else problem.x_shape
    call = engine.described(problem, x, problem.w_shape, monkeypatch, channels_last=channels_last)
    layer = call.problem._replace(prepared_limit=28 * math.prod(problem.w_shape))
    schedule = select.select_forward(layer, "auto", 2**30, threads).schedule
    launch = max((step.action for step in schedule.steps), key=lambda launch: launch.cycles)
    turns = math.ceil(launch.tasks / launch.threads)
    assert launch.tasks / (turns * threads) >= 0.7
