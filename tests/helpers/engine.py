"""Running a problem beneath the public API, to choose its form or to give it an epilogue."""

import math

import numpy as np

import convws
from algorithms import assert_matches
from convws._api import dispatch
from convws._args.call import check_request
from convws._core.arrays import address, aligned_bytes
from convws._core.geometry import Epilogue
from convws._cpu import planning, select
from convws._cpu.program import Program


def described(problem, x, w, monkeypatch, **settings):
    """Return the engine's own description of a call."""
    requests, plan = [], planning.plan
    dispatch.planner.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(planning, "plan", lambda r, *rest: requests.append(r) or plan(r, *rest))
        planner = getattr(convws, f"plan_{problem.operation}")
        planner(x, w, **problem.geometry, **settings)
    return check_request(requests[0])


def run(schedule, call, **arrays):
    """Return the result, computed in scratch that is full of NaN."""
    y, workspace = np.full(call.output_shape, np.nan, call.dtype), aligned_bytes(schedule.nbytes)
    workspace[:] = 255
    schedule.check([*arrays, "y"], math.inf)
    addresses = {name: address(a) for name, a in {**arrays, "y": y, "workspace": workspace}.items()}
    Program(schedule).run(addresses)
    return y


def in_layout(array, channels_last):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1) if channels_last else array)


def check_residual_and_clip(problem, algorithm, channels_last, monkeypatch):
    x, w, bias = problem.integers()
    x, residual = (in_layout(array, channels_last) for array in (x, problem.gradient()))
    call = described(problem, x, w, monkeypatch, channels_last=channels_last)
    fused = call.problem._replace(epilogue=Epilogue("clip", -2, 50, adds_residual=True))
    schedule = select.select_forward(fused, algorithm, math.inf, 2).schedule
    expected = np.clip(in_layout(problem.expected, channels_last) + residual, -2, 50)
    assert_matches(run(schedule, call, x=x, w=w, bias=bias, residual=residual), expected)
