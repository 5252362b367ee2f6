"""Checking that a model lines its tensors up in one way, whatever its strides leave of the length.

Padding that is "same", a centred crop and a resize to a skip's length all follow that remainder.
Crops and fusions differ harmlessly between such graphs, so they are not compared step by step.
Their *windowed* steps are: what each does at one row, and which rows of earlier ones it reads.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction

from convws._core.geometry import ceil_div
from convws._network.building.graph import Step, Tensor
from convws._network.building.trace import Trace
from convws._network.operators.layers import Convolve
from convws._network.operators.pooling import Pool
from convws._network.operators.resizing import Resample
from convws._network.streaming.endless import Endless, refusal
from convws._tiler.grid import Span

_FEW_ROWS = 16  # of a period whose remainders are all tried


def _windowed(traced: Trace) -> list[Step]:
    return [s for s in traced.graph.steps if isinstance(s.operation, (Convolve, Pool, Resample))]


class _Alignment:
    def __init__(self, traced: Trace) -> None:
        self.steps = _windowed(traced)
        named = (*traced.sources, *(step.result for step in self.steps))
        self._numbers = {tensor: number for number, tensor in enumerate(named)}
        self._writers = {step.result: step for step in traced.graph.steps}

    def _reads(self, step: Step, axis: int, place: Fraction) -> Iterator[tuple[int, int, Fraction]]:
        """Yield the number, axis and place of each input that a place of the result reads."""
        part, shapes = Span(axis, range(int(place), int(place) + 1)), [t.shape for t in step.inputs]
        if cut := step.operation.restricted(part, shapes, step.result.shape):
            for i, window in cut.windows.items():
                if window:
                    within = cut.scaled(place - cut.covered.start, i)
                    yield i, window.axis, window.elements.start + within

    def origins(self, tensor: Tensor, axis: int, place: Fraction) -> frozenset[Hashable]:
        """Return the inputs and windowed steps that reach a place, each with its own."""
        found, pending, seen = set[Hashable](), [(tensor, axis, place)], set[Hashable]()
        while pending:
            if (key := pending.pop()) in seen:
                continue
            seen.add(key)
            if (tensor := key[0]) in self._numbers:
                found.add((self._numbers[tensor], key[2]))
            if step := self._writers.get(tensor):  # through a layer, only to its residual
                first = 1 if tensor in self._numbers else 0
                reads = self._reads(step, *key[1:])
                pending += ((step.inputs[i], own, at) for i, own, at in reads if i >= first)
        return frozenset(found)

    def facts(self, step: Step, axis: int, row: int) -> Hashable:
        shapes = [tensor.shape for tensor in step.inputs]
        cut = step.operation.restricted(Span(axis, range(row, row + 1)), shapes, step.result.shape)
        if not cut or not (window := cut.windows.get(0)):
            return None
        local = vars(cut.operation)
        start = local["places"] if "places" in local else [each.before for each in local["axes"]]
        place = Fraction(window.elements.start)
        return repr(start), self.origins(step.inputs[0], window.axis, place)


def _remainders(model: Endless) -> set[int]:
    """Return some that meet each remainder of each stride."""
    period = model.period
    remainders = {*range(1, period)} if period <= _FEW_ROWS else {1, period // 2, period - 1}
    for step in (each for each in model.graph.steps if each.result in model.periods):
        made = model.periods[step.result].rows
        for given in (model.periods[t].rows for t in step.inputs if t in model.periods):
            stride = min(given // made, _FEW_ROWS)
            remainders.update(ceil_div(i * period, given) for i in range(1, stride))
    return remainders


def check_alignment(model: Endless, tracer: Callable[[int], Trace]) -> None:
    def middle(tensor: Tensor) -> tuple[int, int]:
        return model.periods[tensor].axis, model.length_of(tensor) // 2

    def differing(traced: Trace) -> Iterator[Step]:
        other = _Alignment(traced)
        for step, theirs in zip(own.steps, other.steps):
            if step.result in model.periods:
                at = middle(step.result)
                is_alike = type(step.operation) is type(theirs.operation)
                if not is_alike or own_facts(step, *at) != other.facts(theirs, *at):
                    yield step
        for output, its in zip(model.graph.outputs, traced.graph.outputs):
            axis, place = middle(output)[0], Fraction(middle(output)[1])
            if own.origins(output, axis, place) != other.origins(its, axis, place):
                yield next(step for step in model.graph.steps if step.result is output)

    own = _Alignment(Trace(model.sources, model.graph, model.returns_tuple, False))
    own_facts = functools.cache(own.facts)
    for remainder in sorted(_remainders(model)):
        try:
            traced = tracer(model.length + remainder)
        except ValueError:  # so no stream of such a length can be finished
            continue
        for step in differing(traced):
            raise refusal(
                step,
                "reads rows that are padded, cropped or resized by an amount that depends on the "
                "length of the whole axis; use fixed amounts, or give the network a pad",
            )
