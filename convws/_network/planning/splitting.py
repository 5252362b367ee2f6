"""Splitting a tensor that is too large to keep, so that its first rows can be kept."""

from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.operation import replaced
from convws._network.operators.joining import Concat
from convws._network.operators.views import View
from convws._network.planning.crop import crop, walk
from convws._tiler.grid import Span


def _steps_of_part(makers: Graph, part: Span) -> tuple[list[Step], Tensor]:
    """Return new steps that compute a part of the one output, from the same sources."""
    found = walk(makers, {makers.outputs[0]: part})
    graph, origins = crop(makers, [found])
    (result,), views = graph.outputs, []
    for tensor, (origin, (choice,)) in origins.items():
        if tensor is not result:
            corner, held = (0,) * len(origin.shape), found.held[origin][choice]
            corner = replaced(corner, held.axis, held.elements.start) if held else corner
            views.append(Step(View.at(corner), (origin,), tensor))
    return [*views, *graph.steps], result


def split(graph: Graph, makers: Graph, first: Span) -> tuple[Graph, Tensor]:
    """Return a graph in which a tensor is two parts, each with steps of its own; and the first.

    `makers` are the steps that compute it from what is kept.
    """
    (tensor,), axis = makers.outputs, first.axis
    rest = Span(axis, range(first.elements.stop, tensor.shape[axis]))
    (head_steps, head), (tail_steps, tail) = (_steps_of_part(makers, at) for at in (first, rest))
    own = [*head_steps, *tail_steps, Step(Concat(axis), (head, tail), tensor)]
    steps = (new for step in graph.steps for new in (own if step.result is tensor else [step]))
    return Graph(tuple(steps), ()).leading_to(graph.outputs), head
