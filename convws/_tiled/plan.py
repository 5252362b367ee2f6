"""Planning a call that runs box by box: how large a box is, and what runs inside it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convws._args.dtypes import is_extended, real_dtype
from convws._args.operands import Spec
from convws._args.settings import Settings, callers_shape, channels_first
from convws._args.stored import Chunks
from convws._core.geometry import DType, Geometry, Layout, Problem, Shape, ceil_div, round_up
from convws._core.plan import MIB, Buffer, Selection, total_bytes
from convws._core.regions import Cut
from convws._cpu.select import backward_minimum, forward_minimum, select_backward, select_forward
from convws._tiled.run import GRADIENT, SUMS, TERM, Blockwise, X, Y

# Ctrl-C waits for a block to be read or written, and compression may run at only 50 MB/s.
_MODEST_BYTES = 8 * MIB
# A part of a chunk takes as long to decode as all of it, so a box of one chunk may be larger.
_ONE_CHUNK_BYTES = 128 * MIB
_HALOS = 8  # or under a huge kernel, every box would be the least, and nearly all halo
# Below either of these, a box is all overhead.
_LEAST_BYTES, _LEAST_CELLS = 64 * 1024, 16
_BLOCKS_SHARE = 0.75  # of the budget; the kernels are slow in their bare minimum


class BlockJob(NamedTuple):
    """`y` describes `out`, or `grad_output` if there are `needs`."""

    settings: Settings
    whole: Problem
    dtype: DType  # of the result
    x: Spec
    y: Spec
    needs: frozenset[str] | None = None

    def select(self, algorithm: str, budget: float, threads: int) -> Selection:
        *larger, least = self._cuts()
        minimum = self._minimum(least, algorithm)
        budget = max(budget, minimum)
        cut, room = least, budget - total_bytes(self._blocks(least))
        for candidate in larger:
            blocks = self._blocks(candidate)
            # Slicing a stored array makes a copy that no pool can supply, so leave room for it.
            copy = max(block.nbytes for block in blocks)
            taken = total_bytes(blocks) + copy
            if (
                taken <= _BLOCKS_SHARE * budget
                and self._is_modest(candidate, least)
                and self._minimum(candidate, algorithm) + copy <= budget
            ):
                cut, room = candidate, budget - taken
                break

        chosen = self._kernels(cut, algorithm, room, threads)
        blocks = self._blocks(cut)
        scratch = max((each.buffers for each in chosen.values()), key=total_bytes, default=())
        kernels = {key: each.schedule for key, each in chosen.items()}
        names = [each.algorithm for each in chosen.values()]
        return Selection(
            names[0] if names else "implicit" if algorithm == "auto" else algorithm,
            cut.samples,
            blocks + scratch,
            minimum,
            Blockwise(self.settings, len(self.x[0]), cut, blocks, kernels),
        )

    @property
    def _results(self) -> list[str]:
        if self.needs is None:
            return ["y"]
        return [need for need in ("x", "w", "bias") if need in self.needs]

    def _minimum(self, cut: Cut, algorithm: str) -> int:
        kernels = (
            forward_minimum(problem, algorithm)
            if self.needs is None
            else backward_minimum(problem, share, self.needs, algorithm)
            for problem, share in self._problems(cut)
        )
        return total_bytes(self._blocks(cut)) + max(kernels, default=0)

    def _kernels(
        self, cut: Cut, algorithm: str, budget: float, threads: int
    ) -> dict[tuple[Geometry, str], Selection]:
        return {
            (problem.geometry, result): select_forward(problem, algorithm, budget, threads)
            if result == "y"
            else select_backward(problem, share, frozenset([result]), algorithm, budget, threads)
            for problem, share in self._problems(cut)
            for result in self._results
        }

    def _problems(self, cut: Cut) -> Iterator[tuple[Problem, Layout]]:
        """For each size of box, its real problem and the layout of its share of x's gradient."""
        real = real_dtype(self.whole.dtype)
        w = self.whole.w._replace(dtype=real_dtype(self.whole.w.dtype))
        y_dtype = real if self.needs is None else self._staged(self.y)
        for box in cut.geometries():
            x = self._layout(box.input_shape, self._staged(self.x))
            y = self._layout(box.output_shape, y_dtype)
            problem = Problem(box, real, x, w, y, guards_outliers=self.whole.guards_outliers)
            yield problem, self._layout(box.input_shape, real)

    def _staged(self, spec: Spec) -> DType:
        """The dtype of an operand's block: its own, if the kernels can read that."""
        dtype = spec[1]
        if is_extended(dtype):
            return self.whole.dtype if dtype.kind == "c" else real_dtype(self.whole.dtype)
        return dtype.newbyteorder("=")

    def _ordered(self, shape: Shape) -> Shape:
        return callers_shape(self.settings, shape, len(self.x[0]))

    def _layout(self, shape: Shape, dtype: DType) -> Layout:
        """Of a block, or of either part of a complex one."""
        strides = Layout.contiguous(dtype, self._ordered(shape)).strides
        return Layout(real_dtype(dtype), channels_first(self.settings, strides, len(shape) - 2, 0))

    def _blocks(self, cut: Cut) -> tuple[Buffer, ...]:
        box = next(cut.boxes()).geometry if cut.total else cut.geometry._replace(batch=0)
        window, output = self._ordered(box.input_shape), self._ordered(box.output_shape)
        compute, real = self.whole.dtype, real_dtype(self.whole.dtype)
        x = Buffer(X, window, self._staged(self.x))
        if self.needs is None:
            term = [Buffer(TERM, output, real)] if compute != real else []
            return x, Buffer(Y, output, compute), *term
        shapes = {"x": window, "w": box.weight_shape, "bias": (box.out_channels,)}
        largest = max((shapes[need] for need in self._results), key=math.prod, default=(0,))
        narrowed = [need for need in self._results if need in SUMS and self.dtype != compute]
        return (
            Buffer(GRADIENT, output, self._staged(self.y)),
            *([x] if "w" in self.needs else []),
            Buffer(TERM, largest, real),
            *(Buffer(SUMS[need], shapes[need], compute) for need in narrowed),
        )

    def _copied_bytes(self, cut: Cut) -> int:
        """Unlike the blocks of a weight gradient, these shrink with the box."""
        return total_bytes(self._replace(needs=None)._blocks(cut))

    def _is_modest(self, cut: Cut, least: Cut) -> bool:
        chunk = self._grids()[-2]
        one_chunk = all(np.less_equal((cut.samples, *cut.cells), chunk))
        most = _ONE_CHUNK_BYTES if one_chunk else _MODEST_BYTES
        return self._copied_bytes(cut) <= max(most, _HALOS * self._copied_bytes(least))

    def _grids(self) -> list[Shape]:
        """Where boxes may end, best first: steps along the batch and the output's spatial axes."""
        geometry = self.whole.geometry
        strides = (1, *(axis.stride for axis in geometry.axes))
        grids = [strides if geometry.transposed else (1,) * len(strides)]
        if isinstance(self.y[2], Chunks):  # first, since a split chunk of `out` is rewritten
            grids.append(tuple(map(math.lcm, grids[-1], self._chunk(self.y))))
        if isinstance(self.x[2], Chunks):
            chunk = (
                size * stride if geometry.transposed else size // math.gcd(size, stride)
                for size, stride in zip(self._chunk(self.x), strides)
            )
            grids.append(tuple(map(math.lcm, grids[-1], chunk)))
        return grids[::-1] if len(grids) > 1 else grids * 2

    def _chunk(self, spec: Spec) -> Shape:
        rank = len(self.whole.geometry.axes)
        batch, _, *cells = channels_first(self.settings, spec[2], rank, missing=1)
        return batch, *cells

    def _cuts(self) -> Iterator[Cut]:
        """Ever smaller, down to the least that is worth running."""
        geometry = self.whole.geometry
        sizes = (geometry.batch, *geometry.output_shape[2:])
        for samples, *cells in _halvings([max(size, 1) for size in sizes], self._grids()):
            yield (cut := Cut(geometry, samples, tuple(cells)))
            if samples == 1 and (
                math.prod(cells) <= _LEAST_CELLS or self._copied_bytes(cut) <= _LEAST_BYTES
            ):
                return


def _halvings(sizes: list[int], grids: list[Shape]) -> Iterator[Shape]:
    """Halve on each grid in turn: the batch first, which costs no halo, then the longest axis."""
    yield tuple(sizes)
    for steps in grids:
        while divisible := [axis for axis, step in enumerate(steps) if sizes[axis] > step]:
            axis = 0 if 0 in divisible else max(divisible, key=sizes.__getitem__)
            sizes[axis] = round_up(ceil_div(sizes[axis], 2), steps[axis])
            yield tuple(sizes)
