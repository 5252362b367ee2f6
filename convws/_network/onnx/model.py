"""An ONNX graph as a function of its input, which lists every node that it cannot run."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

import numpy as np
import onnx
from onnx import helper

from convws._args.operands import Array
from convws._core.geometry import DType
from convws._network.onnx import reading
from convws._network.onnx.folding import FOLDABLE, Folder
from convws._network.onnx.nodes import MOVES, NODES, Tensor
from convws._network.recording import Symbol, UnsupportedError

_FIRST_OPSET = 7  # older ones broadcast by rules of their own
# The parameters of a node's function that are not in the file.
_CONTEXT = ("opset", "outputs", "dtypes")
_signature = functools.cache(inspect.signature)


class _Unknown:
    """The result of a node that failed, or of one that follows it."""

    def __init__(self, is_constant: bool) -> None:
        self.is_constant = is_constant


def _is_constant(value: Any) -> bool:
    return value.is_constant if isinstance(value, _Unknown) else not isinstance(value, Symbol)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def _objections(node: onnx.NodeProto, inputs: Sequence[Any]) -> Iterator[str]:
    """Yield each attribute or input of a node that its function's signature does not allow."""
    parameters = dict(_signature(NODES[node.op_type]).parameters)
    for name, value in _attributes(node).items():
        if name not in parameters or name in _CONTEXT:
            yield f"attribute {name}"
        elif get_origin(hint := parameters[name].annotation) is Literal and value not in get_args(
            hint
        ):
            yield f"attribute {name}={value!r}"
    positional = (each for each in parameters.values() if each.kind is not each.KEYWORD_ONLY)
    for parameter, value in zip(positional, inputs):
        if parameter.annotation is not Tensor and not _is_constant(value):
            yield f"input {parameter.name} that is not a constant"


class OnnxModel:
    def __init__(self, source: Any) -> None:
        self._contents = skeleton, constants = reading.read(source)
        self._graph = graph = skeleton.graph
        self._opset = max(
            o.version for o in skeleton.opset_import if o.domain in reading.STANDARD_DOMAINS
        )
        self._read = {name for node in graph.node for name in node.input}
        self._read.update(output.name for output in graph.output)
        if self._opset < _FIRST_OPSET:
            raise UnsupportedError(f"the model's opset is {self._opset}; convert it to 9 or later")
        if len(graph.input) != 1:
            names = [each.name for each in graph.input]
            kinds = sorted({node.op_type for node in graph.node} - {*NODES, *FOLDABLE, "Shape"})
            others = f"; nor are these nodes supported: {', '.join(kinds)}" * bool(kinds)
            raise UnsupportedError(f"a network has one input, but the model has {names}{others}")
        self._input = graph.input[0].type.tensor_type
        floats = {
            onnx.TensorProto.FLOAT16: "f2",
            onnx.TensorProto.FLOAT: "f4",
            onnx.TensorProto.DOUBLE: "f8",
        }
        self._is_float = self._input.elem_type in floats
        self.dtype = np.dtype(floats.get(self._input.elem_type, "f4"))
        self._sizes = tuple(d.dim_value if d.dim_value > 0 else None for d in self._input.shape.dim)
        self.batch = self._sizes[0] if self._sizes else None
        self.constants: dict[str, Array] = dict(constants)  # and those folded from them alone
        self._constant_bytes = sum(array.nbytes for array in constants.values())

    def check_sizes(self, given: tuple[int | None, ...] | None) -> tuple[int | None, ...]:
        if not (given or self._sizes):
            raise ValueError("the model does not give the shape of its input; pass input_shape")
        if given and self._sizes and len(given) != len(self._sizes):
            raise ValueError(
                f"input_shape must have the model's {len(self._sizes)} axes, got {given}"
            )
        return given or self._sizes

    def to_bytes(self) -> bytes:
        return reading.write(self._contents)

    def __call__(self, x: Symbol) -> Any:
        values: dict[str, Any] = {"": None, **self.constants, self._graph.input[0].name: x}
        integers = set() if self._is_float else {self._graph.input[0].name}
        folder, failures = Folder(self._opset, self._constant_bytes), []
        for node in self._graph.node:
            if all(name in self.constants for name in node.output):
                continue
            inputs = [values[name] for name in node.input]
            try:
                if integers.intersection(node.input) and node.op_type not in ("Cast", "Shape"):
                    if node.op_type not in MOVES:
                        raise UnsupportedError("it computes on the integer input, before any Cast")
                    integers.update(node.output)
                results = self._run(node, inputs, folder, x.dtype)
            except Exception as error:  # whatever a damaged node causes, it is named
                failures.append((f"{node.op_type} {node.name or node.output[0]!r}: {error}", error))
                results = [_Unknown(all(map(_is_constant, inputs)))] * len(node.output)
            values.update(zip(filter(None, node.output), results))
            if all(name in self.constants for name in filter(None, node.input)):
                self.constants |= {
                    n: r for n, r in zip(node.output, results) if isinstance(r, np.ndarray)
                }

        if refused := [text for text, error in failures if isinstance(error, UnsupportedError)]:
            raise UnsupportedError(
                "\n  ".join(["the model has nodes that are not supported:", *refused])
            )
        if failures:
            text, cause = failures[0]
            raise ValueError(
                f"the model cannot run on an input of shape {x.shape}: {text}"
            ) from cause
        outputs = [values[output.name] for output in self._graph.output]
        for output, value in zip(self._graph.output, outputs):
            if _is_constant(value) or output.name in integers:
                raise UnsupportedError(
                    f"output {output.name!r} is not floats that depend on the input"
                )
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _run(
        self, node: onnx.NodeProto, inputs: list[Any], folder: Folder, dtype: DType
    ) -> list[Any]:
        kind, is_known = node.op_type, not any(isinstance(value, _Unknown) for value in inputs)
        is_constant = kind == "Shape" or all(map(_is_constant, inputs))
        if node.domain not in reading.STANDARD_DOMAINS:
            raise UnsupportedError(f"the domain {node.domain}")
        if kind not in ((*FOLDABLE, "Identity", "Shape") if is_constant else NODES):
            raise UnsupportedError("this operation" + " on constants alone" * (kind in NODES))
        if not is_constant and (objections := list(_objections(node, inputs))):
            raise UnsupportedError(", ".join(objections))
        if not is_known:
            return [_Unknown(is_constant)] * len(node.output)
        attributes = _attributes(node)
        if kind == "Shape":
            return [
                np.array(inputs[0].shape[attributes.get("start") : attributes.get("end")], np.int64)
            ]
        if is_constant and kind != "Identity":
            return folder.fold(
                node, {name: value for name, value in zip(node.input, inputs) if name}
            )

        context = dict(zip(_CONTEXT, (self._opset, len(node.output), {self.dtype: dtype})))
        attributes |= {
            name: context[name] for name in _CONTEXT if name in _signature(NODES[kind]).parameters
        }
        results = NODES[kind](*inputs, **attributes)
        results = results if isinstance(results, list) else [results]
        if unmade := self._read.intersection(filter(None, node.output[len(results) :])):
            raise UnsupportedError(f"output {', '.join(sorted(unmade))}")
        return results
