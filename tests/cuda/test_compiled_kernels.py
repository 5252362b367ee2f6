"""The compiled kernels, run on the CPU with every access checked, against SciPy.

The data are small integers, so sums are exact in any order. Results and scratch start as junk, and
have exactly the declared sizes.
"""

import math
from typing import NamedTuple

import numpy as np
import pytest

import offline
import ptx_runner
import reference
from convws._args.dtypes import compute_dtype
from convws._core.geometry import PADDING_MODES, Axis, Geometry, Layout, Problem
from convws._cuda import compiler, scratch, splitting, tiles
from convws._cuda.schedule import Span, scratch_bytes
from convws._cuda.select import DTYPES, select_backward, select_forward

compiled = offline.needs_toolkit
algorithms = pytest.mark.parametrize("algorithm", ["implicit", "im2col"])
FLOAT16, FLOAT32, FLOAT64 = DTYPES
EVERYTHING = frozenset({"x", "w", "bias"})


class Layer(NamedTuple):
    x_shape: tuple
    outputs: int
    kernel: tuple
    stride: int | tuple = 1
    padding: int | tuple = 0
    dilation: int | tuple = 1
    groups: int = 1
    mode: str = "zeros"
    transposed: bool = False

    def geometry(self):
        batch, inputs, *sizes = self.x_shape
        settings = (reference.per_axis(value, len(sizes)) for value in self[3:6])
        axes = []
        modes = reference.modes_of(self.mode, len(sizes))
        for size, kernel, mode, stride, padding, dilation in zip(
            sizes, self.kernel, modes, *settings
        ):
            before, after = reference.before_and_after(padding)
            excess = (kernel - 1) * dilation + 1 - before - after
            output = (
                (size - 1) * stride + excess if self.transposed else (size - excess) // stride + 1
            )
            axes.append(Axis(size, output, kernel, stride, dilation, before, mode))
        return Geometry(batch, inputs, self.outputs, self.groups, tuple(axes), self.transposed)

    def expected(self, x, w, bias, gradient):
        """The output, and the gradients of `x`, `w` and `bias`."""
        settings = {key: getattr(self, key) for key in ("stride", "padding", "dilation", "groups")}
        if self.transposed:
            forward, backward = reference.deconv, reference.deconv_backward
        else:
            forward, backward = reference.conv, reference.conv_backward
            settings["padding_mode"] = self.mode
        # Integers keep SciPy exact.
        x, w, bias, gradient = (array.astype(np.int64) for array in (x, w, bias, gradient))
        return forward(x, w, bias, **settings), *backward(gradient, x, w, **settings)


class Stored(NamedTuple):
    view: np.ndarray
    flat: np.ndarray
    offset: int  # of the view's first element
    layout: Layout


def store(values, order="dense"):
    """`values` in a flat array that spans them and no more, with NaN in any gaps."""
    axes, steps = list(range(values.ndim)), [1] * values.ndim
    if order == "channels last":
        axes.append(axes.pop(1))
    elif order == "scattered":
        axes.reverse()
        steps = [(-1, 2, -2)[axis % 3] for axis in range(values.ndim)]
    strides, length = [0] * values.ndim, 1
    for axis in reversed(axes):
        strides[axis] = length * steps[axis]
        length *= values.shape[axis] * abs(steps[axis])
    if order == "broadcast":
        strides[0] = 0
    reaches = [(size - 1) * stride for size, stride in zip(values.shape, strides)]
    offset = -sum(reach for reach in reaches if reach < 0)
    flat = np.full(1 + sum(map(abs, reaches)) if values.size else 0, np.nan, values.dtype)
    byte_strides = tuple(stride * values.itemsize for stride in strides)
    view = np.lib.stride_tricks.as_strided(flat[offset:], values.shape, byte_strides)
    view[...] = values
    return Stored(view, flat, offset, Layout(values.dtype, byte_strides))


def junk(shape, dtype):
    return np.full(shape, np.nan if dtype.kind == "f" else 0x5EADBEEF, dtype)


