"""ONNX's tensors as arrays. The `onnx` package is imported only for those of a rare encoding."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from convws._core.arrays import Array
from convws._core.loading import load
from convws._network.onnx import standard
from convws._network.operators.onnx_nodes import FLOATS, INTEGERS

if TYPE_CHECKING:
    from onnx import TensorProto

_LISTS = {"f4": "float_data", "f8": "double_data", "i4": "int32_data", "i8": "int64_data"}


def to_array(tensor: "TensorProto", model_path: Path | None = None) -> Array:
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"{tensor.name!r} has the shape {tensor.dims}")
    name = (FLOATS | INTEGERS).get(tensor.data_type, "")
    raw = tensor.raw_data
    if tensor.data_location == tensor.EXTERNAL:
        dtype = name or load("onnx.helper").tensor_dtype_to_np_dtype(tensor.data_type)
        raw = _external_bytes(tensor, math.prod(tensor.dims) * np.dtype(dtype).itemsize, model_path)
    if name and raw:
        return np.frombuffer(raw, f"<{name}").astype(name, copy=False).reshape(tensor.dims)
    if name in _LISTS:
        return np.array(getattr(tensor, _LISTS[name]), name).reshape(tensor.dims)
    own = standard.as_message(load("onnx").TensorProto, tensor)
    own.ClearField("data_location")
    if raw:
        own.raw_data = raw
    return np.asarray(load("onnx.numpy_helper").to_array(own))


def _external_bytes(tensor: "TensorProto", most: int, model_path: Path | None) -> bytes:
    place = {each.key: each.value for each in tensor.external_data}
    location: str = place.get("location", "")
    if model_path is None:
        raise ValueError(f"{tensor.name!r} is external data in {location!r}; pass the model's path")
    folder = model_path.parent.resolve()
    path = (folder / location).resolve()
    # In a download cache such as Hugging Face's, both files are links into one other folder.
    if not (path.is_relative_to(folder) or path.parent == model_path.resolve().parent):
        raise ValueError(f"the external data in {location!r} is outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its external data should be in {path}, which is not a file")
    offset, length = (max(int(place.get(key) or 0), 0) for key in ("offset", "length"))
    if offset + min(length, most) > (size := path.stat().st_size):
        raise ValueError(f"{path} is cut short, in the external data of {tensor.name!r}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(min(length or most, most, size))
