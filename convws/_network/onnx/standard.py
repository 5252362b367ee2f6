"""ONNX's messages and the schemas of its operators.

Both come from the `onnx` package. Importing that can take longer than all the rest of loading and
running a model, so they are kept in the kernel cache.
"""

import importlib.util
import marshal
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pool, message_factory

from convws._core import disk
from convws._core.loading import load


class Schema(NamedTuple):
    since: int  # the opset
    attributes: dict[str, tuple[int, bool]]  # the type of each, and whether it is required
    inputs: list[tuple[str, bool, bool]]  # a name; whether it is optional; whether it takes floats
    input_counts: tuple[int, int]  # the least and the most
    output_counts: tuple[int, int]


def _schema_of(own: Any) -> Schema:
    optional = type(own).FormalParameterOption.Optional
    return Schema(
        own.since_version,
        {name: (int(each.type), each.required) for name, each in own.attributes.items()},
        [(x.name, x.option == optional, "float" in "".join(x.types)) for x in own.inputs],
        (own.min_input, own.max_input),
        (own.min_output, own.max_output),
    )


def _extract() -> bytes:
    onnx, schemas = load("onnx"), dict[str, list[Any]]()
    for each in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: -s.since_version):
        if not each.domain:
            schemas.setdefault(each.name, []).append(tuple(_schema_of(each)))
    return marshal.dumps((onnx.ModelProto.DESCRIPTOR.file.serialized_pb, schemas))


def _read() -> Any:
    if not (spec := importlib.util.find_spec("onnx")) or not spec.origin:
        raise ImportError("No module named 'onnx'")
    versions = sorted(path.name for path in Path(spec.origin).parents[1].glob("onnx*-info"))
    key = spec.origin, versions, marshal.version, Path(__file__).read_bytes()
    if not (entry := disk.read(key)):
        disk.write(key, entry := _extract())
    return marshal.loads(entry)


_messages, _schemas = _read()
_pool = descriptor_pool.DescriptorPool()
_pool.AddSerializedFile(_messages)
# They have the fields of the package's own, but are other classes: see `as_message`.
ModelProto, NodeProto, TensorProto = (
    message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"onnx.{name}Proto"))
    for name in ("Model", "Node", "Tensor")
)


def as_message(kind: Any, message: Any) -> Any:
    """Return a copy, of this class."""
    return kind.FromString(message.SerializeToString())


def schema(kind: str, opset: int) -> Schema | None:
    return next((Schema(*each) for each in _schemas.get(kind, ()) if each[0] <= opset), None)
