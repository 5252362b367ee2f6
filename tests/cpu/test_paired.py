"""Winograd's inner product: its values, its scratch, its bits, and which rows it may pair."""

import numpy as np
import pytest

import convws
import engine
from algorithms import assert_matches, assert_same_bits
from awkward import DATA, KERNELS, draw
from convws import nn
from convws._cpu import machine
from convws._cpu.paired import error_bound
from convws._cpu.tuning import UntunedError
from engine import in_layout
from fuzz_precision import forward_excess
from gradients import check_gradients_on_declared_scratch
from guard_pages import JUNK_BYTES, POOL_ALIGNMENT, guarded_bytes, guarded_copy, needs_mprotect
from layouts import LAYOUTS
from problems import MIB, conv, deconv
from targets import forced_target

# Winograd's transforms cover none of these. Their depths leave every remainder by three.
LAYERS = {
    "pointwise": conv((3, 67, 13, 11), (75, 67, 1, 1)),
    "several chains": conv((2, 530, 37), (64, 530, 1)),
    "one row": conv((1, 96, 1), (97, 96, 1)),
    "strided": conv((2, 65, 15, 22), (70, 65, 1, 1), stride=(2, 3), padding=(1, 0)),
    "patches": conv((2, 3, 45, 73), (66, 3, 14, 14), stride=14),
    "padded patches": conv((2, 2, 19, 23), (66, 2, 9, 8), stride=(3, 8), padding=(4, 2)),
    "sparse patches": conv((1, 5, 30, 41), (64, 5, 4, 4), stride=7),
    "reflected": conv(
        (2, 19, 21, 18), (65, 19, 3, 3), stride=2, dilation=3, padding=4, padding_mode="reflect"
    ),
    "volume": conv((1, 17, 7, 8, 11), (64, 17, 3, 2, 2), stride=2, padding=(1, 0, 1)),
    "up": deconv((2, 70, 9, 7), (70, 19, 2, 2), stride=2),
    "up, cropped": deconv((2, 64, 5, 9), (64, 35, 3, 2), stride=(3, 2), padding=((2, 0), (1, 3))),
}
FORCED = {"algorithm": "winograd"}


@needs_mprotect
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_values_on_declared_scratch(name, channels_last):
    problem = LAYERS[name]
    x, w, bias = problem.integers()
    x[0, :, 0] = 0  # so that some rows are not paired
    expected = in_layout(problem.reference(x, w, bias).round(), channels_last)
    x = in_layout(x, channels_last)
    for budget, side, junk in zip((0, 1024), ("after", "before"), JUNK_BYTES):
        options = {"workspace_mb": budget, "channels_last": channels_last, **FORCED}
        plan = problem.layer(w, bias, **options).plan(x)
        assert plan.algorithm == "winograd"
        assert plan.workspace_bytes <= max(budget * MIB, plan.minimum_bytes)
        scratch = guarded_bytes(plan.workspace_bytes, side, POOL_ALIGNMENT)
        scratch[:] = junk
        layer = problem.layer(w, bias, pool=convws.WorkspacePool.over(scratch), **options)
        out = guarded_copy(np.full(plan.output_shape, np.nan, x.dtype), side)
        assert_matches(layer(guarded_copy(x, side), out=out), expected)
        guarded = (guarded_copy(array, side) for array in (x, w, bias))
        assert_matches(problem.run(*guarded, **options), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    for problem in (LAYERS["patches"], LAYERS["up"]):
        found = problem.run(*map(LAYOUTS[layout], problem.integers()), **FORCED)
        assert_matches(found, problem.expected)


@needs_mprotect
def test_gradients():
    for problem in (
        LAYERS["pointwise"],
        LAYERS["up"],
        conv((2, 17, 8, 12), (64, 17, 2, 2), stride=2),
    ):
        check_gradients_on_declared_scratch(problem, "float32", workspace_mb=1024, **FORCED)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["pointwise", "several chains", "up"])
def test_a_residual_and_a_clip(name, channels_last, monkeypatch):
    engine.check_residual_and_clip(LAYERS[name], "winograd", channels_last, monkeypatch)


