"""Host arrays through the card, a box at a time, with their device copies in the workspace."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convws._core import regions as _blocks
from convws._core.geometry import DType, Geometry, Layout, Problem, Shape
from convws._core.plan import Buffer, Selection
from convws._core.progress import Report
from convws._core.regions import Box, Cut, Region
from convws._cuda.arrays import OPERAND_NAMES
from convws._cuda.memory import carve, place
from convws._cuda.runtime import Gpu
from convws._cuda.schedule import Operand, Schedule, scratch_bytes

# A box with fewer output cells than this would be all launch overhead, and mostly halo.
LEAST_CELLS = 256
# Cells that cannot be copied as they lie pass through host memory in pieces of at most this size.
STAGING_BYTES = 2**20
# Of the budget above the minimum. Kernels that are left only their least scratch run slowly.
_COPIES_SHARE = 7 / 8

_BY_WINDOW, _BY_BOX = ("x", "dx"), ("x", "dx", "y")


class Job(NamedTuple):
    """What crosses the bus, under the names of a schedule's operands.

    "x", "dx" and "y" cross by the box. The others stay on the card, and results there accumulate.
    """

    geometry: Geometry
    dtype: DType
    channels_last: bool  # the copies keep the caller's order of axes
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    def arrange(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        return (items[0], *items[2:], items[1]) if self.channels_last else items

    def shape(self, name: str, box: Geometry) -> Shape:
        if name in _BY_BOX:
            return self.arrange(box.input_shape if name in _BY_WINDOW else box.output_shape)
        return box.weight_shape if name in ("w", "dw") else (box.out_channels,)

    def copies(self, boxes: Sequence[Geometry]) -> tuple[Buffer, ...]:
        return tuple(
            Buffer(name, max((self.shape(name, box) for box in boxes), key=math.prod), self.dtype)
            for name in self.reads + self.writes
        )

    def staging(self, copies: Sequence[Buffer]) -> Buffer:
        nbytes = min(max(copy.nbytes for copy in copies), STAGING_BYTES)
        return Buffer("host staging", (nbytes // self.dtype.itemsize,), self.dtype)

    def problem(self, box: Geometry) -> Problem:
        x, w, y = (Layout.contiguous(self.dtype, self.shape(name, box)) for name in "xwy")
        if self.channels_last:
            x, y = (Layout(dtype, (at[0], at[-1], *at[1:-1])) for dtype, at in (x, y))
        return Problem(box, self.dtype, x, w, y)


class Streamed(NamedTuple):
    """The card holds `copies`, and then the scratch of whichever schedule is running.

    `staging` is on the host: the budget counts it, but the pool does not provide it.
    """

    job: Job
    cut: Cut
    copies: tuple[Buffer, ...]
    staging: Buffer
    schedules: Mapping[Geometry, Schedule]

    @property
    def device_bytes(self) -> int:
        scratch = max(scratch_bytes(schedule.buffers) for schedule in self.schedules.values())
        return scratch_bytes(self.copies) + scratch


def select_streamed(
    job: Job, algorithm: str, budget: float, select: Callable[[Problem, float], Selection]
) -> Selection:
    """`select(problem, budget)` chooses the kernels for one box."""
    geometry = job.geometry
    if 0 in geometry.output_shape:
        return Selection(select(job.problem(geometry), budget).algorithm, 1, (), 0, None)
    # "im2col" is the classic: whole samples, and as many as there is room for columns.
    is_classic = algorithm == "im2col"
    least_cells = math.prod(geometry.output_shape[2:]) if is_classic else LEAST_CELLS

    def need(cut: Cut, ceiling: float) -> float:
        """The least workspace for `cut`, if that could be within `ceiling`."""
        boxes = cut.geometries()
        copies = job.copies(boxes)
        reserved = scratch_bytes((*copies, job.staging(copies)))
        if reserved > ceiling:
            return math.inf
        choices = [select(job.problem(box), ceiling - reserved) for box in boxes]
        if is_classic and choices[0].batch_tile < cut.samples:
            return math.inf
        return reserved + max(choice.minimum for choice in choices)

    minimum = math.inf
    for candidate in reversed(list(_blocks.cuts_of_a_sample(geometry, least_cells))):
        minimum = min(minimum, need(candidate, minimum))
    budget = max(budget, minimum)
    room = budget if is_classic else minimum + (budget - minimum) * _COPIES_SHARE
    cut = _blocks.largest_cut(geometry, least_cells, lambda cut: need(cut, room) <= room)
    assert cut is not None, "the minimum is that of some cut"

    boxes = cut.geometries()
    copies = job.copies(boxes)
    staging = job.staging(copies)
    rest = budget - scratch_bytes((*copies, staging))
    choices = [select(job.problem(box), rest) for box in boxes]
    schedules = {box: choice.schedule for box, choice in zip(boxes, choices)}
    scratch = max((choice.buffers for choice in choices), key=scratch_bytes)
    buffers, streamed = (*copies, *scratch, staging), Streamed(job, cut, copies, staging, schedules)
    return Selection(choices[0].algorithm, cut.samples, buffers, int(minimum), streamed)


def run_streamed(
    streamed: Streamed,
    arrays: Mapping[str, NDArray[Any]],
    gpu: Gpu,
    stream: int,
    workspace: int,
    report: Report,
) -> None:
    """Gradients among `arrays` start as zeros."""
    job, cut, copies, staging, schedules = streamed
    if arrays["y"].ndim < arrays["w"].ndim:
        arrays = {name: array[None] if name in _BY_BOX else array for name, array in arrays.items()}
    bus = _Bus(gpu, stream, staging)
    addresses = dict(zip(job.reads + job.writes, place(copies, workspace)))
    operands: dict[str, Operand | None] = dict.fromkeys(OPERAND_NAMES)
    operands.update(zip(addresses, map(Operand, carve(gpu, copies, workspace))))
    scratch = {
        box: carve(gpu, schedule.buffers, workspace + scratch_bytes(copies))
        for box, schedule in schedules.items()
    }

    def region(name: str, box: Box) -> Region:
        return job.arrange(box.window if name in _BY_WINDOW else box.output)

    def everything(name: str) -> Region:
        return tuple(map(range, arrays[name].shape))

    mode = job.geometry.padding_mode
    try:
        for name in addresses.keys() - _BY_BOX:
            bus.send(arrays[name], everything(name), mode, addresses[name])
        for done, box in enumerate(cut.boxes()):
            if done:
                report(done, cut.total)
            for name in set(job.reads).intersection(_BY_BOX):
                bus.send(arrays[name], region(name, box), mode, addresses[name])
            for launch in schedules[box.geometry].launches(operands, scratch[box.geometry]):
                gpu.launch(launch, stream)
            if "y" in job.writes:
                bus.fetch(addresses["y"], arrays["y"], region("y", box))
            if "dx" in job.writes:
                folding = mode if cut.splits_samples else None
                bus.fetch(addresses["dx"], arrays["dx"], region("dx", box), folding)
        for name in set(job.writes).difference(_BY_BOX):
            bus.fetch(addresses[name], arrays[name], everything(name))
    finally:
        gpu.synchronize(stream)  # nothing may touch the caller's arrays later
    report(cut.total, cut.total)


class _Bus:
    """Copies between a region of a host array and a contiguous run of device memory."""

    def __init__(self, gpu: Gpu, stream: int, staging: Buffer) -> None:
        self._gpu, self._stream = gpu, stream
        self._staging = np.empty(staging.shape, staging.dtype)

    def send(self, array: NDArray[Any], region: Region, padding_mode: str, address: int) -> None:
        if (run := self._as_it_lies(array, region)) is not None:
            self._gpu.upload(run, address, self._stream)
            return
        for piece in _blocks.pieces(region, self._staging.size):
            staged = self._staged(piece)
            with np.errstate(all="ignore"):  # casts overflow silently, as on the CPU
                _blocks.gather(array, piece, padding_mode, staged)
            self._gpu.upload(staged, address, self._stream)
            self._gpu.synchronize(self._stream)
            address += staged.nbytes

    def fetch(
        self, address: int, array: NDArray[Any], region: Region, folding: str | None = None
    ) -> None:
        """Store the values, or with a padding mode as `folding`, add them."""
        if folding is None and (run := self._as_it_lies(array, region)) is not None:
            self._gpu.download(address, run, self._stream)
            self._gpu.synchronize(self._stream)
            return
        for piece in _blocks.pieces(region, self._staging.size):
            staged = self._staged(piece)
            self._gpu.download(address, staged, self._stream)
            self._gpu.synchronize(self._stream)
            with np.errstate(all="ignore"):
                if folding is None:
                    array[_blocks.slices(piece)] = staged
                else:
                    _blocks.scatter_add(staged, piece, folding, array)
            address += staged.nbytes

    def _as_it_lies(self, array: NDArray[Any], region: Region) -> NDArray[Any] | None:
        if array.dtype != self._staging.dtype or not _blocks.is_inside(region, array.shape):
            return None
        run = array[_blocks.slices(region)]
        return run if run.size and run.flags.c_contiguous and run.flags.aligned else None

    def _staged(self, piece: Region) -> NDArray[Any]:
        shape = tuple(map(len, piece))
        return self._staging[: math.prod(shape)].reshape(shape)
