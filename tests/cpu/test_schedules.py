"""Whatever a planner gets wrong ends in an error, and its known mistakes stay mended."""

import math

import numpy as np
import pytest

import convws
import engine
from algorithms import assert_matches
from convws._core.geometry import Axis, Geometry, Layout
from convws._core.geometry import Problem as Layer
from convws._core.plan import PlanningError
from convws._cpu.im2col import columns
from convws._cpu.implicit import planning as implicit
from convws._cpu.pack import weights
from convws._cpu.schedule import Place, in_turn
from convws._cpu.winograd import planning as winograd
from fuzz import junk_pool
from problems import conv, deconv
from targets import forced_target, forget_plans

FLOAT32 = np.dtype("float32")
OPERANDS = ("x", "w", "bias", "y")


def layer(transposed=False, prepared_limit=0):
    axes = (Axis(20, 22 if transposed else 18, 3),)
    geometry = Geometry(2, 40, 40, 1, axes, transposed)
    shapes = geometry.input_shape, geometry.weight_shape, geometry.output_shape
    layouts = (Layout.contiguous(FLOAT32, shape) for shape in shapes)
    return Layer(geometry, FLOAT32, *layouts, prepared_limit)


def test_a_schedule_must_fit_its_budget():
    schedule = implicit.schedule(layer(), math.inf, 2)
    schedule.check(OPERANDS, schedule.nbytes)
    with pytest.raises(PlanningError, match="budget"):
        schedule.check(OPERANDS, schedule.nbytes - 1)


def test_a_launch_must_lie_in_the_declared_buffers():
    schedule = implicit.schedule(layer(), math.inf, 2)
    for wrong in (
        schedule._replace(buffers=schedule.buffers[:-1]),
        schedule.bound(workspace=Place("workspace", 64)),
    ):
        with pytest.raises(PlanningError, match="workspace"):
            wrong.check(OPERANDS, math.inf)


def test_a_launch_must_have_a_thread():
    schedule = implicit.schedule(layer(), math.inf, 2)
    schedule.steps[0].action.threads = 0
    with pytest.raises(PlanningError, match="no thread"):
        schedule.check(OPERANDS, math.inf)


def test_a_launch_must_have_its_packed_weights():
    schedule = implicit.schedule(layer(True, prepared_limit=2**20), math.inf, 2)
    schedule.repeated(3).check(OPERANDS, math.inf, 2**20)
    with pytest.raises(PlanningError, match="lacks"):
        schedule.repeated(3)._replace(packing=None).check(OPERANDS, math.inf, 2**20)
    with pytest.raises(PlanningError, match="may keep"):
        schedule.check(OPERANDS, math.inf, 64)


def test_joined_schedules_keep_their_one_packing():
    problem = layer(True, prepared_limit=2**20)
    packed = implicit.schedule(problem, math.inf, 2)
    plain = columns.store(problem.geometry.output_shape, problem.y, FLOAT32, math.inf, 1)
    assert in_turn(packed, plain).packing is packed.packing
    with pytest.raises(PlanningError, match="several forms"):
        in_turn(packed, plain._replace(packing=weights.packing(layer(), math.inf, 1)))


def test_a_lying_planner_writes_nothing(monkeypatch):
    honest = implicit.schedule
    monkeypatch.setattr(implicit, "schedule", lambda *args: honest(*args)._replace(buffers=()))
    forget_plans()
    out = np.full((1, 1, 7), -1.0)
    with pytest.raises(RuntimeError, match="workspace"):
        convws.conv(np.ones((1, 1, 9)), np.ones((1, 1, 3)), out=out, algorithm="implicit")
    assert (out == -1).all()


@pytest.mark.parametrize("megabytes", [0.39, 0.404, 0.42, 0.55])
def test_a_layer_whose_last_batch_tile_needs_no_packing(megabytes):
    convws.set_num_threads(1)
    w, x = np.ones((16, 1, 1, 1), "float32"), np.ones((24, 16, 20, 20), "float32")
    assert (convws.Deconv(w, groups=16, algorithm="im2col", workspace_mb=megabytes)(x) == 1).all()


def test_a_layer_whose_last_batch_tile_would_pack_another_form():
    convws.set_num_threads(8)
    problem = deconv((9, 7, 92, 3), (7, 1, 1, 5), stride=(1, 2), dilation=(1, 12), padding=1)
    x, w, bias = problem.integers("int64")
    with forced_target("avx2"):
        y = problem.layer(w, bias, algorithm="im2col", workspace_mb=0.05717)(x)
    np.testing.assert_array_equal(y, problem.expected)


def test_a_wide_kernel_on_a_narrow_axis_is_enlarged():
    problem = conv((5, 8, 32, 2), (4, 8, 31, 31), stride=(5, 2), padding="same")
    x, w, _ = problem.integers()
    y = problem.run(x, w[:, :, ::-1, ::-1], workspace_mb=0, pool=junk_pool(1))
    assert_matches(y, problem.reference(x, w[:, :, ::-1, ::-1]).round())


def test_gradients_of_a_kernel_far_wider_than_its_input():
    x, w = np.ones((8, 1, 1, 2), "float32"), np.ones((1, 1, 31, 31), "float32")
    settings = {"stride": 3, "dilation": 12, "padding": "same", "workspace_mb": 0.1}
    gradients = convws.conv_backward(x[..., :1], x, w, **settings)
    assert gradients.x.ravel().tolist() == [0, 1] * 8
    assert (gradients.w[0, 0, 15, 15], gradients.w.sum(), gradients.bias[0]) == (8, 8, 8)


@pytest.mark.parametrize("padding", [0, 1, 2, 3])
def test_stride_phases_share_one_transform_of_their_input(padding, monkeypatch):
    problem = deconv((2, 64, 23, 30), (64, 32, 4, 4), stride=2, padding=padding)
    x, w, bias = problem.integers()
    call = engine.described(problem, x, w, monkeypatch)
    schedule = winograd.schedule(call.problem, math.inf, 2)
    assert len(schedule.steps[-1].action.job.phases) == 4
    assert_matches(engine.run(schedule, call, x=x, w=w, bias=bias), problem.expected)


def test_winograd_with_no_phase_left_after_cropping():
    problem = deconv((1, 1, 2, 1, 1), (1, 1, 1, 3, 3), stride=(2, 1, 1), padding=1)
    with forced_target("avx512"):
        assert problem.plan(algorithm="winograd", workspace_mb=0).enlarged
    y = problem.run(*problem.integers(), algorithm="winograd", workspace_mb=0)
    assert_matches(y, problem.expected)