def mixed(problem):
    """Return noise in which some rows, and some panels, are too sparse to be paired."""
    (x, w, bias), rng = problem.noise(), np.random.default_rng(0)
    x *= rng.random(x.shape) < rng.random((len(x), 1, *x.shape[2:])) ** 2
    w[-1] *= rng.random(w.shape[1:]) < 0.7
    return x, w, bias


@pytest.mark.parametrize("name", ["pointwise", "padded patches", "reflected"])
def test_bits_do_not_depend_on_threads_or_budget(name):
    problem, results = LAYERS[name], []
    for threads, budget in ((1, 1024), (2, 1024), (5, 1024), (2, 0)):
        convws.set_num_threads(threads)
        results.append(problem.run(*mixed(problem), workspace_mb=budget, **FORCED))
        assert_same_bits(results[-1], results[0])


def test_a_huge_row_changes_no_bit_of_another():
    """The other rows' products are subnormal, and so depend on the scale of the weights."""
    x, w = np.full((1, 64, 40), 0.13, "float32"), np.full((64, 64, 1), 1.3e-40, "float32")
    x[0, 0], w[:, 0] = 1e9, 0
    before = convws.conv(x, w, **FORCED)
    x[0, 5, 0] = np.nan
    assert_same_bits(convws.conv(x, w, **FORCED)[..., 1:], before[..., 1:])


@pytest.mark.parametrize("scale", [1e-15, 1, 1e6])
def test_dense_rows_are_paired_and_sparse_ones_are_summed_directly(scale):
    problem = LAYERS["pointwise"]
    x, w, _ = problem.noise()
    x, w[3] = np.maximum(scale * x, 0), 0
    w *= np.logspace(-9, 3, len(w), dtype=w.dtype)[:, None, None, None]
    x[0, 3:] = 0
    found, direct = (problem.run(x, w, algorithm=name) for name in ("winograd", "implicit"))
    assert_same_bits(found[0], direct[0])
    assert (found[1:] != direct[1:]).any(axis=1).all()
    assert_same_bits(found[:, 3], np.zeros_like(found[:, 3]))
    errors = np.abs(found - direct).max(axis=(0, 2, 3))
    assert (errors <= 5e-6 * np.abs(direct).max(axis=(0, 2, 3))).all()


@pytest.mark.parametrize("data", DATA)
def test_every_output_is_within_the_bound(data):
    rng = np.random.default_rng(list(DATA).index(data))
    for kernel in KERNELS:
        problem = rng.choice(list(LAYERS.values()))
        x = draw(DATA, data, rng, problem.x_shape, "float32")
        w = draw(KERNELS, kernel, rng, problem.w_shape, "float32")
        assert forward_excess(problem, x, w, problem.run(x, w, **FORCED)) <= 1, kernel


def worst_excess_on_disjoint_operands():
    """Rows and filters are bright in different channels, so that their products are dim."""
    problem, rng = conv((40, 384, 5), (64, 384, 1)), np.random.default_rng(0)
    x, w, _ = map(np.abs, problem.noise())
    worst = 0
    for share in (0.02, 0.1, 0.5, 0.9):
        is_bright = np.repeat(rng.random(128) < share, 3)[:, None]
        dim = np.logspace(-8, 0, len(x))[:, None, None]
        rows = (x * np.where(is_bright, dim, 1)).astype(x.dtype)
        filters = (w * np.where(is_bright, 1, 1e-7)).astype(w.dtype)
        found = problem.run(rows, filters, **FORCED)
        worst = max(worst, forward_excess(problem, rows, filters, found))
    return worst


def test_disjoint_operands_keep_the_bound_only_through_the_check(monkeypatch):
    assert worst_excess_on_disjoint_operands() <= 1
    monkeypatch.setattr(error_bound, "roundings", lambda *_: error_bound.Roundings(-1e3, 0))
    with forced_target():
        assert worst_excess_on_disjoint_operands() > 10


