"""Folding a nearest upsampling into the layer that reads it.

Neighbouring taps then meet the same element of the small map, so their weights can be added: a 3x3
layer after doubling is a transposed layer of 4x4 taps, of which each output has only 2x2. Where the
layer also reads a skip connection, that part of it stays as it was, and the two are added.
"""

from dataclasses import replace

from convws._args.dtypes import compute_dtype
from convws._core.geometry import Axis, Epilogue, Shape
from convws._core.plan import MIB
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.operation import replaced
from convws._network.building.weights import Part
from convws._network.operators.joining import Concat
from convws._network.operators.layers import Convolve, own_weight_bytes
from convws._network.operators.resizing import Expand

_SPARE_BYTES = MIB  # of those in the bound on a network's weights


def _is_plain(axis: Axis) -> bool:
    is_near = 0 <= min(axis.before, axis.after) <= max(axis.before, axis.after) < axis.kernel
    return is_near and axis.stride == axis.dilation == 1 and axis.normalised().mode == "zeros"


def _transposed(axis: Axis, scale: int) -> Axis:
    kernel, before = axis.kernel + scale - 1, axis.kernel - 1 - axis.before
    return Axis(axis.size // scale, axis.output, kernel, scale, before=before)


def _split(
    step: Step, x: Tensor, scale: Shape, first: int, others: tuple[Tensor, ...]
) -> list[Step]:
    """Return the steps for a layer whose channels from `first` on are `x`, upsampled."""
    (layer, (whole, *residual), y, _), steps = step, list[Step]()
    assert isinstance(layer, Convolve)
    channels = range(first, first + x.shape[1])
    is_pointwise = all(axis.kernel == 1 for axis in layer.axes)
    if is_pointwise:  # it commutes with the upsampling
        weights = replace(layer.weights, part=Part(channels))
        own = replace(layer, weights=weights, axes=tuple(Axis(n, n) for n in x.shape[2:]))
    else:
        weights, axes = replace(layer.weights, part=Part(channels, scale)), layer.axes
        own = replace(layer, weights=weights, axes=tuple(map(_transposed, axes, scale)))
        own = replace(own, transposed=True)
    if others:
        own = replace(own, epilogue=Epilogue(adds_residual=True) if residual else None)
    result = replace(y) if others else y
    if is_pointwise:
        small = replace(y, shape=(*y.shape[:2], *x.shape[2:]))
        steps += Step(own, (x,), small), Step(Expand(scale, "copies"), (small,), result)
    else:
        steps.append(Step(own, (x, *residual), result))
    if not others:
        return steps
    rest = range(first) if first else range(channels.stop, whole.shape[1])
    skip = others[0]
    if len(others) > 1:
        skip = replace(whole, shape=replaced(whole.shape, 1, len(rest)))
        steps.append(Step(Concat(1), others, skip))
    weights = replace(layer.weights, bias=None, part=Part(rest))
    epilogue = (layer.epilogue or Epilogue())._replace(adds_residual=True)
    return [*steps, Step(replace(layer, weights=weights, epilogue=epilogue), (skip, result), y)]


def _folded(step: Step, sole_writers: dict[Tensor, Step]) -> list[Step] | None:
    layer, (whole, *residual), y, _ = step
    if not isinstance(layer, Convolve) or whole not in sole_writers or whole in residual:
        return None
    is_simple = layer.groups == 1 and not layer.transposed and all(map(_is_plain, layer.axes))
    is_free = layer.algorithm == "auto" and not layer.weights.is_borrowed
    if not (is_simple and is_free and all(y.shape) and y.dtype == compute_dtype(y.dtype)):
        return None
    if residual and all(axis.kernel == 1 for axis in layer.axes):
        return None
    writer = sole_writers[whole]
    parts = writer.inputs if writer.operation == Concat(1) else (whole,)
    if any(part.dtype != whole.dtype or not part.nbytes for part in parts):
        return None
    for part, others in ((parts[0], parts[1:]), (parts[-1], parts[:-1])):
        expand, inputs, *_ = sole_writers.get(part, step)
        if not isinstance(expand, Expand) or expand.source != "copies" or part in others:
            continue
        # A second layer costs another pass over the result, which few channels do not repay.
        is_worthwhile = not others or 2 * part.shape[1] >= y.shape[1]
        if is_worthwhile and len(expand.scale) <= len(layer.axes):
            scale = (1,) * (len(layer.axes) - len(expand.scale)) + expand.scale
            first = 0 if part is parts[0] else whole.shape[1] - part.shape[1]
            return _split(step, inputs[0], scale, first, others)
    return None


def _derived_bytes(steps: list[Step]) -> int:
    layers = ((s.operation, s.result.dtype) for s in steps if isinstance(s.operation, Convolve))
    return sum(layer.weights.derived_bytes(compute_dtype(dtype)) for layer, dtype in layers)


def fold_upsampling(graph: Graph) -> Graph:
    """The added weights count against a bound, so the layers with the fewest go first."""
    readers = graph.readers()
    sole_writers = {step.result: step for step in graph.steps if len(readers[step.result]) == 1}
    found = [(step, new) for step in graph.steps if (new := _folded(step, sole_writers))]
    room = own_weight_bytes(graph) + _SPARE_BYTES - _derived_bytes(list(graph.steps))
    chosen = {}
    for step, new in sorted(found, key=lambda pair: _derived_bytes(pair[1])):
        if (growth := _derived_bytes(new) - _derived_bytes([step])) <= room:
            chosen[step.result], room = new, room - growth
    steps = (new for step in graph.steps for new in chosen.get(step.result, [step]))
    return Graph(tuple(steps), ()).leading_to(graph.outputs)
