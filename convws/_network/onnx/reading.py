"""Reading an ONNX model into its nodes and its constants."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import external_data_helper, helper, inliner, numpy_helper

from convws._args.operands import Array

STANDARD_DOMAINS = ("", "ai.onnx")
_MOST_NODES = 100_000  # once functions are inlined


class Contents(NamedTuple):
    skeleton: onnx.ModelProto  # with no constant in it, and no node that the outputs do not need
    constants: dict[str, Array]


def read(source: Any) -> Contents:
    folder = None
    if isinstance(source, (str, os.PathLike)):
        folder, source = Path(source).absolute().parent, Path(source).read_bytes()
    if not isinstance(source, (bytes, bytearray, memoryview, onnx.ModelProto)):
        raise TypeError(f"model must be a path, bytes or a ModelProto, got {type(source).__name__}")
    try:
        if not isinstance(source, onnx.ModelProto):
            source = onnx.ModelProto.FromString(bytes(source))
        return _take_apart(_inlined(source), folder)
    except Exception as error:  # protobuf, onnx and NumPy each have their own
        raise ValueError(f"model is not a valid ONNX model: {error}") from error


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    functions = {(function.domain, function.name): function for function in model.functions}

    @functools.cache
    def size(domain: str, name: str) -> int:
        nodes = functions[domain, name].node if (domain, name) in functions else ()
        return 1 + sum(size(node.domain, node.op_type) for node in nodes)

    if sum(size(node.domain, node.op_type) for node in model.graph.node) > _MOST_NODES:
        raise ValueError(f"it has more than {_MOST_NODES} nodes")
    return inliner.inline_local_functions(model) if functions else model


def _array(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    if external_data_helper.uses_external_data(tensor):
        location = external_data_helper.ExternalDataInfo(tensor).location
        if folder is None:
            raise ValueError(
                f"{tensor.name!r} is external data in {location!r}; pass the model's path"
            )
        if not (folder / location).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"the external data in {location!r} is outside the model's folder")
        tensor = onnx.TensorProto.FromString(tensor.SerializeToString())  # freed at once
    return np.asarray(numpy_helper.to_array(tensor, str(folder or "")))


def _constant(node: onnx.NodeProto, folder: Path | None) -> Array | None:
    if node.op_type != "Constant" or node.domain not in STANDARD_DOMAINS:
        return None
    (attribute,) = node.attribute
    if attribute.name == "value":
        return _array(attribute.t, folder)
    dtype = {"value_float": np.float32, "value_int": np.int64}.get(attribute.name.rstrip("s"))
    return None if dtype is None else np.array(helper.get_attribute_value(attribute), dtype)


def _take_apart(model: onnx.ModelProto, folder: Path | None) -> Contents:
    graph, constants, nodes = model.graph, {}, []
    if not graph.output or not any(each.domain in STANDARD_DOMAINS for each in model.opset_import):
        raise ValueError("it has no output, or names no opset")
    needed = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            needed.difference_update(node.output)
            needed.update(filter(None, node.input))
            if (value := _constant(node, folder)) is not None:
                constants[node.output[0]] = value
            else:
                nodes.append(node)
    constants |= {t.name: _array(t, folder) for t in graph.initializer if t.name in needed}
    given = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in given]
    if missing := needed - given - {each.name for each in inputs}:
        raise ValueError(f"it reads {sorted(missing)}, which nothing before defines")
    bare = helper.make_graph(nodes[::-1], graph.name, inputs, graph.output)
    skeleton = helper.make_model(
        bare, opset_imports=model.opset_import, ir_version=model.ir_version
    )
    return Contents(skeleton, constants)


def write(contents: Contents) -> bytes:
    model = onnx.ModelProto.FromString(contents.skeleton.SerializeToString())
    tensors = (numpy_helper.from_array(array, name) for name, array in contents.constants.items())
    model.graph.initializer.extend(tensors)
    return bytes(model.SerializeToString())