@pytest.mark.parametrize("x_scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("w_scale", [1e-30, 1, 1e30])
def test_scaling_never_overflows_or_underflows(x_scale, w_scale):
    """One filter and one row have these scales. Their own product need not be representable."""
    problem = conv((1, 96, 20), (64, 96, 1))
    x, w, _ = problem.noise()
    x[0, :, 7] *= x_scale
    w[40] *= w_scale
    x[0, 0, 9], x[0, 1:, 9], w[5, 0] = 1e36, 1e-30, 0
    exact, sizes = (problem.reference(take(x), take(w)) for take in (np.asarray, np.abs))
    is_in_range = (sizes > 1e-34) & (sizes < 1e38)
    errors = np.abs(problem.run(x, w, **FORCED) - exact)
    assert (errors[is_in_range] <= 1e-5 * sizes[is_in_range]).all()
    assert is_in_range.sum() >= is_in_range.size - 4


@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("channel", [0, 1, 2, 66])
def test_values_that_are_not_finite_reach_the_same_outputs(wild, channel):
    problem = LAYERS["pointwise"]
    for operand in range(2):
        arrays = problem.integers()
        arrays[1][7] = 0
        arrays[operand][1, channel, 0, 0] = wild
        found, direct = (problem.run(*arrays, algorithm=name) for name in ("winograd", "implicit"))
        np.testing.assert_allclose(found, direct, rtol=0, atol=1e-3)


@pytest.mark.parametrize("has_own_adders", [False, True])
def test_auto_pairs_only_where_adders_are_free(has_own_adders):
    wide, narrow = (conv((8, 256, 14, 14), (n, 256, 1, 1)) for n in (1024, 32))
    with forced_target("avx512", has_own_adders=has_own_adders):
        assert wide.plan().algorithm == ("winograd" if has_own_adders else "implicit")
        assert narrow.plan().algorithm == wide.plan(dtype="float64").algorithm == "implicit"


def test_auto_runs_in_its_minimum_where_pairs_need_less():
    problem = deconv((1, 64, 32, 32), (64, 16, 4, 4), stride=4)
    x, w, bias = problem.integers()
    with forced_target(has_own_adders=True):
        layer = problem.layer(w, bias, workspace_mb=0)
        assert_matches(layer(x), problem.expected)
        assert layer.plan(x).workspace_bytes == layer.plan(x).minimum_bytes


def test_tune_times_both_pairs_and_transforms():
    with pytest.raises(UntunedError) as raised:
        conv((2, 64, 28, 28), (128, 64, 3, 3), stride=2, padding=1).plan(algorithm="tune")
    plans = [each.plan for each in raised.value._candidates.values()]
    assert [plan.algorithm for plan in plans].count("winograd") == 2


def test_a_refusal_says_why_pairs_do_not_apply():
    with pytest.raises(ValueError, match=r"2 to 7 taps.*64 to 4096 products"):
        conv((1, 32, 9), (64, 32, 1)).plan(**FORCED)


def test_a_network_in_tiles():
    rng = np.random.default_rng(0)

    def layer(kind, *shape, **geometry):
        return kind(rng.normal(0, 0.1, shape).astype("float32"), **geometry, **FORCED)

    wide, up = layer(convws.Conv, 96, 64, 1, 1), layer(convws.Deconv, 96, 64, 2, 2, stride=2)
    smooth, last = layer(convws.Conv, 64, 64, 3, 3, padding=1), layer(convws.Conv, 64, 64, 1, 1)

    def model(x):
        y = up(nn.gelu(wide(x)))
        return nn.relu(last(smooth(y)) + y)

    x = rng.standard_normal((1, 64, 61, 47), np.float32)
    assert_matches(convws.Network(model, x.shape, workspace_mb=1.5)(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("target", machine.TARGETS)
def test_forced_shapes(target):
    with forced_target(target):
        for problem in (LAYERS["several chains"], LAYERS["patches"], LAYERS["up"]):
            x, w, _ = mixed(problem)
            assert_matches(problem.run(x, w, **FORCED), problem.reference(x, w))
