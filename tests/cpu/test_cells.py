"""The pixel form leaves out the taps that would meet zero padding, and no others."""

import math
import random

import pytest

import engine
from algorithms import assert_matches, assert_same_bits
from convws._cpu.implicit import pixel_planning, planar_planning, segments
from engine import in_layout
from guard_pages import guarded_copy, needs_mprotect
from problems import conv, deconv


def random_problem(seed):
    rng = random.Random(seed)
    rank, transposed = rng.choice((1, 2, 2, 3)), seed % 3 == 0
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, 3))
    if transposed:  # every phase has a tap
        stride = [
            s if s <= k and math.gcd(s, d) == 1 else 1 for k, s, d in zip(kernel, stride, dilation)
        ]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]
    padding = [(rng.randint(0, span + 1), rng.randint(0, span + 1)) for span in spans]
    x = (rng.randint(1, 3), 6, *(rng.randint(span + 1, span + 5) for span in spans))
    if transposed:
        padding = [(before // 2, after // 3) for before, after in padding]
    make, channels = (deconv, (6, 19)) if transposed else (conv, (19, 6))
    return make(x, (*channels, *kernel), stride=stride, dilation=dilation, padding=padding)


@needs_mprotect
@pytest.mark.parametrize("seed", range(60))
def test_split_axes_give_the_planar_bits_and_read_only_the_input(seed, monkeypatch):
    def always_split(positions, extents, waste, packing):
        return segments.choose_cells(positions, extents, waste=0, packing=1)

    def run(form, x, w, bias, budget=math.inf):
        x = guarded_copy(in_layout(x, channels_last), ("before", "after")[seed // 2 % 2])
        call = engine.described(problem, x, w, monkeypatch, channels_last=channels_last)
        schedule = form.schedule(call.problem, budget, 3)
        assert form is planar_planning or not schedule.steps[-1].action.job.reads_padding
        return engine.run(schedule, call, x=x, w=w, bias=bias)

    monkeypatch.setattr(pixel_planning, "choose_cells", always_split)
    problem, channels_last = random_problem(seed), bool(seed % 2)
    expected = in_layout(problem.expected, channels_last)
    assert_matches(run(pixel_planning, *problem.integers()), expected, "implicit")
    planar = run(planar_planning, *problem.noise())
    for budget in (math.inf, 150_000):
        assert_same_bits(run(pixel_planning, *problem.noise(), budget), planar)
