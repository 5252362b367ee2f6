"""A model's graph at a great length, whose middle stands for an input of any length.

That is right only if each step does the same at any length, and never looks far ahead. So the model
is traced at two, and the graphs are compared.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convws._core.geometry import round_up
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.operation import Operation
from convws._network.building.recording import UnsupportedError
from convws._network.building.trace import Trace
from convws._network.building.weights import Weights
from convws._network.operators.layers import Convolve
from convws._network.operators.views import View
from convws._network.planning.crop import Part, Walk, walk
from convws._network.planning.rolling import Advance, find_rates, least_rows
from convws._tiler.grid import Span

# Many strides divide these. The last is for rows so large that the others pass a tensor's limit.
_LENGTHS = (2**9 * 3**2 * 5**2 * 7, 2**20, 2**8 * 3**2 * 5**2 * 7**2, 2**5 * 3 * 5 * 7)


class Endless(NamedTuple):
    graph: Graph
    sources: tuple[Tensor, ...]
    returns_tuple: bool
    # The tensors that grow with the input, and their rows in a period, after which all repeats.
    periods: Mapping[Tensor, Advance]

    @property
    def period(self) -> int:
        return self.periods[self.sources[0]].rows

    @property
    def length(self) -> int:
        return self.length_of(self.sources[0])

    @property
    def rolling_axis(self) -> int:
        """The outputs' axis, counted from whichever end makes it the same for all."""
        axes = {self.periods[t].axis: len(t.shape) for t in self.graph.outputs}
        axis, rank = axes.popitem()
        return axis - rank if axes else axis

    def length_of(self, tensor: Tensor) -> int:
        return tensor.shape[self.periods[tensor].axis]

    def walk(self, tensor: Tensor, rows: range) -> Walk:
        return walk(self.graph, {tensor: Span(self.periods[tensor].axis, rows)})


def refusal(step: Step, reason: str) -> ValueError:
    place = "a slice" if step.number is None else f"step {step.number}"
    name = f", {step.result.name!r}" if step.result.name else ""
    return ValueError(
        f"the model cannot be streamed: {place} ({step.operation.name}{name}) {reason}"
    )


def _with_unread_outputs(traced: Trace) -> Trace:
    """An output keeps no history, so one that other steps read is copied."""
    graph, read = traced.graph, traced.graph.readers()
    copies = {
        t: Step(View.at((0,) * len(t.shape)), (t,), replace(t)) for t in graph.outputs if t in read
    }
    outputs = tuple(copies[t].result if t in copies else t for t in graph.outputs)
    return replace(traced, graph=Graph((*graph.steps, *copies.values()), outputs))


def _periods(traced: Trace, axis: int) -> dict[Tensor, Advance]:
    """Return nothing unless the graph can roll along that axis of all its inputs, at one rate."""
    for own in range(-(rank := len(traced.graph.outputs[0].shape)), rank):
        rates = find_rates(traced.graph, own) or {}
        first, *others = {rates.get(source) for source in traced.sources}
        if first and first.axis == axis and not others:
            rows = least_rows(rates)
            return {t: Advance(rate.axis, int(rate.rows * rows)) for t, rate in rates.items()}
    return {}


def _growth(short: Graph, long: Graph) -> dict[Tensor, Advance]:
    """Return the rows that each tensor of one graph gains in the other, if it gains any."""
    growth = {}
    for step, other in zip(short.steps, long.steps):
        if type(step.operation) is not type(other.operation) or len(short.steps) != len(long.steps):
            raise refusal(step, "or a later one depends on the input's whole length")
        for a, b in zip((*step.inputs, step.result), (*other.inputs, other.result)):
            for axis, (n, m) in enumerate(zip(a.shape, b.shape)):
                if n != m:
                    growth[a] = Advance(axis, m - n)
    return growth


def reads(graph: Graph, found: Walk, of: Container[Tensor]) -> Iterator[tuple[Step, Tensor, Part]]:
    """Yield the windows of some tensors that a walk's steps read, from the last step back."""
    for step in reversed(graph.steps):
        for cut in found.cuts.get(step.result, ()):
            windows = ((step.inputs[i], window) for i, window in cut.windows.items())
            yield from ((step, x, window) for x, window in windows if x in of)


