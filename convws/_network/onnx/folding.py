"""Computing nodes from constants with the `onnx` package's evaluator, within an allowance."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from convws._core.arrays import Array
from convws._core.loading import LateModule, load
from convws._core.plan import MIB, format_bytes
from convws._network.building.recording import UnsupportedError
from convws._network.onnx.reading import attributes_of
from convws._network.onnx.standard import as_message
from convws._network.operators.onnx_nodes import INTEGERS, NODES

if TYPE_CHECKING:
    import onnx
    from onnx import helper, numpy_helper
else:
    onnx, helper, numpy_helper = map(LateModule, ("onnx", "onnx.helper", "onnx.numpy_helper"))

# The evaluator misreads some opsets of these. Ours need no kernel, and are exact on any dtype.
MOVING = ("Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
# Each takes a time that follows its operands' size. Only the second kind can make them much larger.
_BOUNDED = """Abs Cast CastLike Ceil Clip DequantizeLinear Erf Exp Floor Log Neg Not Reciprocal
    Cos Sin Softplus ReduceL1 ReduceSumSquare IsNaN
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Round ScatterND Sigmoid Sign
    Sqrt Tanh"""
_GROWING = """Add And Concat ConstantOfShape Div Equal Expand Gather Greater GreaterOrEqual Less
    LessOrEqual Max Min Mod Mul Or Pad Pow Range Sub Sum Tile Where Xor GatherND"""
FOLDABLE = dict.fromkeys([*MOVING, *_BOUNDED.split()], False)
FOLDABLE |= dict.fromkeys(_GROWING.split(), True)
_LEAST_ALLOWANCE, _GROWTH = 256 * MIB, 8  # in bytes read and written; times the file's constants
_LEAST_MAP_BYTES = 2 * MIB
_MOST_SHAPE_ITEMS = 256  # a larger input is data, which no shape depends on
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}


def _fold_sizes(node: onnx.NodeProto, operands: Sequence[Any]) -> Any:
    """Return None unless it is arithmetic on shapes, which is too common to import `onnx` for."""
    for x in operands:
        if x is None or x.dtype != np.int64 or x.ndim > 1 or x.size > _MOST_SHAPE_ITEMS:
            return None
    kind, attributes = node.op_type, attributes_of(node)
    if kind == "Concat":
        return np.concatenate(operands, attributes["axis"])
    if kind == "Gather" and operands[0].ndim:
        return np.take(operands[0], operands[1], attributes.get("axis", 0))
    if kind == "Cast" and attributes["to"] in INTEGERS:
        return operands[0].astype(INTEGERS[attributes["to"]])
    if kind == "Div" and operands[0].min(initial=0) >= 0 and operands[1].min(initial=1) > 0:
        return operands[0] // operands[1]
    return _ARITHMETIC[kind](*operands) if kind in _ARITHMETIC else None


class Folder:
    def __init__(self, opset: int, constant_bytes: int) -> None:
        self._opset, self._left = opset, _LEAST_ALLOWANCE + _GROWTH * constant_bytes

    def is_map(self, node: onnx.NodeProto, operands: Sequence[Any]) -> bool:
        """Whether a result is so large that it is better computed in tiles, as the input's are."""
        inputs = {name: value for name, value in zip(node.input, operands) if name}
        is_growing = FOLDABLE[node.op_type] and node.op_type in (*NODES, "ConstantOfShape")
        # Shapes are small, and only these can make much of little.
        may_be = sum(value.size for value in inputs.values()) > _MOST_SHAPE_ITEMS
        may_be |= node.op_type in ("ConstantOfShape", "Expand", "Tile")
        return is_growing and may_be and self._result_bytes(node, inputs) > _LEAST_MAP_BYTES

    def fold(self, node: onnx.NodeProto, operands: Sequence[Any]) -> list[Array]:
        if node.op_type == "Identity":  # which exporters write for each use of a shared weight
            return list(operands)
        inputs = {name: value for name, value in zip(node.input, operands) if name}
        if (sizes := _fold_sizes(node, operands)) is not None:
            return [np.asarray(sizes)]
        cost = sum(inputs[name].nbytes for name in filter(None, node.input))
        cost += self._result_bytes(node, inputs) if FOLDABLE[node.op_type] else 0
        if cost > self._left:
            raise UnsupportedError(
                f"folding its {format_bytes(cost)} of constants would take too much memory"
            )
        self._left -= cost
        if node.op_type == "Split":
            return list(NODES["Split"](*operands, **attributes_of(node), outputs=len(node.output)))
        if node.op_type in MOVING:
            return [NODES[node.op_type](*operands, **attributes_of(node))]
        # The evaluator has only the later versions of this one, which extend the earlier.
        opset = max(self._opset, 19) if node.op_type == "DequantizeLinear" else self._opset
        ends = (
            [helper.make_empty_tensor_value_info(n) for n in names]
            for names in (inputs, node.output)
        )
        graph = helper.make_graph([as_message(onnx.NodeProto, node)], "constants", *ends)  # type: ignore[arg-type]
        evaluator = load("onnx.reference").ReferenceEvaluator(graph, opsets={"": opset})
        with np.errstate(all="ignore"):
            return list(map(np.asarray, evaluator.run(None, dict(inputs))))

    def _result_bytes(self, node: onnx.NodeProto, inputs: Mapping[str, Array]) -> int:
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in inputs.items()
        }
        data = {
            n: numpy_helper.from_array(a, n)
            for n, a in inputs.items()
            if a.size <= _MOST_SHAPE_ITEMS
        }
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        opsets = [helper.make_opsetid("", self._opset)]
        (found,) = onnx.shape_inference.infer_node_outputs(
            schema, as_message(onnx.NodeProto, node), types, data, opset_imports=opsets
        ).values()
        result = found.tensor_type
        if not result.HasField("shape") or not all(
            d.HasField("dim_value") for d in result.shape.dim
        ):
            raise UnsupportedError("the size of its constant result cannot be known in advance")
        size = helper.tensor_dtype_to_np_dtype(result.elem_type).itemsize
        return int(size * math.prod(abs(d.dim_value) for d in result.shape.dim))
