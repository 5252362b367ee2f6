"""Reading an ONNX model into its nodes and its constants."""

import contextlib
import graphlib
import heapq
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convws._core.arrays import Array
from convws._core.loading import load
from convws._network.onnx import standard
from convws._network.onnx.inlining import STANDARD_DOMAINS, Inliner
from convws._network.onnx.tensors import to_array

if TYPE_CHECKING:
    import onnx

_MOST_BYTES = 2**31 - 1  # of a protobuf message
_MOST_SCANNED_FIELDS = 1000
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 6: "floats", 7: "ints", 8: "strings"}


class Contents(NamedTuple):
    skeleton: "onnx.ModelProto"  # with no constant, and no node that the outputs do not need
    constants: dict[str, Array]


def _value(attribute: "onnx.AttributeProto") -> Any:
    """Return None for a type that no supported node has."""
    value: Any = getattr(attribute, _ATTRIBUTE_FIELDS.get(attribute.type, ""), None)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return list(value) if isinstance(value, Sequence) else value


def attributes_of(node: "onnx.NodeProto") -> dict[str, Any]:
    return {each.name: _value(each) for each in node.attribute}


def read(source: Any) -> Contents:
    is_path = isinstance(source, (str, os.PathLike))
    is_message = getattr(getattr(source, "DESCRIPTOR", 0), "full_name", "") == "onnx.ModelProto"
    if not (is_path or is_message or isinstance(source, (bytes, bytearray, memoryview))):
        raise TypeError(f"model must be a path, bytes or a ModelProto, got {type(source).__name__}")
    path = Path(source).absolute() if is_path else None
    with open(source, "rb") if is_path else contextlib.nullcontext() as file:
        try:
            if not is_message:
                source = standard.ModelProto.FromString(_scanned(file) if file else bytes(source))
            return _take_apart(source, path)
        except Exception as error:  # protobuf, onnx and NumPy each have their own
            raise ValueError(f"model is not a valid ONNX model: {error}") from error


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = (file.read(1) or b"\x80")[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("it is cut short, or is another kind of file")


def _scanned(file: IO[bytes]) -> bytes:
    """Step over the outermost fields first, so that another kind of file is never read whole."""
    if not (size := os.fstat(file.fileno()).st_size):  # a pipe
        return file.read()
    if size > _MOST_BYTES:
        raise ValueError("it has 2 GiB or more; weights of that size must be external data")
    for _ in range(_MOST_SCANNED_FIELDS):
        if file.tell() == size:
            break
        (field, wire_type), value = divmod(_varint(file), 8), _varint(file)
        end = file.tell() + (value if wire_type == 2 else 0)
        if field == 0 or wire_type not in (0, 2) or end > size:  # integers, and byte strings
            raise ValueError("it is cut short, or is another kind of file")
        file.seek(end)
    file.seek(0)
    return file.read()


def _constant(node: "onnx.NodeProto", path: Path | None) -> Array | None:
    if node.op_type != "Constant" or node.domain not in STANDARD_DOMAINS:
        return None
    (attribute,), (_,) = node.attribute, node.output
    if attribute.name == "value":
        return to_array(attribute.t, path)
    dtype = {"value_float": np.float32, "value_int": np.int64}.get(attribute.name.rstrip("s"))
    return None if dtype is None else np.array(_value(attribute), dtype)


def _in_running_order(
    nodes: Sequence["onnx.NodeProto"], outputs: Iterable[str]
) -> list["onnx.NodeProto"]:
    """Drop the nodes that the outputs do not need, and move only those that come too early."""
    writers = {name: i for i, node in enumerate(nodes) for name in filter(None, node.output)}
    earlier: dict[int, set[int]] = {}
    needed = [writers[name] for name in outputs if name in writers]
    while needed:
        if (i := needed.pop()) not in earlier:
            earlier[i] = {writers[name] for name in nodes[i].input if name in writers}
            needed += earlier[i]
    sorter, ordered = graphlib.TopologicalSorter(earlier), []
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for i in sorter.get_ready():
            heapq.heappush(ready, i)
        sorter.done(i := heapq.heappop(ready))
        ordered.append(nodes[i])
    return ordered


def _take_apart(model: "onnx.ModelProto", path: Path | None) -> Contents:
    graph, inliner, constants, nodes = model.graph, Inliner(model), {}, []
    if not graph.output or not inliner.opset:
        raise ValueError("it has no output, or names no opset")
    given = {tensor.name: tensor for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in given]
    written = (name for node in inliner.nodes for name in node.output if name)
    defined = Counter([*given, *(each.name for each in inputs), *written])
    if twice := [name for name, count in defined.items() if count > 1]:
        raise ValueError(f"it defines {twice[0]!r} twice")
    needed = {output.name for output in graph.output}
    for node in _in_running_order(inliner.nodes, needed):
        needed.update(filter(None, node.input))
        if (value := _constant(node, path)) is not None:
            constants[node.output[0]] = value
        else:
            nodes.append(node)
    if missing := needed - defined.keys():
        raise ValueError(f"it reads {sorted(missing)}, which no node or dense initializer defines")
    constants |= {name: to_array(each, path) for name, each in given.items() if name in needed}
    skeleton = type(model)(ir_version=model.ir_version, producer_name=model.producer_name)
    skeleton.opset_import.add(domain="", version=inliner.opset)
    skeleton.graph.name = graph.name
    skeleton.graph.input.extend(inputs)
    skeleton.graph.output.extend(graph.output)
    for node in nodes:
        skeleton.graph.node.add().MergeFromString(node.SerializeToString())
    return Contents(skeleton, constants)


def write(contents: Contents) -> bytes:
    model = standard.as_message(load("onnx").ModelProto, contents.skeleton)
    from_array = load("onnx.numpy_helper").from_array
    model.graph.initializer.extend(from_array(a, name) for name, a in contents.constants.items())
    return bytes(model.SerializeToString())
