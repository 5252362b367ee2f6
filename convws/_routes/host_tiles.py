"""Layers whose operands the CPU's kernels cannot address: out-of-core, complex or long double."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from convws._args.call import Call, Planned, Request, check_request, make_plan
from convws._args.dtypes import compute_bias, is_extended, real_dtype
from convws._core.arrays import Array, address, real_parts, real_products
from convws._core.geometry import DType, Geometry, Layout, Problem, Shape
from convws._core.plan import MIB, Buffer, Selection, total_bytes
from convws._core.progress import Report
from convws._core.regions import shape_of
from convws._cpu import select
from convws._cpu.program import Program
from convws._memory import Workspace
from convws._memory.pool import WorkspacePool
from convws._routes.tile_plans import TiledSchedule, TilePlanner
from convws._tiler.grid import Tile, Transfer
from convws._tiler.loop import TileRunner, like_a_kernel

# Ctrl-C waits for a tile to be read or written, and compression may run at only 50 MB/s.
_MODEST_BYTES = 8 * MIB
# A part of a chunk takes as long to decode as all of it, so a tile of one chunk may be larger.
_ONE_CHUNK_BYTES = 128 * MIB
_HALOS = 8  # or under a huge kernel, every tile would be the least, and nearly all halo
_LEAST_BYTES, _LEAST_OUTPUTS = 64 * 1024, 16  # below either of these, a tile is all overhead
_FACTORS = {"y": ("x", "w"), "dx": ("y", "w"), "dw": ("y", "x"), "dbias": ("y", "")}
_SUMMED = ("dw", "dbias")  # over all the tiles
_LABELS = {"term": "real product", "dw": "w sums", "dbias": "bias sums"}


def plan(request: Request, limit: float, threads: int) -> Planned:
    call, budget = check_request(request), request.budget(limit)
    return make_plan(call, _HostPlanner(request, call, threads).select(budget), budget, limit)


def run(planned: Planned, arrays: Mapping[str, Any], pool: WorkspacePool, report: Report) -> None:
    tiled: TiledSchedule = planned.schedule
    with pool._workspace(planned.plan.workspace_bytes) as workspace:
        runner = _HostRunner(tiled, workspace, arrays)
        runner.run(tiled.grid, arrays, report)
        runner.store_sums()
        report(*[max(tiled.grid.total, 1)] * 2)


class _HostPlanner(TilePlanner):
    def __init__(self, request: Request, call: Call, threads: int) -> None:
        # Tuning would read and write a whole file several times over.
        super().__init__(request, call, request.settings.algorithm.replace("tune", "auto"))
        self._threads, self._compute = threads, call.problem.dtype
        self._real = real_dtype(self._compute)
        self._dtypes = dict.fromkeys(self.writes, self._compute)
        self._dtypes |= {
            n: self._readable(getattr(call.problem, n).dtype) for n in self.reads if n in "xy"
        }

    def _readable(self, dtype: DType) -> DType:
        if is_extended(dtype):
            return self._compute if dtype.kind == "c" else self._real
        return dtype.newbyteorder("=")

    def copies(self, extents: Shape) -> dict[str, Buffer]:
        tile = self.first_tile(extents)
        is_complex, is_narrow = self._compute != self._real, self._compute != self.call.dtype
        blocks = {
            name: (self.shape(name, tile), dtype)
            for name, dtype in self._dtypes.items()
            if name not in _SUMMED or is_narrow  # else these are summed in the results
        }
        added = [self.shape(name, tile) for name in self.writes if is_complex or name in _LABELS]
        if added:
            blocks["term"] = max(added, key=math.prod), self._real
        labels = _LABELS | {"y": "out tile" if "y" in self.writes else "grad_output tile"}
        return {name: Buffer(labels.get(name, f"{name} tile"), *blocks[name]) for name in blocks}

    def spare_bytes(self, extents: Shape) -> int:
        """Leave room for the copy that slicing an out-of-core array makes."""
        return max(copy.nbytes for copy in self.copies(extents).values())

    def _problem(self, tile: Geometry) -> tuple[Problem, Layout]:
        """Return a tile's real problem, and the layout of its gradient of x."""

        def layout(name: str) -> Layout:
            dtype = self._dtypes.get(name, self._real) if name in self.reads else self._real
            return self.layout(name, tile, dtype)._replace(dtype=real_dtype(dtype))

        whole = self.call.problem
        w = whole.w._replace(dtype=real_dtype(whole.w.dtype))
        real = Problem(tile, self._real, layout("x"), w, layout("y"), precision=whole.precision)
        return real, layout("dx")

    def kernels(self, geometry: Geometry, budget: float) -> dict[str, Selection]:
        (problem, dx), how = self._problem(geometry), (self.algorithm, budget, self._threads)
        if self.request.needs is None:
            chosen = {"y": select.select_forward(problem, *how)}
        else:
            chosen = {
                name: select.select_backward(problem, dx, frozenset([name[1:]]), *how)
                for name in self.writes
            }
        return {
            name: each._replace(schedule=Program(each.schedule)) for name, each in chosen.items()
        }

    def kernel_minimum(self, geometry: Geometry) -> int:
        problem, dx = self._problem(geometry)
        if self.request.needs is None:
            return select.forward_minimum(problem, self.algorithm)
        return select.backward_minimum(problem, dx, self.request.needs, self.algorithm)

    def _tile_bytes(self, extents: Shape) -> int:
        copies = self.copies(extents)
        return total_bytes(copies[name] for name in copies.keys() - _LABELS.keys())

    def is_least(self, extents: Shape) -> bool:
        return math.prod(extents[2:]) <= _LEAST_OUTPUTS or self._tile_bytes(extents) <= _LEAST_BYTES

    def largest(self, larger: list[Shape], least: Shape, room: float) -> Shape:
        chunk = self.multiples()[-2:][0]  # that of `out` if it has chunks, or else that of x

        def is_modest(extents: Shape) -> bool:
            is_one_chunk = extents[0] <= chunk[0] and all(np.less_equal(extents[2:], chunk[2:]))
            most = _ONE_CHUNK_BYTES if is_one_chunk else _MODEST_BYTES
            return self._tile_bytes(extents) <= max(most, _HALOS * self._tile_bytes(least))

        return next((each for each in larger if is_modest(each) and self.fits(each, room)), least)


