"""Rewriting a graph into fewer steps, and choosing how each tensor lies in memory."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convws._args.dtypes import compute_bias, compute_dtype
from convws._core.arrays import Array
from convws._core.chain import MOST_VALUES, Instruction
from convws._core.geometry import DType, Epilogue
from convws._cpu import machine
from convws._cpu.micro.epilogue import FUSED
from convws._network.building.graph import Graph, Step, Tensor
from convws._network.building.upsampling import fold_upsampling
from convws._network.operators.elementwise import Elementwise
from convws._network.operators.layers import Convolve
from convws._network.operators.resizing import Resample
from convws._network.operators.views import Reshape, is_view

_FEW_CHANNELS = 8  # with fewer, or too few to fill a vector, vectors go along the positions
_MOST_SHIFT = 4  # times the scale; a larger one, folded into a bias, would cancel digits
_ROUNDINGS = ("floor", "rint", "trunc")
_ANY = 0.0, 0.0  # the constants of a function that takes none


def simplify(graph: Graph) -> Graph:
    for rewrite in (
        _separate_outputs,
        _invert_divisors,
        _recognise_activations,
        _fuse,
        _fold_input_scales,
        fold_upsampling,
    ):
        graph = rewrite(graph.leading_to(graph.outputs))
    _choose_layouts(graph)
    numbers = iter(range(len(graph.steps)))
    steps = (
        step if is_view(step, graph.outputs) else step._replace(number=next(numbers))
        for step in graph.steps
    )
    return replace(graph, steps=tuple(steps))


def _separate_outputs(graph: Graph) -> Graph:
    """Add a copy for each output that needs a tensor of its own.

    An output may lie in any layout and dtype, so one step writes it and none reads it.
    """
    readers, counts = graph.readers(), Counter(graph.outputs)
    writers = {step.result: step.operation for step in graph.steps}
    steps, outputs = list(graph.steps), []
    for tensor in graph.outputs:
        is_written = tensor in writers and not isinstance(writers[tensor], Reshape)
        wraps = tensor.dtype.kind in "iu" and isinstance(writers.get(tensor), Elementwise)
        if readers[tensor] or counts[tensor] > 1 or wraps or not is_written:
            steps.append(Step(Elementwise(), (tensor,), Tensor(tensor.shape, tensor.dtype)))
            tensor = steps[-1].result
        outputs.append(tensor)
    return Graph(tuple(steps), tuple(outputs))


def _invert_divisors(graph: Graph) -> Graph:
    """Multiply instead of dividing, unless a rounding or a comparison could show the last bit."""
    exact, steps = set[Tensor](), []
    for step in reversed(graph.steps):
        chain = step.operation.instructions if isinstance(step.operation, Elementwise) else ()
        jumps = step.result.dtype.kind != "f" or any(each.function in _ROUNDINGS for each in chain)
        if (jumps or step.result in exact) and not isinstance(step.operation, Convolve):
            exact.update(step.inputs)
        elif chain and chain[0].function == "divide_by" and 1e-30 < abs(chain[0].first) < 1e30:
            product = Instruction("affine", (0,), 1 / chain[0].first, -0.0)
            step = step._replace(operation=Elementwise((product,)))
        steps.append(step)
    return Graph(tuple(reversed(steps)), graph.outputs)


def _lone_instruction(step: Step) -> Instruction | None:
    chain = step.operation.instructions if isinstance(step.operation, Elementwise) else ()
    is_alike = step.result.dtype.kind == "f" and all(
        t.dtype == step.result.dtype for t in step.inputs
    )
    return chain[0] if len(chain) == 1 and is_alike else None


class _Term(NamedTuple):
    """`scale` times some functions of one tensor, each a name and two constants."""

    root: Tensor
    scale: float
    factors: tuple[tuple[str, float, float], ...]


def _next_term(instruction: Instruction, terms: list[_Term]) -> _Term | None:
    """Follow the arithmetic in which exporters spell activations out."""
    (function, _, first, second), (root, scale, factors) = instruction, terms[0]
    if function == "multiply" and terms[1].root is root:
        return _Term(root, scale * terms[1].scale, tuple(sorted(factors + terms[1].factors)))
    if function == "affine" and second == 0:
        return _Term(root, scale * first, factors)
    if len(factors) > 1:
        return None
    ((inner, slope, offset),) = factors
    if inner == "erf" and function == "affine" and math.isclose(scale * first, second):
        is_normal = math.isclose(slope, math.sqrt(0.5), rel_tol=2e-7)
        return _Term(root, 2 * second, (("normal", *_ANY),)) if is_normal else None
    if inner != "affine":
        return None
    slope, offset = scale * slope, scale * offset
    if function == "affine":
        return _Term(root, 1.0, (("affine", first * slope, first * offset + second),))
    if function == "clip" and first == 0 < second < math.inf and offset:
        return _Term(root, second, (("hardsigmoid", slope / second, offset / second),))
    if function == "hardsigmoid":
        return _Term(root, 1.0, (("hardsigmoid", first * slope, first * offset + second),))
    if (function == "erf" or (function == "sigmoid" and slope == 1)) and not offset:
        return _Term(root, 1.0, ((function, slope, 0.0),))
    return None


def _recognise_activations(graph: Graph) -> Graph:
    gated = {"hardsigmoid": "hardswish", "sigmoid": "silu", "normal": "gelu"}
    itself = ("affine", 1.0, 0.0)
    terms: dict[Tensor, _Term] = {}
    readers = graph.readers()
    steps = []
    for step in graph.steps:
        if instruction := _lone_instruction(step):
            own = [_Term(tensor, 1.0, (itself,)) for tensor in step.inputs]
            known = [terms.get(term.root, term) for term in own]
            tries = [known, [own[0], *known[1:]], [*known[:-1], own[-1]]]
            if term := next(filter(None, (_next_term(instruction, each) for each in tries)), None):
                if len(readers[step.result]) == 1:  # or it may be the root of another
                    terms[step.result] = term
                (name, *constants), is_gated = term.factors[-1], term.factors[:-1] == (itself,)
                is_alone = len(term.factors) == 1 and name == "hardsigmoid"
                function = gated.get(name) if is_gated else name if is_alone else None
                if function and math.isclose(term.scale, 1, rel_tol=2e-7):
                    chain = (Instruction(function, (0,), *constants),)
                    step = Step(Elementwise(chain), (term.root,), step.result)
        steps.append(step)
    return replace(graph, steps=tuple(steps))


def _fuse(graph: Graph) -> Graph:
    """Fold each elementwise step into the layer before it; or else join it to another's chain."""
    for join in (_into_layer, into_chain):
        readers = Counter(t for step in graph.steps for t in set(step.inputs))
        writers: dict[Tensor, Step] = {}
        for step in graph.steps:
            while isinstance(step.operation, Elementwise):
                shape = step.result.shape, step.result.dtype
                sole = (t for t in reversed(step.inputs) if readers[t] == 1 and t in writers)
                earlier = [writers[t] for t in sole if (t.shape, t.dtype) == shape]
                joins = ((before, join(before, step)) for before in earlier)
                before, joined = next((pair for pair in joins if pair[1]), (step, None))
                if joined is None:
                    break
                readers.subtract(set(before.inputs) & set(step.inputs))
                del writers[before.result]
                step = joined
            writers[step.result] = step
        graph = replace(graph, steps=tuple(writers.values()))
    return graph


