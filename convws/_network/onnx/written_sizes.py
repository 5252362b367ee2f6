"""Finding the nodes that hold the size at which a file was exported.

An exporter that knows the input's size writes its consequences as plain numbers: a shape, the end
of a slice, a pool's kernel. At another size such a node may still run, and give something that the
model would not. So the graph is traced at the file's own size too, and each node is compared with
itself there. A number that looks as if it came from the size is taken to have.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convws._core.geometry import Shape
from convws._network.building.recording import Symbol
from convws._network.onnx.inlining import standard_opset
from convws._network.operators.joining import padding
from convws._network.operators.onnx_nodes import integers
from convws._network.operators.views import sliced

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_LEAST_DIVISOR = 16  # smaller factors are common in activations, and equal a size by chance


class NodeRun(NamedTuple):
    """A node that computes on the input, at one size."""

    operands: Sequence[Any]  # constants, or the `Shape` of a computed tensor
    attributes: Mapping[str, Any]
    shape: Shape  # its first computed input's
    result: Shape

    @classmethod
    def of(cls, inputs: Sequence[Any], attributes: Mapping[str, Any], result: Any) -> NodeRun:
        operands = [each.shape if isinstance(each, Symbol) else each for each in inputs]
        shape = next(each.shape for each in inputs if isinstance(each, Symbol))
        return cls(operands, attributes, shape, result.shape)

    def arguments(self, *names: str) -> list[Any]:
        """Return the inputs after the first, which are attributes in older opsets."""
        given = dict(zip(names, self.operands[1:]))
        return [given.get(name, self.attributes.get(name)) for name in names]


def _changed(before: Shape, after: Shape) -> list[int]:
    return [axis for axis, (old, new) in enumerate(zip(before, after)) if old != new]


def _keeps_margin(old: int, old_size: int, new: int, new_size: int) -> bool:
    """Whether a position is near one end of its axis, and equally near it at both sizes."""
    if 2 * old > old_size:
        old, new = old_size - old, new_size - new
    return old == new and 2 * old < old_size and old < max(old_size // 8, 3)


class WrittenSizes:
    """The nodes of a model at the file's `own_shape`, to compare with those at another."""

    def __init__(
        self,
        model: ModelProto,
        constants: Mapping[str, Any],
        own_shape: Shape,
        runs: Mapping[tuple[str, ...], NodeRun],
    ) -> None:
        """`runs` are keyed by the nodes' outputs."""
        self.own_shape, self._runs, self._opset = own_shape, runs, standard_opset(model)
        self._is_torch = model.producer_name == "pytorch"
        self._readers: dict[str, list[NodeProto]] = {}
        self._written = set(constants)  # and shapes that end in a constant
        for node in model.graph.node:
            for name in node.input:
                self._readers.setdefault(name, []).append(node)
            if node.op_type in ("Cast", "Concat") and self._written.issuperset(node.input[-1:]):
                self._written.update(node.output)

    def check(self, node: NodeProto, run: NodeRun, input_shape: Shape) -> None:
        own = self._runs.get(tuple(node.output))
        if own is None or len(own.shape) != len(run.shape):
            return
        if self._holds_size(node, own, run, input_shape):
            raise ValueError(
                f"it seems to hold sizes that follow from the file's own input of shape "
                f"{self.own_shape}, and may be wrong for {input_shape}; export the model with "
                "dynamic axes or at this size, or if the node suits any size, give the file's "
                "input symbolic sizes"
            )

    def _is_written(self, node: NodeProto, position: int) -> bool:
        return self._written.issuperset(node.input[position : position + 1])

    def _holds_size(self, node: NodeProto, own: NodeRun, run: NodeRun, input_shape: Shape) -> bool:
        changed = _changed(own.shape, run.shape)
        match node.op_type:
            case "Reshape":
                return _reshape(own, run)
            case "Slice":
                return self._slice(node, own, run, input_shape)
            case "Gather" if self._is_written(node, 1):
                axis, index = own.attributes.get("axis", 0), own.operands[1]
                old, new = own.shape[axis], run.shape[axis]
                keeps = (_keeps_margin(i % old, old, i % new, new) for i in integers(index))
                return old != new and not all(keeps)
            case "Expand" | "GatherND" | "ScatterND" if self._is_written(node, 1):
                return any(
                    own.result[a:][:1] == run.result[a:][:1] or node.op_type != "Expand"
                    for a in changed
                )
            case "Conv" | "MaxPool" | "AveragePool" if _is_out_of_phase(own, own, run):
                return True
            case "MaxPool" | "AveragePool":
                return any(self._is_adaptive(node, own, axis) for axis in changed if axis > 1)
            case "ConvTranspose":
                return bool(own.attributes.get("output_shape")) and own.shape[2:] != run.shape[2:]
            case "Resize" if integers(own.arguments("roi", "scales", "sizes")[2]):
                # Its input may be unchanged, as after a global pool, when its result should not be.
                is_fixed = self._is_written(node, 3) and input_shape[1:] != self.own_shape[1:]
                return is_fixed or (0 in changed and own.result[0] == run.result[0])
            case "Resize" | "Upsample":
                return any(self._scale_is_size(node, own, run, axis) for axis in changed)
            case "Pad" if self._is_written(node, 1):
                return self._pad(node, own, run)
            case "Add" | "Sub" | "Mul" | "Div" | "Sum" | "Mean" | "Max" | "Min":
                # A constant map would spread an axis that is now of one element to the file's size.
                is_spread = own.shape == own.result == run.result != run.shape
                return is_spread or (node.op_type in ("Mul", "Div") and _scales_by_size(own, run))
        return False

    def _slice(self, node: NodeProto, own: NodeRun, run: NodeRun, input_shape: Shape) -> bool:
        names = "starts", "ends", "axes", "steps"
        before, after = (sliced(each.shape, *each.arguments(*names)) for each in (own, run))
        for (axis, old), new in zip(before.items(), after.values()):
            old_size, new_size, offset = own.shape[axis], run.shape[axis], int(old.step < 0)
            # A causal layer trims as much as it padded, which restores the input's length.
            restores = (len(old), len(new)) in list(zip(self.own_shape, input_shape))
            if old_size == new_size or (restores and len(old) != len(new)):
                continue
            for position, first, second in ((1, old.start, new.start), (2, old.stop, new.stop)):
                is_phase = first == second and 0 <= first < old.step
                is_margin = _keeps_margin(first + offset, old_size, second + offset, new_size)
                if self._is_written(node, position) and not (is_phase or is_margin):
                    return True
        return False

    def _is_adaptive(self, node: NodeProto, own: NodeRun, axis: int) -> bool:
        """Global and adaptive pools are written as windows that cover the axis exactly."""
        windows, taps = own.result[axis], own.attributes["kernel_shape"][axis - 2]
        # Of torch's exporters, one gives every other pool a ceil_mode, and one keeps a traceback.
        is_marked = self._is_torch and self._opset >= 10 and "ceil_mode" not in own.attributes
        calls = (each.value.rpartition('File "')[2] for each in node.metadata_props)
        is_marked |= any(re.search("adaptive_(avg|max)_pool", call) for call in calls)
        is_few = windows == 1 or (taps > 2 and windows <= taps)
        return bool((is_marked or is_few) and windows * taps == own.shape[axis])

    def _scale_is_size(self, node: NodeProto, own: NodeRun, run: NodeRun, axis: int) -> bool:
        """Before opset 11 a size had to be written as a scale, which is seldom a simple ratio."""
        if not self._is_written(node, 1 if self._opset < 11 else 2):
            return own.result[axis] == run.result[axis]
        scale = own.arguments("scales")[0][axis] if self._opset < 11 else 1
        return not math.isclose(ratio := 2 * max(scale, 1 / scale), round(ratio), rel_tol=1e-6)

    def _pad(self, node: NodeProto, own: NodeRun, run: NodeRun) -> bool:
        """Padding up to a multiple is nothing, or is only at the end, or gives a round size."""
        pads, _, axes = own.arguments("pads", "value", "axes")
        sides, readers = (
            padding(pads, axes, len(own.shape)),
            self._readers.get(node.output[0]),
        )
        if readers and all(self._explains(reader, sides, own, run) for reader in readers):
            return False
        rounds_up = not any(map(any, sides)) or any(
            before == 0 < after or 0 < before + after < (size & -size)
            for (before, after), size in zip(sides[2:], own.result[2:])
        )
        sizes = zip(own.result[1:], run.result[1:])
        return rounds_up and any(new % max(old, 1) for old, new in sizes)

    def _explains(self, reader: NodeProto, sides: list[Shape], own: NodeRun, run: NodeRun) -> bool:
        """Whether padding is a window's own, or has a size that another tensor confirms."""
        if reader.op_type == "Concat":
            return len(set(reader.input)) > 1
        window = self._runs.get(tuple(reader.output))
        if reader.op_type not in ("Conv", "MaxPool", "AveragePool") or window is None:
            return False
        kernel = window.attributes.get("kernel_shape") or window.operands[1].shape[2:]
        dilations = window.attributes.get("dilations") or [1] * len(kernel)
        is_halo = all(sum(s) <= (k - 1) * d for s, k, d in zip(sides[2:], kernel, dilations))
        is_padded = any(window.attributes.get("pads", ()))
        return is_halo and not is_padded and not _is_out_of_phase(window, own, run, sides[2:])


