"""The graph that computes one tile of another's outputs, with no more work than that needs.

Axes are independent, so each is *walked* alone, from a range of the outputs back to the sources.
A tensor may be needed in several ranges, as under circular padding; each becomes a tensor of the
cropped graph. Windows stay inside their tensors, so layers pad only at the image's own edges.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from convws._core.geometry import Shape
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.operation import Cut
from convws._network.operators.views import View
from convws._tiler.grid import Span

Part = Span | None  # None is all of a tensor
Choice = tuple[int, ...]  # one of a tensor's parts, in each of several walks


class Walk(NamedTuple):
    wanted: Mapping[Tensor, Part]  # the outputs' parts; some may be left out
    held: Mapping[Tensor, Sequence[Part]]
    cuts: Mapping[Tensor, Sequence[Cut]]  # how each part that is held is made

    def find(self, tensor: Tensor, window: Part) -> tuple[int, Part]:
        """Return which part holds a window, and where in that part it lies."""
        if window is not None:
            low, high = window.elements.start, window.elements.stop
            for index, held in enumerate(self.held[tensor]):
                start = held.elements.start if held else 0
                if held is None or start <= low < high <= held.elements.stop:
                    return index, Span(window.axis, range(low - start, high - start))
        return 0, None


def _joined(windows: Sequence[Part], shape: Shape) -> list[Part]:
    spans = sorted(filter(None, windows), key=lambda span: span.elements.start)
    if len(spans) < len(windows) or len({span.axis for span in spans}) > 1 or 0 in shape:
        return [None]
    axis, runs = spans[0].axis, [spans[0].elements]
    for _, elements in spans[1:]:
        if elements.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, elements.stop))
        else:
            runs.append(elements)
    return [Span(axis, run) for run in runs]


def walk(graph: Graph, wanted: Mapping[Tensor, Part]) -> Walk:
    windows = defaultdict(list, {tensor: [part] for tensor, part in wanted.items()})
    held: dict[Tensor, list[Part]] = {}
    cuts: dict[Tensor, list[Cut]] = {}
    for operation, inputs, result, _ in reversed(graph.steps):
        if result not in windows:
            continue
        parts, shapes = _joined(windows.pop(result), result.shape), [t.shape for t in inputs]
        made = [part and operation.restricted(part, shapes, result.shape) for part in parts]
        if all(made):
            cuts[result] = [cut for cut in made if cut]
            held[result] = [
                part and Span(part.axis, cut.covered) for part, cut in zip(parts, cuts[result])
            ]
        else:
            held[result] = [None]
            cuts[result] = [Cut(operation, dict.fromkeys(range(len(inputs))), range(0))]
        for cut in cuts[result]:
            for i, window in cut.windows.items():
                windows[inputs[i]].append(window)
    held |= {source: _joined(parts, source.shape) for source, parts in windows.items()}
    return Walk(wanted, held, cuts)


def signature(graph: Graph, axis_walk: Walk) -> Hashable:
    """Return a value that is equal for walks whose cropped graphs are."""

    def facts() -> Iterator[Hashable]:
        for tensor, parts in axis_walk.held.items():
            yield tensor, *(part and (part.axis, len(part.elements)) for part in parts)
        for step in graph.steps:
            for operation, windows, *_ in axis_walk.cuts.get(step.result, ()):
                yield (
                    operation,
                    *((i, axis_walk.find(step.inputs[i], at)) for i, at in windows.items()),
                )
        yield from (axis_walk.find(tensor, part) for tensor, part in axis_walk.wanted.items())

    return tuple(facts())


def scales(
    graph: Graph, axis_walk: Walk, outputs: Mapping[Tensor, Fraction]
) -> dict[Tensor, Fraction]:
    """Return how fast the part of each tensor moves and grows, given that of the outputs."""
    ratios = dict(outputs)
    for step in reversed(graph.steps):
        for cut in axis_walk.cuts.get(step.result, ()) if step.result in ratios else ():
            moving = (i for i, window in cut.windows.items() if window)
            ratios |= {step.inputs[i]: cut.scaled(ratios[step.result], i) for i in moving}
    return ratios


def _shape(shape: Shape, parts: Sequence[Part]) -> Shape:
    lengths = {axis: len(elements) for axis, elements in filter(None, parts)}
    return tuple(lengths.get(axis, size) for axis, size in enumerate(shape))


class Cropped(NamedTuple):
    graph: Graph
    origins: Mapping[Tensor, tuple[Tensor, Choice]]  # sources and outputs, in the uncut graph


class _Cropper:
    def __init__(self, walks: Sequence[Walk]) -> None:
        self.walks = walks
        self.steps: list[Step] = []
        self.tensors: dict[Tensor, dict[Choice, Tensor]] = defaultdict(dict)

    def need(self, tensor: Tensor, windows: Sequence[Part]) -> tuple[Tensor, Step | None]:
        """Return a window as a tensor, and the view that makes it if it is not all of a part."""
        found = [axis_walk.find(tensor, window) for axis_walk, window in zip(self.walks, windows)]
        choice = tuple(index for index, _ in found)
        if choice not in self.tensors[tensor]:
            shape = _shape(tensor.shape, [w.held[tensor][i] for w, i in zip(self.walks, choice)])
            is_as_it_was = tensor.constant is not None and shape == tensor.shape
            local = tensor if is_as_it_was else replace(tensor, shape=shape, constant=None)
            self.tensors[tensor][choice] = local
        part, within = self.tensors[tensor][choice], [window for _, window in found]
        if (shape := _shape(part.shape, within)) == part.shape:
            return part, None
        starts = {axis: elements.start for axis, elements in filter(None, within)}
        view = View.at(tuple(starts.get(axis, 0) for axis in range(len(shape))))
        step = Step(view, (part,), replace(part, shape=shape, constant=None))
        return step.result, step

    def make(self, step: Step, choice: Choice, result: Tensor) -> None:
        """Add a step, and then the views that it reads; the steps are listed backwards."""
        operation, shapes = step.operation, [tensor.shape for tensor in step.inputs]
        cuts = [axis_walk.cuts[step.result][i] for axis_walk, i in zip(self.walks, choice)]
        for axis_walk, i in zip(self.walks, choice):
            part = axis_walk.held[step.result][i]
            if cut := part and operation.restricted(part, shapes, step.result.shape):
                operation = cut.operation
        needs = [
            self.need(tensor, [cut.windows[i] for cut in cuts])
            for i, tensor in enumerate(step.inputs)
            if all(i in cut.windows for cut in cuts)
        ]
        self.steps.append(Step(operation, tuple(t for t, _ in needs), result, step.number))
        self.steps += (view for _, view in needs if view)


def crop(graph: Graph, walks: Sequence[Walk]) -> Cropped:
    cropper, origins = _Cropper(walks), {}
    for tensor in graph.outputs:
        if all(tensor in axis_walk.wanted for axis_walk in walks):
            output, view = cropper.need(tensor, [axis_walk.wanted[tensor] for axis_walk in walks])
            cropper.steps += filter(None, [view])
            origins[output] = tensor, (0,) * len(walks)
    outputs = tuple(origins)
    for step in reversed(graph.steps):
        for choice, result in cropper.tensors.pop(step.result, {}).items():
            cropper.make(step, choice, result)
    for source, parts in cropper.tensors.items():
        origins |= {t: (source, choice) for choice, t in parts.items() if t.constant is None}
    return Cropped(Graph(tuple(reversed(cropper.steps)), outputs), origins)