class _HostRunner(TileRunner):
    def __init__(
        self, tiled: TiledSchedule, workspace: Workspace, arrays: Mapping[str, Any]
    ) -> None:
        self._tiled, self._workspace, self._arrays = tiled, workspace, arrays
        self._planner = planner = tiled.planner
        self._bias: list[Array] = []
        if "bias" in arrays:
            trailing = (
                [] if planner.request.settings.channels_last else [1] * len(planner.geometry.axes)
            )
            parts = real_parts(compute_bias(arrays["bias"], planner.call.dtype))
            self._bias = [np.ascontiguousarray(part).reshape(-1, *trailing) for part in parts]
        self._sums = {n: self._copy(n, arrays[n].shape) for n in _SUMMED if n in tiled.copies}
        for total in self._sums.values():
            total[...] = 0

    def _copy(self, name: str, shape: Shape) -> Array:
        names, buffers = list(self._tiled.copies), list(self._tiled.copies.values())
        index = names.index(name)
        assert math.prod(shape) <= math.prod(buffers[index].shape)
        return self._workspace.array(total_bytes(buffers[:index]), shape, buffers[index].dtype)

    def transfers(self, tile: Tile) -> Iterable[Transfer]:
        return self._planner.layer.transfers(tile, self._planner.reads, self._planner.writes)

    def copy_of(self, transfer: Transfer) -> Array:
        return self._copy(transfer.operand, shape_of(transfer.region))

    def store_sums(self) -> None:
        with like_a_kernel():
            for name, total in self._sums.items():
                self._arrays[name][...] = total

    def compute(self, tile: Tile) -> None:
        with like_a_kernel():
            for name in self._planner.writes:
                self._compute(name, self._planner.geometry_of(tile))

    def _operand(self, name: str, tile: Geometry) -> Any:
        if name in self._tiled.copies:
            return self._copy(name, self._planner.shape(name, tile))
        return self._arrays[name]

    def _compute(self, name: str, tile: Geometry) -> None:
        """A complex product is up to four real ones, over the parts where they lie."""
        (left, right), result = _FACTORS[name], self._operand(name, tile)
        lefts = real_parts(self._operand(left, tile))
        rights = real_parts(self._operand(right, tile)) if right else (None,)
        program, is_gradient = self._tiled.programs[tile][name], name != "y"
        scratch = self._workspace.address + total_bytes(self._tiled.copies.values())
        for index, part in enumerate(real_parts(result)):
            is_empty, bias = name not in _SUMMED, self._bias[index] if self._bias else None
            for a, b, is_negated in real_products(index, len(lefts), len(rights), is_gradient):
                term = part if is_empty and part is result else self._copy("term", part.shape)
                if is_gradient:
                    term[...] = 0
                given = {left: lefts[a], right: rights[b], name: term, "bias": bias}
                addresses = {role: address(at) for role, at in given.items() if at is not None}
                program.run(addresses | {"workspace": scratch})
                if is_negated:
                    np.negative(term, out=term)
                if not is_empty:
                    part += term
                elif term is not part:
                    part[...] = term
                is_empty, bias = False, None
            if is_empty:
                part[...] = 0 if bias is None else bias
