"""What is invalid or unsupported in a node, whatever the size of the model's input.

A node must suit ONNX's schema for the model's opset. If it computes on the input, it must also suit
the signature of its reader in `operators`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args, get_origin

import numpy as np

from convws._network.building.recording import Symbol
from convws._network.onnx import standard
from convws._network.onnx.folding import FOLDABLE
from convws._network.onnx.inlining import STANDARD_DOMAINS
from convws._network.onnx.reading import attributes_of
from convws._network.operators.onnx_nodes import NODES, Computed

if TYPE_CHECKING:
    from onnx import NodeProto

READ_ONLY_SHAPE = ("Shape", "Size")
_POSITIVE = ("blocksize", "dilations", "group", "kernel_shape", "num_groups", "strides")
signature = functools.cache(inspect.signature)


class Unknown(NamedTuple):
    """The result of a node that failed, or of one that follows it."""

    is_constant: bool


def is_constant(value: Any) -> bool:
    return value.is_constant if isinstance(value, Unknown) else not isinstance(value, Symbol)


def is_folded(node: NodeProto, inputs: Sequence[Any]) -> bool:
    return node.op_type in READ_ONLY_SHAPE or all(map(is_constant, inputs))


def objections(
    node: NodeProto, inputs: Sequence[Any], opset: int, read: Collection[str]
) -> list[str]:
    """`read` has the names that the model needs."""
    kind, folds = node.op_type, is_folded(node, inputs)
    if node.domain not in STANDARD_DOMAINS:
        return [f"the domain {node.domain}"]
    if kind == "If":
        return [] if is_constant(inputs[0]) else ["a condition that depends on the input's values"]
    if kind not in ((*FOLDABLE, *READ_ONLY_SHAPE) if folds else NODES):
        return ["this operation on constants alone" if kind in NODES else "this operation"]
    if not (schema := standard.schema(kind, opset)):
        return [f"this operation in opset {opset}"]
    found = list(_to_schema(node, inputs, schema))
    return found if found or folds else list(_to_function(node, inputs, read))


def _to_schema(node: NodeProto, inputs: Sequence[Any], schema: standard.Schema) -> Iterator[str]:
    known, values = schema.attributes, attributes_of(node)
    for each in node.attribute:
        if each.name not in known:
            yield f"attribute {each.name}"
        elif each.type != (wanted := known[each.name][0]):
            yield f"attribute {each.name} that is not of type {each.AttributeType.Name(wanted)}"
        elif each.name in _POSITIVE and np.min(values[each.name], initial=1) < 1:
            yield f"attribute {each.name}={values[each.name]}"
    required = (name for name, (_, is_required) in known.items() if is_required)
    yield from (f"no attribute {name}" for name in required if name not in values)
    if not schema.input_counts[0] <= len(inputs) <= schema.input_counts[1]:
        yield f"{len(inputs)} inputs"
    if not schema.output_counts[0] <= len(node.output) <= schema.output_counts[1]:
        yield f"{len(node.output)} outputs"
    for (name, is_optional, takes_floats), value in zip(schema.inputs, inputs):
        if value is None and not is_optional:
            yield f"no input {name}"
        elif isinstance(value, np.ndarray):  # widths may differ, since converters mix them
            is_fractional = value.dtype.kind == "f" and not takes_floats
            if is_fractional or value.dtype.kind in "Oc":
                yield f"input {name} of {value.dtype}"


def _to_function(node: NodeProto, inputs: Sequence[Any], read: Collection[str]) -> Iterator[str]:
    parameters = signature(NODES[node.op_type]).parameters
    for name, value in attributes_of(node).items():
        if name not in parameters:
            yield f"attribute {name}"
        elif get_origin(hint := parameters[name].annotation) is Literal:
            yield from [] if value in get_args(hint) else [f"attribute {name}={value!r}"]
    positional = (each for each in parameters.values() if each.kind is not each.KEYWORD_ONLY)
    for parameter, value in zip(positional, inputs):
        if (hint := parameter.annotation) is Computed:
            continue
        if not is_constant(value):
            yield f"input {parameter.name} that is not a constant"
        elif get_origin(hint) is Annotated and isinstance(value, np.ndarray):
            _, is_supported, objection = get_args(hint)
            yield from [] if is_supported(value) else [objection]
    if node.op_type == "BatchNormalization" and any(node.output[1:]):
        yield "training mode"  # before opset 14, only these outputs tell
    elif "outputs" not in parameters and any(name in read for name in node.output[1:]):
        yield "a second output"