def run(selection, budget, stored):
    assert scratch_bytes(selection.buffers) <= max(budget, selection.minimum)
    memory = {name: (item.flat, item.offset) for name, item in stored.items() if item}
    memory |= {b.name: (junk(math.prod(b.shape), b.dtype), 0) for b in selection.buffers}

    def bind(span):
        flat, offset = memory[span.name]
        part = flat[offset + span.start :][: span.size]
        assert (part.dtype, part.size) == (span.dtype, span.size)
        return part

    launches = list(selection.schedule.launches())
    for launch in launches:
        ptx = offline.ptx_of_variant(compiler.Variant.of(launch))
        args = (bind(arg) if isinstance(arg, Span) else arg for arg in launch.args)
        ptx_runner.Kernel(ptx, takes_pointers=True)(launch.grid, launch.threads, *args)
    return launches


class Call:
    """A layer with data."""

    def __init__(self, layer, dtype=FLOAT32, order="dense", draw=None):
        self.layer, self.geometry, self.dtype = layer, layer.geometry(), dtype
        self.result_order = "dense" if order == "broadcast" else order
        random = np.random.default_rng(0)

        def values(shape):
            return (draw(random, shape) if draw else random.integers(-3, 4, shape)).astype(dtype)

        self.x = store(values(self.geometry.input_shape), order)
        self.w = store(values(self.geometry.weight_shape), order)
        self.gradient = store(values(self.geometry.output_shape), order)
        self.bias = store(values(layer.outputs), "scattered" if order == "scattered" else "dense")
        self.launches = []

    def problem(self, y):
        return Problem(
            self.geometry, compute_dtype(self.dtype), self.x.layout, self.w.layout, y.layout
        )

    def forward(self, algorithm="implicit", budget=math.inf):
        y = store(junk(self.geometry.output_shape, self.dtype), self.result_order)
        selection = select_forward(self.problem(y), algorithm, budget, self.bias.layout)
        stored = {"x": self.x, "w": self.w, "bias": self.bias, "y": y}
        self.launches += run(selection, budget, stored)
        assert np.isnan(y.flat).sum() == (y.flat.size - y.view.size + np.isnan(y.view).sum())
        return y.view

    def backward(self, algorithm="implicit", budget=math.inf, needs=EVERYTHING, onto=None):
        results = {
            "x": store(junk(self.geometry.input_shape, self.dtype), self.result_order),
            "w": store(np.full(self.geometry.weight_shape, onto or np.nan, self.dtype)),
            "bias": store(np.full(self.layer.outputs, onto or np.nan, self.dtype)),
        }
        problem, x_result = self.problem(self.gradient), results["x"].layout
        selection = select_backward(problem, x_result, needs, algorithm, budget, bool(onto))
        stored = {"x": self.x if "w" in needs else None, "w": self.w, "y": self.gradient}
        stored |= {f"d{name}": item if name in needs else None for name, item in results.items()}
        self.launches += run(selection, budget, stored)
        return [item.view for item in results.values()]

    def expected(self):
        return self.layer.expected(self.x.view, self.w.view, self.bias.view, self.gradient.view)

    def check(self, algorithm="implicit", budget=math.inf):
        results = self.forward(algorithm, budget), *self.backward(algorithm, budget)
        for name, result, expected in zip(("y", "dx", "dw", "dbias"), results, self.expected()):
            np.testing.assert_array_equal(result, expected.astype(self.dtype), name)
        return self

    def launched(self, module):
        return [launch for launch in self.launches if launch.kernel.module == module]