def _check_reach(graph: Graph, growth: Mapping[Tensor, Advance], output: Tensor) -> None:
    """Refuse a step that needs the end of an input for the start of a result."""
    axis = growth[output].axis if output in growth else None
    first = None if axis is None else Span(axis, range(output.shape[axis] // 8))
    for step, x, window in reads(graph, walk(graph, {output: first}), growth):
        own = growth[x].axis
        if not window or window.axis != own or window.elements.stop > 0.75 * x.shape[own]:
            raise refusal(step, "needs the whole axis")
        if x.constant is not None:
            raise refusal(step, "reads a constant as long as the whole axis")


def _check_wrapping(graph: Graph, growth: Mapping[Tensor, Advance], output: Tensor) -> None:
    """Refuse padding at the end that is taken from the start."""
    length = output.shape[axis := growth[output].axis]
    last = walk(graph, {output: Span(axis, range(length - length // 8, length))})
    for step, x, window in reads(graph, last, growth):
        is_early = not window or window.elements.stop < 0.25 * x.shape[window.axis]
        if is_early and step.result not in growth:
            raise refusal(step, "needs the whole axis")


def _uneven(graph: Graph, growth: Mapping[Tensor, Advance]) -> Step:
    """Return the step that most likely keeps a graph from rolling: a crop, or the last."""
    views = (s for s in graph.steps if isinstance(s.operation, View) and s.result in growth)
    crops = (s for s in views if s.inputs[0] in growth and growth[s.inputs[0]] != growth[s.result])
    return next(crops, graph.steps[-1])


def _facts(operation: Operation, inputs: Sequence[Tensor]) -> Iterator[Any]:
    if isinstance(operation, Convolve):
        yield from vars(operation.weights).values()
    yield repr(operation.key(Weights.kind))
    yield from (tensor.constant for tensor in inputs)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a is b or np.array_equal(a, b, equal_nan=True)
    return type(a) is type(b) and bool(a == b)


def _check_alike(short: Endless, long: Graph) -> None:
    """Refuse a step that computes the same rows in another way when the input is longer."""
    for output, theirs in zip(short.graph.outputs, long.outputs):
        rows = range(short.length_of(output) // 8)
        own = short.walk(output, rows).cuts
        other = walk(long, {theirs: Span(short.periods[output].axis, rows)}).cuts
        for a, b in reversed(list(zip(short.graph.steps, long.steps))):
            for one, two in zip(own.get(a.result, ()), other.get(b.result, ())):
                facts = _facts(one.operation, a.inputs), _facts(two.operation, b.inputs)
                if one.windows != two.windows or not all(map(_is_same, *facts)):
                    raise refusal(a, "depends on the length of the whole axis")


def _two_traces(
    tracer: Callable[[int], Trace], axis: int, lengths: Sequence[int]
) -> tuple[Trace, dict[Tensor, Advance], int, Graph]:
    """Return a trace and its periods; and then so many of those, and the graph with them added."""
    failures = []
    for length in lengths:
        try:
            periods = _periods(first := _with_unread_outputs(tracer(length)), axis)
            period = periods[first.sources[0]].rows if periods else length
            added = length // period | 1  # an odd number shows a crop to even ones
            longer = _with_unread_outputs(tracer(length + added * period))
            return first, periods, added, longer.graph
        except UnsupportedError:
            raise
        except ValueError as error:
            failures.append(error)
    raise ValueError(f"the model cannot be streamed, since it refuses a long input: {failures[0]}")


def trace_endless(tracer: Callable[[int], Trace], axis: int, block: int, least: int) -> Endless:
    """`tracer` takes the length of that axis of every input. The first `block` is a hint."""
    lengths = [round_up(max(least, 1), length) for length in _LENGTHS]
    first, periods, added, longer = _two_traces(tracer, axis, [*lengths, lengths[0] + block])
    graph = first.graph
    growth = _growth(graph, longer)
    for output in graph.outputs:
        _check_reach(graph, growth, output)
    if not periods:
        raise refusal(_uneven(graph, growth), "does not keep pace with the input")
    expected = {t: Advance(axis, added * rows) for t, (axis, rows) in periods.items()}
    for step in (s for s in graph.steps if s.result in growth or s.result in graph.outputs):
        if step.result not in expected or growth.get(step.result) != expected[step.result]:
            raise refusal(step, "does not keep pace with the input")
    for output in graph.outputs:
        _check_wrapping(graph, growth, output)
    periods = {t: periods[t] for t in periods if t in growth and t.constant is None}
    _check_alike(model := Endless(graph, first.sources, first.returns_tuple, periods), longer)
    return model
