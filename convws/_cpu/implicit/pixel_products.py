"""How the pixel form multiplies a tile: its panels of weights, their microkernels, and the time."""

from typing import Protocol

from convws._core.geometry import ceil_div, even_block
from convws._cpu import machine
from convws._cpu.implicit.pixel import Panels
from convws._cpu.micro import epilogue, gemm
from convws._cpu.pack import weights
from convws._cpu.pack.blocks import Positions, has_native_pixels
from convws._cpu.pack.grid import Split
from convws._cpu.schedule import Packing, is_far

_PANEL_SHARE = 1 / 4  # of L2


class Products(Protocol):
    positions: Positions
    rows: int  # of a microkernel
    width: int  # the output channels of a panel
    inputs: Split  # the steps of each tap, in blocks
    calls: float  # products for each tile
    nbytes: int  # of the packed weights
    reads_pixels: bool  # whether a step is a whole pixel, and not one channel
    is_direct: bool  # whether y is stored from the registers
    # What the microkernels prefetch: y; the next tile's input as one run; or else a `lookahead`.
    fetches_result: bool
    fetches_run: bool
    has_queue: bool

    def cycles(self, m: int) -> float:
        """Estimate all the products of a tile of `m` positions."""

    def panels(self, are_far: bool) -> Panels: ...

    def packing(self, budget: float, threads: int) -> Packing: ...


class Broadcasts:
    """Each input is broadcast, and multiplies vectors of output channels."""

    reads_pixels = False

    def __init__(self, positions: Positions) -> None:
        self.positions, problem = positions, positions.problem
        geometry, lanes = problem.geometry, machine.current.lanes(problem.dtype)
        self.shape = shape = gemm.panel_shape(problem.dtype, geometry.group_outputs)
        self.rows, self.width = shape.rows, shape.vectors * lanes
        # A block of a panel stays in L2 as positions pass.
        self._channel_bytes = geometry.taps * self.width * problem.dtype.itemsize
        most = _PANEL_SHARE * machine.current.l2_bytes // self._channel_bytes
        self.inputs = Split(geometry.group_inputs, even_block(geometry.group_inputs, int(most)))
        self._by_taps = self.inputs.block if positions.phases > 1 else 0
        self.nbytes = weights.packed_bytes(problem, self.width, self._by_taps)
        self._passes = self.inputs.blocks * positions.phases
        panels = geometry.groups * ceil_div(geometry.group_outputs, lanes) / shape.vectors
        self.calls, self.is_direct = self._passes * panels, has_native_pixels(problem, problem.y)
        depth = self.inputs.block * geometry.taps // positions.phases
        self.fetches_result = self.is_direct and gemm.fetches_result(problem, shape, depth)
        self.has_queue = is_far(problem)
        self.fetches_run = self.has_queue and self.is_direct and geometry.groups == 1

    def cycles(self, m: int) -> float:
        geometry = self.positions.problem.geometry
        depth = geometry.group_inputs * geometry.taps / self._passes
        return self.calls * gemm.product_cycles(self.shape, m, self.shape.vectors, depth)

    def panels(self, are_far: bool) -> Panels:
        problem = self.positions.problem
        geometry, dtype = problem.geometry, problem.dtype
        activation = epilogue.variant(problem.epilogue) if self.is_direct else None
        final = gemm.microkernels(dtype, self.shape, activation)
        last = gemm.last_shape(dtype, self.shape, geometry.group_outputs)
        per_group = ceil_div(geometry.group_outputs, self.width)
        return Panels(
            taps=weights.packed_taps(problem, self.width * dtype.itemsize, self._by_taps),
            per_group=per_group,
            nbytes=self.nbytes // (geometry.groups * per_group),
            channel_bytes=self._channel_bytes,
            is_far=are_far,
            partial=gemm.microkernels(dtype, self.shape) if self.inputs.blocks > 1 else final,
            final=final,
            narrow=gemm.microkernels(dtype, last, activation),
        )

    def packing(self, budget: float, threads: int) -> Packing:
        return weights.packing(self.positions.problem, budget, threads, self.width, self._by_taps)