RAGGED = Layer((3, 10, 9, 11), 14, (3, 2), (2, 1), ((1, 2), (0, 1)), (1, 2), groups=2)
DEPTHWISE = Layer((5, 3, 13, 12), 6, (3, 3), padding=1, groups=3)
DECONV = Layer((3, 10, 5, 6), 12, (4, 3), (2, 3), ((1, 0), (0, 2)), (1, 2), 2, transposed=True)
LAYERS = {
    "ragged": RAGGED,
    "depthwise": DEPTHWISE,
    "deconv": DECONV,
    "depthwise deconv": Layer((2, 3, 6, 5), 3, (4, 4), 2, 1, groups=3, transposed=True),
    "pointwise": Layer((2, 37, 5, 7), 35, (1, 1)),
    "phases with no taps": Layer((2, 5, 4, 3), 6, (2, 3), (3, 4), 0, (1, 2), transposed=True),
    "stride past the kernel": Layer((2, 6, 11, 9), 5, (1, 2), 3),
    "1-D": Layer((1, 5, 301), 7, (9,), 2, 4, 3),
    "3-D": Layer((2, 5, 4, 5, 6), 6, (2, 3, 2), (1, 2, 1), 1),
    "4-D": Layer((1, 2, 3, 4, 3, 4), 5, (2, 2, 3, 2), (1, 2, 1, 1), (1, 0, 1, 1)),
    "4-D deconv": Layer((1, 5, 2, 3, 2, 3), 2, (2, 2, 1, 3), (2, 1, 1, 2), transposed=True),
}
main_layers = pytest.mark.parametrize("name", ["ragged", "depthwise", "deconv"])


@compiled
@algorithms
@pytest.mark.parametrize("budget", [0, math.inf])
@pytest.mark.parametrize("name", LAYERS)
def test_geometries(name, algorithm, budget):
    Call(LAYERS[name]).check(algorithm, budget)


@compiled
@algorithms
@main_layers
def test_float64(name, algorithm):
    call = Call(LAYERS[name], FLOAT64)
    call.x.view[...] += 2**30  # which float32 would round away
    call.check(algorithm)


@compiled
@algorithms
@main_layers
@pytest.mark.parametrize("order", ["channels last", "scattered", "broadcast"])
def test_layouts(name, algorithm, order):
    Call(LAYERS[name], order=order).check(algorithm)


@compiled
@algorithms
@pytest.mark.parametrize(
    "mode", [*PADDING_MODES[1:], ("zeros", "circular"), ("symmetric", "zeros")]
)
@pytest.mark.parametrize(
    "layer",
    [RAGGED, Layer((2, 2, 3, 1), 2, (4, 2), (2, 1), ((7, 8), (1, 1)), (3, 1))],
    ids=["ragged", "wider than the input"],
)
def test_padding_modes(layer, mode, algorithm):
    Call(layer._replace(mode=mode)).check(algorithm)


@compiled
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [(dtype, tile) for dtype in (FLOAT32, FLOAT64) for tile in tiles.tiles_for(dtype)],
    ids=str,
)
@pytest.mark.parametrize("order", ["dense", "channels last"])
def test_each_tile_on_ragged_edges(monkeypatch, dtype, tile, order):
    monkeypatch.setattr(tiles, "tiles_for", lambda dtype: (tile,))
    call = Call(Layer((3, 5, 10, 11), tile.rows + 3, (3, 3), padding=1), dtype, order).check()
    assert {launch.kernel.options for launch in call.launched("product")} == {(dtype, tile)}


@compiled
@pytest.mark.parametrize("order", ["dense", "channels last", "scattered"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((2, 3, 19, 10), 3, (3, 3), padding=((2, 0), (1, 4)), groups=3),
        Layer((2, 2, 21, 13), 4, (3, 3), (2, 3), 1, (1, 2), groups=2),
        Layer((1, 2, 23, 5), 2, (3, 3), 2, 4, 2, groups=2),
        Layer((1, 2, 9, 7), 2, (3, 3), padding=1, groups=2, transposed=True),
        Layer((3, 2, 1, 1), 2, (3, 3), padding=((1, 2), (1, 1)), groups=2),
        pytest.param(Layer((1, 2, 20, 9), 2, (5, 5), 2, 2, groups=2), marks=pytest.mark.slow),
        pytest.param(Layer((1, 2, 11, 9), 2, (7, 7), 1, 3, groups=2), marks=pytest.mark.slow),
    ],
)
def test_stencils(layer, order):
    assert Call(layer, order=order).check().launched("stencil")


