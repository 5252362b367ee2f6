"""The turn of an endless graph, and the buffers that its inputs and outputs move through."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from convws._core.arrays import Array, address
from convws._core.geometry import Layout, ceil_div, round_up
from convws._core.plan import ALIGNMENT
from convws._cpu.jit.compiler import load_kernels
from convws._network.building.graph import Tensor
from convws._network.limits import Limits
from convws._network.planning.arena_plan import scratch_share
from convws._network.planning.crop import Cropped
from convws._network.planning.lowering import Lowerer
from convws._network.planning.rolling import Rolling, hull, shifted
from convws._network.planning.tile_program import TileProgram
from convws._network.planning.turn_graph import turn_graph
from convws._network.streaming.delays import Delays
from convws._network.streaming.endless import Endless

_LEAST_PRODUCTS, _AMPLE_ROWS = 2**21, 256  # a shorter turn is all overhead, unless it has these
_MOST_SLOTS = 32  # of a ring, since each is a copy of its own
_MOST_ROWS, _MOST_BYTES = 4096, 2**24  # of a turn's input, and of each of its tensors
_PIECE_BYTES = 2**17  # of the inputs and outputs of the turns that run in one go, if several do


def _turns_at_once(model: Endless, periods: int) -> int:
    operands = (*model.sources, *model.graph.outputs)
    nbytes = sum(t.nbytes // model.length_of(t) * model.periods[t].rows for t in operands)
    return max(min(_PIECE_BYTES // nbytes, _MOST_ROWS // model.period) // periods, 1)


def _margin(delays: Delays, advance: int) -> int:
    """Bound the old inputs that a turn or the finish reads, and those that a turn reads early."""
    return 2 * (delays.context + max(each.longest for each in delays.outputs) + advance)


def least_length(model: Endless, delays: Delays) -> int:
    """Return a length with a middle that is far from both ends, for turns of any size."""
    return 8 * _margin(delays, 2 * _longest_turn(model, delays))


def _longest_turn(model: Endless, delays: Delays) -> int:
    row_bytes = max(t.nbytes for t in model.periods) // model.length or 1
    fitting = min(_MOST_ROWS, _MOST_BYTES // row_bytes)
    return max(fitting, delays.context // _MOST_SLOTS, model.period)


class Turns:
    """Turns are counted from the first that has outputs. The histories begin earlier."""

    def __init__(
        self, model: Endless, delays: Delays, periods: int, scratch: float, threads: int
    ) -> None:
        self._model, graph = model, model.graph
        self.advance = periods * model.period  # of the inputs
        self.output_rows = [periods * model.periods[t].rows for t in graph.outputs]
        self.at_once = _turns_at_once(model, periods)
        largest = max(graph.outputs, key=lambda tensor: math.prod(tensor.shape))
        rolling = Rolling(model.rolling_axis, periods * model.periods[largest].rows)
        turn = turn_graph(graph, rolling)
        self.first, self.piece = -turn.first_output_turn, self.at_once * self.advance
        windows = (w.rows.elements for w in turn.windows.values() if w.tensor in model.sources)
        self.reads = shifted(hull(windows), -self.first * self.advance)  # of the inputs, in turn 0
        self.margin = _margin(delays, max(self.advance, -self.reads.start, self.reads.stop))
        lengths = dict.fromkeys(model.sources, 3 * self.margin + self.piece)
        lengths |= {t: self.at_once * n for t, n in zip(graph.outputs, self.output_rows)}
        self.buffers = {t: self._buffer(t, length) for t, length in lengths.items()}

        layouts = {t: Layout(t.dtype, own.dense_strides()) for t, own in self.buffers.items()}
        cropped = Cropped(graph, {tensor: (tensor, ()) for tensor in layouts})
        self._tile = tile = TileProgram(
            layouts, Lowerer(), None, cropped, rolling, (scratch, threads)
        )
        self._tasks = tile.program.tasks // turn.turns
        start = tile.buffers[tile.turn.rings[0]].offset if tile.turn.rings else 0
        self.histories = slice(start, start + tile.history_bytes)  # of the arena
        self.arena_bytes = tile.tiers.arena_bytes
        self.nbytes = self.arena_bytes + tile.history_bytes
        self.nbytes += sum(buffer.nbytes for buffer in self.buffers.values())

    def _buffer(self, tensor: Tensor, length: int) -> Tensor:
        """Long rows take an odd number of cache lines, so that channels do not evict each other."""
        axis, line = self._model.periods[tensor].axis, ALIGNMENT // tensor.dtype.itemsize
        is_last = axis == len(tensor.shape) - 1
        own = tensor.resized(axis, (ceil_div(length, line) | 1) * line if is_last else length)
        return Tensor(own.shape, own.dtype)

    def rewind(self, histories: Array, turns: int) -> None:
        """Move the slots of each ring to where they would lie, so many turns earlier."""
        rings = {each.tensor: each for each in self._tile.turn.windows.values() if each.ring}
        for ring, (_, rows, slot, _) in rings.items():
            start = self._tile.buffers[ring].offset - self.histories.start
            held = np.ndarray(ring.shape, ring.dtype, histories, start, ring.dense_strides())
            held[...] = np.roll(held, -turns * slot, rows.axis)

    def load(self) -> None:
        forms = self._tile.forms
        load_kernels(itertools.chain(self._tile.program.kernels(), *(f.kernels() for f in forms)))
        for form in forms:
            form.fill()

    def run(self, turns: range, arena: int, buffers: Sequence[Array], first_input: int) -> None:
        """The inputs' buffers begin with this row, and the outputs' with the first turn's."""
        starts = [first_input] * len(self._model.sources)
        starts += (turns.start * rows for rows in self.output_rows)
        addresses, names = {"arena": arena}, self._tile.names
        for tensor, buffer, start in zip(self.buffers, buffers, starts):
            stride = buffer.strides[self._model.periods[tensor].axis]
            addresses[names[tensor]] = address(buffer) - start * stride
        first, stop = ((turn - self.first) * self._tasks for turn in (turns.start, turns.stop))
        self._tile.program.run(addresses, None, range(first, stop))


def plan_turns(model: Endless, delays: Delays, block: int, limits: Limits, threads: int) -> Turns:
    """Make a turn end where a push does, if they are all as long as this `block`."""
    products, longest = model.graph.multiplications() / model.length, _longest_turn(model, delays)
    least = min(_LEAST_PRODUCTS // (products or 1), _AMPLE_ROWS, longest)
    least = max(least, delays.context // _MOST_SLOTS)
    rows = ceil_div(block, ceil_div(block, longest)) if block else 1
    periods = ceil_div(round_up(max(int(least), 1), rows), model.period)
    while True:
        turns = Turns(model, delays, periods, scratch_share(limits.budget), threads)
        if turns.nbytes <= limits.budget or periods // 2 * model.period < max(least, 1):
            limits.check(turns.arena_bytes, 0)
            return turns
        periods = ceil_div(periods, 2)