def _is_out_of_phase(window: NodeRun, own: NodeRun, run: NodeRun, sides: Any = None) -> bool:
    """TensorFlow's "same" pads more at the end, by an amount that depends on the stride's phase."""
    sides = sides or padding(window.attributes.get("pads"), None, len(own.shape) - 2)
    axes = zip(sides, own.shape[2:], run.shape[2:], window.attributes.get("strides", ()))
    return any(
        before < after and (old - new) % stride for (before, after), old, new, stride in axes
    )


def _reshape(own: NodeRun, run: NodeRun) -> bool:
    """Every written size must come from an axis that has not changed."""
    first = int(own.shape[:1] == own.result[:1])  # past the batch, if that is kept
    if first and run.shape[:1] != run.result[:1]:
        return True
    given = integers(own.operands[1])[first:]
    if given != integers(run.operands[1])[first:]:
        return False
    before, after = own.shape[first:], own.result[first:]
    sources, targets = _changed(before, run.shape[first:]), _changed(after, run.result[first:])
    targets = targets or [axis for axis, size in enumerate(given) if size == -1]
    if not sources or not targets:
        return bool(sources)
    leading = math.prod(before[: sources[0]]), math.prod(after[: targets[0]])
    trailing = math.prod(before[sources[-1] + 1 :]), math.prod(after[targets[-1] + 1 :])
    return any(not written or unchanged % written for unchanged, written in (leading, trailing))


def _scales_by_size(own: NodeRun, run: NodeRun) -> bool:
    """Whether it multiplies or divides by a length or an area that has changed."""
    old, new = ([*each.shape[1:], math.prod(each.shape[2:])] for each in (own, run))
    sizes = [size for size, other in zip(old, new) if other != size >= _LEAST_DIVISOR]
    return any(
        math.isclose(factor.item(), size**power, rel_tol=1e-6)
        for factor, other in zip(own.operands, run.operands)
        if isinstance(factor, np.ndarray) and factor.size == 1 and np.array_equal(factor, other)
        for size in sizes
        for power in (1, -1)
    )
