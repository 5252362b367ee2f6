"""What a push and the finish do.

A push runs the turns that hold its final outputs. The last may reach past the input so far. It then
runs on filler, and its histories are not kept, so that a later push runs it again.

Before a stream can come near the graph's end, it is moved back through the middle, where all turns
are alike. So the finish is an ordinary call, on the last of the input.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from convws._args.dtypes import check_real
from convws._arrays.sources import as_source
from convws._core.arrays import Array, aligned_bytes
from convws._core.geometry import Shape, ceil_div
from convws._core.threads import get_num_threads
from convws._network.building.model import Model
from convws._network.building.operation import replaced
from convws._network.building.trace import Trace
from convws._network.inputs import Inputs
from convws._network.limits import MemorySettings
from convws._network.streaming.alignment import check_alignment
from convws._network.streaming.delays import Delays
from convws._network.streaming.endless import Endless, trace_endless
from convws._network.streaming.turns import least_length, plan_turns


class Owner(NamedTuple):
    """What a stream needs of its network."""

    model: Model
    inputs: Inputs
    memory: MemorySettings
    trace: Callable[[Sequence[Shape]], Trace]
    run: Callable[[Sequence[Array]], Sequence[Array]]


def _along(axis: int, start: int, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


class _Signal:
    """The plan for blocks of some shape, and how far the present signal has come."""

    def __init__(self, owner: Owner, shapes: Sequence[Shape], axis: int) -> None:
        def trace_at(length: int) -> Trace:
            longer = [replaced(shape, axis, length) for shape in shapes]
            return owner.trace(longer).at_batch(longer[0][0])

        block, self._owner, self.axis = shapes[0][axis], owner, axis
        self.frames = [replaced(shape, axis, 0) for shape in shapes]
        least = 0
        while not least or self.model.length < least:
            self.model: Endless = trace_endless(trace_at, axis, block, least)
            self._delays = Delays(model := self.model)
            least = least_length(model, self._delays)
        check_alignment(model, trace_at)
        limits = owner.memory.limits()
        self._turns = turns = plan_turns(model, self._delays, block, limits, get_num_threads())
        turns.load()
        self._buffers = [
            aligned_bytes(t.nbytes).view(t.dtype).reshape(t.shape) for t in turns.buffers.values()
        ]
        self._inputs, self._outputs = self._buffers[: len(shapes)], self._buffers[len(shapes) :]
        self._axes = [model.periods[tensor].axis for tensor in model.graph.outputs]
        self._histories = np.empty(turns.histories.stop - turns.histories.start, np.uint8)
        self.restart()

    def restart(self) -> None:
        self.received, self.is_torn = 0, False
        self._first_held, self._next_turn = 0, self._turns.first
        # The rows of each output that are final, and those that were before the present push.
        self._returned = self._before = [0] * len(self._axes)
        self._histories[...] = 0

    def _final_rows(self, inputs: int) -> list[int]:
        return [delay.final_rows(inputs) for delay in self._delays.outputs]

    def _empty(self, rows: Sequence[int]) -> list[Array]:
        each = zip(self._outputs, self._axes, rows)
        return [np.empty(replaced(y.shape, axis, n), y.dtype) for y, axis, n in each]

    def push(self, blocks: Sequence[Any]) -> list[Array]:
        length, turns = blocks[0].shape[self.axis], self._turns
        final = self._final_rows(self.received + length)
        results, piece = self._empty([*map(operator.sub, final, self._returned)]), turns.piece
        self._before = self._returned
        with self._owner.memory.pools()[0]._workspace(turns.arena_bytes) as arena:
            histories = arena.array(turns.histories.start, self._histories.shape, np.dtype("u1"))
            self.is_torn = True
            for start in range(0, length, piece):
                if self.received > self.model.length // 2:
                    self._rewind(self.model.length // 4 // turns.advance)
                self._receive([x[_along(self.axis, start, start + piece)] for x in blocks])
                histories[...] = self._histories
                self._advance(arena.address, histories, results)
            self.is_torn = False
        return results

    def _rewind(self, turns: int) -> None:
        self._turns.rewind(self._histories, turns)
        self._next_turn -= turns
        self.received -= turns * self._turns.advance
        self._first_held -= turns * self._turns.advance
        self._returned, self._before = (
            [n - turns * rows for n, rows in zip(counts, self._turns.output_rows)]
            for counts in (self._returned, self._before)
        )

    def _receive(self, pieces: Sequence[Array]) -> None:
        axis, margin, length = self.axis, self._turns.margin, pieces[0].shape[self.axis]
        at = self.received - self._first_held
        is_full = at + length + margin > self._inputs[0].shape[axis]
        for buffer, piece in zip(self._inputs, pieces):
            if is_full:
                buffer[_along(axis, 0, margin)] = buffer[_along(axis, at - margin, at)]
            start = margin if is_full else at
            buffer[_along(axis, start, start + length)] = piece
        self._first_held += at - margin if is_full else 0
        self.received += length

    def _advance(self, arena: int, histories: Array, results: Sequence[Array]) -> None:
        turns, final = self._turns, self._final_rows(self.received)
        stop = max(map(ceil_div, final, turns.output_rows)) if final != self._returned else None
        # Those turns are over whose input has all come, and whose outputs are all final.
        over = (self.received - turns.reads.stop) // turns.advance + 1
        over = max(min(over, *map(operator.floordiv, final, turns.output_rows)), self._next_turn)
        if over > self._next_turn:
            self._run(range(self._next_turn, over), arena, results, final)
            self._histories[...], self._next_turn = histories, over
        if stop is not None and stop > over:
            at = self.received - self._first_held
            filled = turns.reads.stop + (stop - 1) * turns.advance - self._first_held
            for buffer in self._inputs:  # zeros could become NaNs, which a transform would spread
                buffer[_along(self.axis, at, filled)] = buffer[_along(self.axis, at - 1, at)]
            self._run(range(over, stop), arena, results, final)
        self._returned = final

    def _run(self, turns: range, arena: int, results: Sequence[Array], final: list[int]) -> None:
        """Copy the outputs that have become final to this push's `results`."""
        plan, before = self._turns, self._before
        for start in range(0, len(turns), plan.at_once):
            some = turns[start : start + plan.at_once]
            low = max(plan.reads.start + some[0] * plan.advance, 0) - self._first_held
            high = plan.reads.stop + some[-1] * plan.advance - self._first_held
            assert low >= 0, "the margin holds all that a turn reads"
            assert high <= self._inputs[0].shape[self.axis], "the buffer has room for a turn"
            plan.run(some, arena, self._buffers, self._first_held)
            for i, (axis, rows) in enumerate(zip(self._axes, plan.output_rows)):
                origin = some.start * rows
                low, high = max(origin, self._returned[i]), min(some.stop * rows, final[i])
                if low < high:
                    new = self._outputs[i][_along(axis, low - origin, high - origin)]
                    results[i][_along(axis, low - before[i], high - before[i])] = new

    def rest(self) -> list[Array]:
        if not self.received:
            return self._empty(self._returned)
        model, period = self.model, self.model.period
        counts = [model.periods[tensor].rows for tensor in model.graph.outputs]
        reached = min(self.received // period, *map(operator.floordiv, self._returned, counts))
        skipped = max(reached - self._delays.context // period, 0)  # periods
        assert skipped * period >= self._first_held, "the margin holds all that the finish reads"
        last = _along(self.axis, *(n - self._first_held for n in (skipped * period, self.received)))
        tails = [buffer[last] for buffer in self._inputs]
        graph = self._owner.trace([x.shape for x in tails]).at_batch(len(tails[0])).graph
        known = [n - skipped * count for n, count in zip(self._returned, counts)]
        left = [y.shape[axis] - n for y, axis, n in zip(graph.outputs, self._axes, known)]
        if min(left) < 0:
            raise ValueError(
                "the model cannot be streamed: at this length it drops outputs that it keeps at "
                "others, and those have been returned"
            )
        if not any(left):
            return self._empty(left)
        each = zip(self._owner.run(tails), self._axes, known)
        return [y[_along(axis, n, None)].copy() for y, axis, n in each]


class Stream:
    """Takes a network's input block by block. See `Network.stream`."""

    def __init__(self, owner: Owner, axis: int) -> None:
        if isinstance(axis, bool) or not hasattr(axis, "__index__"):
            raise TypeError(f"axis must be an integer, got {axis!r}")
        self._owner, self._axis = owner, operator.index(axis)
        self._signal: _Signal | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be pickled or copied; make another from its network")

    def push(self, block: Any) -> Any:
        """Return the outputs that are now final, which may be none.

        >>> stream = convws.Network(convws.Conv(np.ones((1, 1, 3), np.float32))).stream()
        >>> stream.push([[[1, 2]]]).shape, stream.push([[[3]]])
        ((1, 1, 0), array([[[6.]]], dtype=float32))
        """
        named = self._owner.inputs.named(block, "block")
        blocks = [as_source(name, value) for name, value in named.items()]
        for name, x in zip(named, blocks):
            check_real(name, x.dtype)
        signal = self._signal_of([x.shape for x in blocks])
        return self._returned(signal, signal.push(blocks))

    def finish(self) -> Any:
        """Return the rest of the outputs, and start afresh.

        >>> stream = convws.Network(convws.Conv(np.ones((1, 1, 3), np.float32), padding=1)).stream()
        >>> stream.push([[[1, 2]]]), stream.finish()
        (array([[[3.]]], dtype=float32), array([[[3.]]], dtype=float32))
        """
        if (signal := self._signal) is None:
            sizes = self._owner.model.sizes
            if None in sizes:
                raise ValueError("nothing has been pushed, so the result's shape is not known")
            signal = self._signal_of([tuple(n or 1 for n in own or ()) for own in sizes])
            self._signal = None  # the first real block is to choose the turns
        try:
            self._check_whole(signal)
            return self._returned(signal, signal.rest())
        finally:
            signal.restart()

    @staticmethod
    def _returned(signal: _Signal, results: Sequence[Array]) -> Any:
        return tuple(results) if signal.model.returns_tuple else results[0]

    @staticmethod
    def _check_whole(signal: _Signal) -> None:
        if signal.is_torn:
            raise RuntimeError(
                "a push was interrupted and outputs were lost; finish() starts afresh"
            )

    def _signal_of(self, shapes: Sequence[Shape]) -> _Signal:
        ranks = set(map(len, shapes))
        if len(ranks) > 1 or not -min(ranks) <= self._axis < min(ranks):
            raise ValueError(f"blocks must have one rank, and an axis {self._axis}; got {shapes}")
        axis, signal = self._axis % len(shapes[0]), self._signal
        if len({shape[axis] for shape in shapes}) > 1:
            raise ValueError(f"blocks must have one length along axis {axis}; got {shapes}")
        frames = [replaced(shape, axis, 0) for shape in shapes]
        if signal is None or frames != signal.frames:
            if signal and signal.received:
                raise ValueError(
                    f"until finish(), a block may differ from the first only along axis {axis}; "
                    f"got {shapes} after {signal.frames}"
                )
            model = self._owner.model
            lengths = ((own[axis] or 1) if own and len(own) > axis else 1 for own in model.sizes)
            model.check(checked := [replaced(s, axis, n) for s, n in zip(shapes, lengths)])
            if any(0 in shape for shape in checked):
                raise ValueError(f"a block may be empty only along axis {axis}; got {shapes}")
            signal = self._signal = _Signal(self._owner, shapes, axis)
        self._check_whole(signal)
        return signal