@compiled
def test_a_stencil_has_the_bits_of_the_other_kernels(monkeypatch):
    call = Call(DEPTHWISE, draw=np.random.Generator.standard_normal)
    first = call.forward()
    monkeypatch.setattr(tiles, "STENCILS", ())
    np.testing.assert_array_equal(call.forward(), first)
    assert len(call.launched("stencil")) == len(call.launched("direct")) == 1


@compiled
@pytest.mark.parametrize("groups", [1, 6])
def test_stride_phases_of_unequal_sizes_share_launches(groups):
    call = Call(Layer((2, 6, 9, 14), 6, (4, 5), (3, 4), 1, groups=groups, transposed=True))
    np.testing.assert_array_equal(call.forward(), call.expected()[0])
    assert [each.grid[1] for each in call.launches if each.kernel.module != "tables"] == [8, 4]


@pytest.mark.slow
@compiled
@algorithms
@pytest.mark.parametrize("budget", [0, math.inf])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((3, 40, 9, 8), 6, (3, 3), padding=1),
        Layer((4, 2, 12, 13), 2, (3, 3), padding=1, groups=2),
        Layer((3, 40, 5, 6), 6, (4, 3), 2, transposed=True),
    ],
    ids=["dense", "depthwise", "deconv"],
)
def test_float16_is_rounded_once(layer, algorithm, budget):
    """The sums pass 2048, beyond which float16 has no odd numbers."""
    call = Call(layer, FLOAT16, draw=lambda random, shape: random.integers(-9, 20, shape))
    assert max(np.abs(each).max() for each in call.check(algorithm, budget).expected()) > 4096


@compiled
def test_resnet_layer():
    call = Call(Layer((1, 64, 56, 56), 64, (3, 3), padding=1)).check()
    assert min(launch.grid[0] for launch in call.launched("product")) >= tiles.MULTIPROCESSORS // 2


@compiled
@algorithms
@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("budget", [0, 300_000, math.inf])
def test_partial_sums_and_accumulating(algorithm, groups, budget):
    call = Call(Layer((3, 6, 60, 50), 6, (1, 3), groups=groups))
    _, dw, dbias = call.backward(algorithm, budget, frozenset({"w", "bias"}), onto=5)
    np.testing.assert_array_equal(dw, call.expected()[2] + 5)
    np.testing.assert_array_equal(dbias, call.expected()[3] + 5)
    assert bool(call.launched("total")) == (budget > 0)


@compiled
@algorithms
@pytest.mark.parametrize("order", ["dense", "scattered"])
@pytest.mark.parametrize(
    "layer", [RAGGED._replace(mode="circular"), DEPTHWISE, DECONV], ids=["conv", "depth", "deconv"]
)
def test_jobs_past_the_index_limit_are_split(monkeypatch, layer, order, algorithm):
    limit = 700 if order == "dense" else 3000
    monkeypatch.setattr(splitting, "MAX_ELEMENTS", limit)
    call = Call(layer, order=order).check(algorithm)
    assert call.gradient.flat.size > limit
    for launch in call.launches:
        sizes = [arg.size for arg in launch.args if isinstance(arg, Span) and arg.dtype == FLOAT32]
        assert max([*launch.grid, *sizes]) <= limit


@compiled
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_every_loop_can_be_split(monkeypatch, mode):
    monkeypatch.setattr(splitting, "MAX_ELEMENTS", 3)
    Call(Layer((2, 4, 5), 4, (3,), 2, 2, 2, groups=2, mode=mode)).check()


@compiled
@algorithms
@main_layers
def test_kernels_larger_than_the_tables(monkeypatch, name, algorithm):
    monkeypatch.setattr(scratch, "MOST_TAPS", 2)
    Call(LAYERS[name]).check(algorithm)


@compiled
@algorithms
@pytest.mark.parametrize("layer", [RAGGED, DECONV], ids=["conv", "deconv"])
def test_a_block_of_a_larger_output(layer, algorithm):
    call = Call(layer)
    whole = call.expected()[0]
    rows, columns = call.geometry.axes
    before = rows.before + 2 if layer.transposed else rows.before - 2 * rows.stride
    call.geometry = call.geometry._replace(axes=(rows._replace(output=2, before=before), columns))
    np.testing.assert_array_equal(call.forward(algorithm), whole[:, :, 2:4])