def _by_channel(tensor: Tensor, result: Tensor) -> Array | None:
    """Return a constant's item for each channel, if it varies along no other axis."""
    shape = (1,) * (len(result.shape) - len(tensor.shape)) + tensor.shape
    if tensor.constant is None or math.prod(shape) != shape[1]:
        return None
    return np.broadcast_to(tensor.constant.ravel().astype(float), result.shape[1:2])


def _as_line(step: Step, x: Tensor) -> tuple[Array | float, Array | float] | None:
    """Return the scale and the shift of each channel, if that is all that a step does to `x`."""
    assert isinstance(step.operation, Elementwise)
    ((function, _, first, second),) = step.operation.instructions
    if function == "affine":
        return first, second
    is_first = step.inputs[0] is x
    if len(step.inputs) < 2 or (c := _by_channel(step.inputs[1 if is_first else 0], x)) is None:
        return None
    with np.errstate(all="ignore"):
        lines: dict[str, tuple[Array | float, Array | float] | None] = {
            "add": (1.0, c),
            "subtract": (1.0, -c) if is_first else (-1.0, c),
            "multiply": (c, 0.0),
            "divide": (1 / c, 0.0) if is_first else None,
        }
    return lines.get(function)


def _into_layer(before: Step, step: Step) -> Step | None:
    layer, y = before.operation, before.result
    assert isinstance(step.operation, Elementwise)
    if not isinstance(layer, Convolve) or len(step.operation.instructions) != 1:
        return None
    ((function, _, first, second),) = step.operation.instructions
    epilogue, inputs, line = layer.epilogue, before.inputs, _as_line(step, y)
    other = next((t for t in step.inputs if t is not y), y) if function == "add" else y
    # A constant has one sample, however many the result has when it runs.
    is_residual = other is not y and other.constant is None
    if line and epilogue is None and not layer.weights.is_borrowed:
        weights, dtype = layer.weights, compute_dtype(y.dtype)
        scale, shift = (np.broadcast_to(each, y.shape[1:2]) for each in line)
        with np.errstate(all="ignore"):
            bias = (
                shift
                if weights.bias is None
                else shift + scale * compute_bias(weights.bias, y.dtype)
            )
            scale = scale if weights.scale is None else scale * weights.scale
        if not _is_moderate(bias) or not _stays_normal(weights.w, scale, dtype):
            return None
        kept = scale.astype(dtype) if (scale != 1).any() else None
        layer = replace(layer, weights=replace(weights, bias=bias.astype(dtype), scale=kept))
    elif is_residual and epilogue is None and (other.shape, other.dtype) == (y.shape, y.dtype):
        layer, inputs = replace(layer, epilogue=Epilogue(adds_residual=True)), (*inputs, other)
    elif function in FUSED and (epilogue is None or epilogue.activation == "identity"):
        layer = replace(layer, epilogue=Epilogue(function, first, second, len(inputs) > 1))
    else:
        return None
    step.result.name = y.name
    return Step(layer, inputs, step.result)


