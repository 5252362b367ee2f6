"""How much input each output waits for, and how far back it looks.

A row is *final* once the input that it reads has come, and it would be there, with every row that
leads to it, if the input ended now. Otherwise a crop could yet drop it, or padding take its place.
"""

import bisect
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from convws._core.arrays import Array
from convws._network.building.graph import Step, Tensor
from convws._network.operators.layers import Convolve
from convws._network.operators.pooling import Pool
from convws._network.planning.crop import walk
from convws._network.streaming.endless import Endless, reads
from convws._tiler.grid import Span
from convws._tiler.windows import clipped_window


class _Periodic(NamedTuple):
    """A function of a number of rows, which rises by the same amount in every period."""

    values: Array  # over the first
    rise: int

    @classmethod
    def of(cls, values: Any, start: int, rise: int) -> "_Periodic":
        """`values` has one period, from a `start` that is a whole number of them."""
        return cls(np.asarray(values) - start // len(values) * rise, rise)

    def __call__(self, rows: Any) -> Any:
        periods, rest = np.divmod(rows, len(self.values))
        return self.values[rest] + periods * self.rise


class Delay(NamedTuple):
    """Of one output."""

    inputs: list[int]  # that make 0, 1, 2... of its rows final, for one period
    period: int
    first: int  # that make any row final; mirrored padding reads ahead

    def final_rows(self, inputs: int) -> int:
        periods, rest = divmod(inputs - self.inputs[0], self.period)
        rows = periods * len(self.inputs) + bisect.bisect(self.inputs, self.inputs[0] + rest) - 1
        return max(rows, 0) if inputs >= self.first else 0

    @property
    def longest(self) -> int:
        """A bound on the inputs that an output waits for, or is ahead by."""
        return max(abs(self.inputs[0]), self.first) + 2 * self.period


class Delays:
    """`context` is the input before a place that is needed to start afresh there, or to end."""

    def __init__(self, model: Endless) -> None:
        self._model, period = model, model.period
        # For some of a tensor's first rows: the least input at which they exist, and are final.
        self._exist = dict.fromkeys(model.sources, _Periodic(np.arange(period), period))
        self._final = dict(self._exist)
        for step in model.graph.steps:
            if step.result in model.periods:
                self._add(step)
        heads, tails = [1], [0]
        for tensor, rows in self._repeated():
            if rows.start < model.length_of(tensor) // 2:
                heads.append(int(self._final[tensor](rows.stop)))
            else:
                tails.append(model.length // period - self._earliest(tensor, rows.start))
        finals = (self._final[tensor].values.tolist() for tensor in model.graph.outputs)
        self.outputs = [Delay(values, period, max(heads)) for values in finals]
        self.context = (max([*tails, *map(self._history, model.graph.outputs)]) + 2) * period

    def _middle(self, tensor: Tensor, multiple: int) -> int:
        return self._model.length_of(tensor) // 2 // multiple * multiple

    def _windows(self, step: Step, rows: Array) -> Iterator[tuple[Tensor, Array, Fraction]]:
        """Yield each input that grows, how much of it so many rows read, and its rows for each."""
        axis, shapes = self._model.periods[step.result].axis, [t.shape for t in step.inputs]

        def windows(stop: int) -> Any:
            part = Span(axis, range(stop - 1, stop))
            cut = step.operation.restricted(part, shapes, step.result.shape)
            assert cut is not None, "the graph can roll"
            return cut.windows

        for i in windows(int(rows[0])):
            if (x := step.inputs[i]) in self._model.periods:
                ratio = Fraction(self._model.periods[x].rows, len(rows))
                stops = [windows(k)[i].elements.stop for k in rows[: ratio.denominator].tolist()]
                yield x, _Periodic.of(stops, int(rows[0]), ratio.numerator)(rows), ratio

    def _add(self, step: Step) -> None:
        model, operation, result = self._model, step.operation, step.result
        count = model.periods[result].rows
        rows = (start := self._middle(result, count)) + np.arange(count)
        later = (model.length_of(result) - rows).astype(object)  # whose products may be huge
        # A model may crop any tensor in proportion to its input, which a round length hides.
        exist = final = (model.length + 1 + -(later + 1) * model.period // count).astype(int)
        slides = isinstance(operation, (Convolve, Pool)) and not vars(operation).get("transposed")
        for x, stops, ratio in self._windows(step, rows):
            least = (model.length_of(x) - later * ratio.numerator // ratio.denominator).astype(int)
            exist = np.maximum(exist, self._exist[x](np.minimum(least, stops) if slides else least))
            final = np.maximum(final, self._final[x](stops))
        self._exist[result] = _Periodic.of(exist, start, model.period)
        self._final[result] = _Periodic.of(np.maximum(final, exist), start, model.period)

    def _repeated(self) -> Iterator[tuple[Tensor, range]]:
        """Yield the rows at either end of a tensor that padding mirrors or repeats."""
        model, graph = self._model, self._model.graph
        every = {t: Span(model.periods[t].axis, range(model.length_of(t))) for t in graph.outputs}
        for step, x, window in reads(graph, walk(graph, every), model.periods):
            if window and step.result not in model.periods:
                yield x, window.elements
            elif window and isinstance(layer := step.operation, Convolve) and x is step.inputs[0]:
                axis = layer.axes[window.axis - 2] if window.axis > 1 else None
                for row in (0, axis.output - 1) if axis and axis.mode != "zeros" else ():
                    yield x, clipped_window(axis, range(row, row + 1))[0]

    def _earliest(self, tensor: Tensor, row: int) -> int:
        """Return the earliest period that any row behind this one lies in."""
        held, periods = self._model.walk(tensor, range(row, row + 1)).held, self._model.periods
        parts = ((t, part) for t in held if t in periods for part in held[t] if part)
        return min(part.elements.start // periods[t].rows for t, part in parts)

    def _history(self, output: Tensor) -> int:
        row = self._middle(output, count := self._model.periods[output].rows)
        return row // count - self._earliest(output, row)
