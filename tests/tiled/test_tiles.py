"""Tiles and their windows add up to the whole job."""

import math

import numpy as np
import pytest

import reference
from convws._core import regions
from convws._core.geometry import Axis, Geometry
from convws._routes.layer_tiles import TiledLayer
from convws._tiler.grid import Grid, even_edges
from convws._tiler.sizing import TileEstimate, ever_smaller


class FileLike:
    """Takes only what HDF5 does: slices that run forwards, inside the array."""

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def __getitem__(self, index):
        for part, size in zip(index, self.shape, strict=True):
            assert part.step is None
            assert 0 <= part.start < part.stop <= size
        return self._array[index]


@pytest.mark.parametrize("mode", reference.NUMPY_PAD_MODES)
@pytest.mark.parametrize("shape", [(1, 2), (3, 5)])
def test_gather_pads_as_numpy_does_and_scatter_add_is_its_adjoint(mode, shape):
    rng = np.random.default_rng(0)
    array = rng.integers(1, 100, shape)
    padded = np.pad(array, 12, reference.NUMPY_PAD_MODES[mode])
    for _ in range(100):
        bounds = [np.sort(rng.choice(size, 2, replace=False)) for size in padded.shape]
        region = tuple(range(start - 12, stop - 12) for start, stop in bounds)
        window = np.full(tuple(map(len, region)), -1)
        regions.gather(FileLike(array), region, (mode, mode), window)
        assert np.array_equal(window, padded[tuple(slice(*pair) for pair in bounds)])

        values, folded = rng.integers(1, 100, window.shape), np.zeros_like(array)
        regions.scatter_add(values, region, (mode, mode), folded)
        assert (folded * array).sum() == (values * window).sum()


def smaller_tiles(sizes, multiples):
    def estimate(extents):
        return TileEstimate(extents, math.prod(extents), sum(1 / n for n in extents[1:]))

    return [tile.extents for tile in ever_smaller(sizes, estimate, multiples, has_batch=True)]


def by_definition(geometry, x, w):
    """`Axis`'s own rule, on one channel and two axes."""
    y = np.zeros(geometry.output_shape, int)
    coarse = geometry.input_shape if geometry.transposed else geometry.output_shape
    for taps in np.ndindex(w.shape):
        for element in np.ndindex(coarse[2:]):
            fine = [
                o * a.stride + t * a.dilation - a.before
                for o, t, a in zip(element, taps, geometry.axes)
            ]
            source, target = (element, fine) if geometry.transposed else (fine, element)
            source = [
                at % a.size if a.mode == "circular" else at for at, a in zip(source, geometry.axes)
            ]
            if all(0 <= at < n for at, n in zip((*source, *target), x.shape[2:] + y.shape[2:])):
                y[(..., *target)] += w[taps] * x[(..., *source)]
    return y


@pytest.mark.parametrize(
    ("transposed", "mode"), [(False, "zeros"), (False, "circular"), (True, "zeros")]
)
def test_tiles_cover_the_output(transposed, mode):
    rng = np.random.default_rng(0)
    for _ in range(25):
        axes = tuple(
            Axis(*rng.integers((1, 1, 1, 1, 1, 0), (8, 12, 4, 5, 3, 5)).tolist(), mode)
            for _ in "hw"
        )
        geometry = Geometry(3, 1, 1, 1, axes, transposed)
        x, w = (
            rng.integers(1, 9, geometry.input_shape),
            rng.integers(1, 9, geometry.weight_shape[2:]),
        )
        expected = by_definition(geometry, x, w)
        layer, shape = TiledLayer(geometry, None, 4), geometry.output_shape
        multiple = (1, 1, *(axis.stride if transposed else 1 for axis in axes))
        for extents in smaller_tiles(shape, [multiple]):
            grid, y = Grid(layer, even_edges(shape, extents)), np.zeros_like(expected)
            assert len(list(grid)) == grid.total
            used, listed = (
                {layer.geometry_of(tile.region("y", shape)) for tile in tiles}
                for tiles in (grid, grid.variants().values())
            )
            assert used == listed
            for tile in grid:
                own = layer.geometry_of(output := tile.region("y", shape))
                window = np.empty(own.input_shape, int)
                regions.gather(x, tile.region("x", x.shape), [mode] * 4, window)
                y[regions.slices(output)] += by_definition(own, window, w)
            assert np.array_equal(y, expected)


def test_the_batch_is_halved_before_a_sample_and_on_the_coarser_grid_first():
    assert smaller_tiles((3, 8, 6), [(1, 4, 6), (1, 4, 3)]) == [
        (3, 8, 6),
        (2, 8, 6),
        (1, 8, 6),
        (1, 4, 6),
        (1, 4, 3),
    ]


@pytest.mark.parametrize("most", [1, 4, 5, 11, 20, 45, 1000])
def test_runs_follow_one_another(most):
    array, region = np.arange(210).reshape(5, 6, 7), (range(1, 4), range(2, 6), range(5))
    parts = [array[regions.slices(piece)].ravel() for piece in regions.runs_of(region, most)]
    assert max(map(len, parts)) <= most
    assert np.array_equal(np.concatenate(parts), array[1:4, 2:6, :5].ravel())