def _is_moderate(values: Array | float) -> bool:
    """Whether a sum can take these in without overflowing."""
    return bool((np.abs(values) < 1e12).all())


def _stays_normal(w: Array, scale: Array, dtype: DType) -> bool:
    """Whether weights can take in a scale with no overflow, and no underflow that loses digits."""
    if (scale == 1).all():
        return True
    if not _is_moderate(scale):
        return False
    info, sizes, factors = np.finfo(dtype), np.abs(w, dtype=dtype), np.abs(scale)
    least_weight = float(sizes.min(initial=1, where=sizes > 0))
    least_factor = float(factors.min(initial=math.inf, where=factors > 0))
    shrinks_too_far = least_factor < 1 and least_weight * least_factor < float(info.tiny)
    largest = float(sizes.max(initial=0)) * float(factors.max(initial=0))
    return largest < float(info.max) and not shrinks_too_far


def into_chain(before: Step, step: Step) -> Step | None:
    first, second = before.operation, step.operation
    if not isinstance(first, Elementwise) or not isinstance(second, Elementwise):
        return None
    if (
        str(first.dtype) != str(second.dtype) or step.result.dtype.kind in "iu"
    ):  # integers wrap when stored
        return None
    inputs = list(
        dict.fromkeys(t for t in (*before.inputs, *step.inputs) if t is not before.result)
    )
    chain: list[Instruction] = []
    numbers = {tensor: i for i, tensor in enumerate(inputs)}
    for operation, part in ((first, before), (second, step)):
        values = [numbers[tensor] for tensor in part.inputs]
        for each in operation.instructions:
            chain.append(each._replace(arguments=tuple(values[i] for i in each.arguments)))
            values.append(len(inputs) + len(chain) - 1)
        numbers[part.result] = values[-1]
    if len(inputs) + len(chain) > MOST_VALUES:
        return None
    return Step(Elementwise(tuple(chain), first.dtype), tuple(inputs), step.result)


def _fold_input_scales(graph: Graph) -> Graph:
    """Let a layer take in an `a * x + b` before it, unless it would then pad wrongly."""
    readers, writers = graph.readers(), {step.result: step for step in graph.steps}
    for step in graph.steps:
        layer, x = step.operation, step.inputs[0]
        if not isinstance(layer, Convolve) or len(readers[x]) > 1 or x in step.inputs[1:]:
            continue
        line, weights = x in writers and _lone_instruction(writers[x]), layer.weights
        if not line or line.function != "affine" or layer.transposed or weights.is_borrowed:
            continue
        pads_zeros = any(axis.mode == "zeros" and axis.is_padded for axis in layer.axes)
        most_shift = 0 if pads_zeros else _MOST_SHIFT * abs(line.first)
        dtype, w = compute_dtype(step.result.dtype), weights.w
        earlier = np.ones(len(w)) if weights.scale is None else weights.scale.astype(float)
        scale = line.first * earlier
        if abs(line.second) > most_shift or not _stays_normal(w, scale, dtype):
            continue
        bias = np.zeros(len(w)) if weights.bias is None else compute_bias(weights.bias, dtype)
        if line.second:
            bias = bias + line.second * earlier * w.sum(tuple(range(1, w.ndim)), float)
        if _is_moderate(bias):
            weights = replace(weights, bias=bias.astype(dtype), scale=scale.astype(dtype))
            inputs = (*writers.pop(x).inputs, *step.inputs[1:])
            writers[step.result] = Step(replace(layer, weights=weights), inputs, step.result)
    return replace(graph, steps=tuple(writers.values()))


def _choose_layouts(graph: Graph) -> None:
    """Keep the channels contiguous, on whichever axis they are, unless there are few of them."""
    channels: dict[Tensor, int | None] = {}
    for operation, inputs, result, _ in graph.steps:
        ranks = [len(tensor.shape) for tensor in (*inputs, result)]
        axis = operation.channel_axis([channels.get(tensor) for tensor in inputs], ranks)
        channels[result] = axis
        least = max(_FEW_CHANNELS, machine.current.lanes(compute_dtype(result.dtype)))
        result.inner_axis = -1 if axis is None or result.shape[axis] < least else axis

    # Resampling cannot transpose, so all that leads through it to an output is channels-first.
    planar, readers = set(graph.outputs), graph.readers()
    for step in reversed(graph.steps):
        is_resampled = step.result in planar and isinstance(step.operation, Resample)
        if is_resampled and len(readers[source := step.inputs[0]]) == 1:
            planar.add(source)
            source.inner_axis = -1