@compiled
@algorithms
@main_layers
def test_nan_stays_in_its_windows(name, algorithm):
    call = Call(LAYERS[name])
    marker = np.zeros_like(call.x.view)
    marker[1, 1, 3, 2] = 1
    ones, zeros = np.ones_like(call.w.view), np.zeros_like(call.bias.view)
    reached = call.layer.expected(marker, ones, zeros, call.gradient.view)[0] > 0
    call.x.view[marker > 0] = np.nan
    assert reached.any()
    np.testing.assert_array_equal(np.isnan(call.forward(algorithm)), reached)


@compiled
def test_implicit_bits_do_not_depend_on_budget_layout_or_kernel(monkeypatch):
    def output(order="dense", budget=math.inf):
        layer = Layer((2, 7, 12, 13), 9, (3, 3), padding=1)
        call = Call(layer, order=order, draw=np.random.Generator.standard_normal)
        return call.forward("implicit", budget)

    first = output()
    np.testing.assert_array_equal(output("channels last", 0), first)
    monkeypatch.setattr(tiles, "MOST_UNTILED_ROWS", 9)
    np.testing.assert_array_equal(output(), first)


@compiled
@algorithms
def test_empty_sums(algorithm):
    no_batch = Call(RAGGED._replace(x_shape=(0, 10, 9, 11)))
    no_batch.forward(algorithm)
    no_batch.backward(algorithm, onto=1)
    assert not no_batch.launches
    assert not any(result.any() for result in no_batch.backward(algorithm))

    no_inputs = Call(RAGGED._replace(x_shape=(3, 0, 9, 11)))
    assert (no_inputs.forward(algorithm) == no_inputs.bias.view[:, None, None]).all()
    dbias = no_inputs.backward(algorithm)[2]
    np.testing.assert_array_equal(dbias, no_inputs.gradient.view.sum((0, 2, 3)))

    assert not Call(RAGGED._replace(outputs=0)).backward(algorithm)[0].any()


@compiled
@algorithms
@pytest.mark.parametrize("index", range(3), ids=["x", "w", "bias"])
def test_one_gradient_alone(algorithm, index):
    call = Call(DECONV)
    results = call.backward(algorithm, needs=frozenset({("x", "w", "bias")[index]}))
    np.testing.assert_array_equal(results[index], call.expected()[1 + index])


def dense_problem(batch, channels, size):
    geometry = Layer((batch, channels, size, size), channels, (3, 3), padding=1).geometry()
    shapes = geometry.input_shape, geometry.weight_shape, geometry.output_shape
    return Problem(geometry, FLOAT32, *(Layout.contiguous(FLOAT32, shape) for shape in shapes))


def test_implicit_minimum_depends_only_on_the_kernel():
    problems = dense_problem(1, 1, 4), dense_problem(512, 1024, 2000)
    minimums = {select_forward(problem, "implicit", 0).minimum for problem in problems}
    minimums |= {select_backward(p, p.x, EVERYTHING, "auto", 0).minimum for p in problems}
    (minimum,) = minimums
    assert minimum < 4096


@algorithms
def test_every_budget_is_kept(algorithm):
    problem = dense_problem(16, 32, 30)
    for budget in [0, *np.geomspace(1000, 10**8, 200), math.inf]:
        for selection in (
            select_forward(problem, algorithm, budget),
            select_backward(problem, problem.x, EVERYTHING, algorithm, budget),
        ):
            used = scratch_bytes(selection.buffers)
            assert selection.minimum <= used <= max(budget, selection.minimum)


@pytest.mark.parametrize(("samples", "batch_tile"), [(0, 1), (1.5, 1), (3.5, 3), (100, 16)])
def test_im2col_tiles_the_batch(samples, batch_tile):
    sample_bytes = 32 * 9 * 30 * 30 * 4
    selection = select_forward(dense_problem(16, 32, 30), "im2col", samples * sample_bytes)
    assert selection.batch_tile == batch_tile
    assert sample_bytes < selection.minimum < sample_bytes + 4096
