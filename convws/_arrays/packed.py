"""Arrays that store their values in a narrower type than their dtype, and whether values fit.

Their libraries silently wrap what does not fit. So values are tried on the library's own
encoding, in memory, and compared with what comes back.
"""

import functools
import io
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from convws._arrays.out_of_core import is_instance
from convws._core.arrays import Array
from convws._core.geometry import DType, Shape

_ROUNDINGS = 4  # roundings in scaling and offsetting a value, there and back


class Encoding(NamedTuple):
    description: str
    round_trip: Callable[[Array], Array]  # stores a 1-D array as one chunk, and reads it back
    step: float  # the distance between neighbouring stored values
    offset: float = 0
    eps: float = 0  # the eps of the narrowest float on the way, if that is not the array's dtype
    chunks: Shape = ()  # set if a value's encoding depends on the others in its chunk

    def misfits(self, values: Array) -> Array:
        """Return the values that would come back changed by more than rounding."""
        values = values.ravel()
        with np.errstate(all="ignore"):
            largest = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
            eps = max(self.eps, _eps(values.dtype))
            tolerance = self.step + _ROUNDINGS * eps * (largest + abs(self.offset))
            stored = self.round_trip(values)
            misfits: Array = values[~np.isclose(stored, values, 0, tolerance, equal_nan=True)]
        return misfits


def encoding_of(array: Any) -> Encoding | None:
    if is_instance(array, "netCDF4.Variable"):
        return _netcdf_encoding(array)
    if is_instance(array, "zarr.Array"):
        return _zarr_encoding(array)
    if is_instance(array, "h5py.Dataset"):
        return _hdf5_encoding(array)
    return None


def _eps(dtype: DType) -> float:
    return float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0


def _netcdf_encoding(variable: Any) -> Encoding | None:
    names = set(variable.ncattrs()) & {"scale_factor", "add_offset"}
    if not (names and variable.scale and variable.dtype.kind in "iu"):
        return None
    scale, offset = getattr(variable, "scale_factor", 1), getattr(variable, "add_offset", 0)
    return Encoding(
        f"{variable.dtype} with scale_factor {scale} and add_offset {offset}",
        functools.partial(_through_netcdf, variable),
        step=abs(float(scale)),
        offset=float(offset),
    )


def _through_netcdf(variable: Any, values: Array) -> Array:
    """A value that is packed to the fill value comes back as NaN."""
    attributes = {name: variable.getncattr(name) for name in variable.ncattrs()}
    fill = attributes.pop("_FillValue", False if "filling off" in repr(variable) else None)
    with sys.modules["netCDF4"].Dataset(uuid.uuid4().hex, "w", diskless=True) as file:
        file.createDimension("n", values.size)
        trial = file.createVariable("trial", variable.dtype.newbyteorder("="), "n", fill_value=fill)
        trial.setncatts(attributes)
        trial.set_auto_mask(variable.mask)
        trial[:] = values
        stored: Array = np.ma.filled(trial[:].astype(float), np.nan)
    return stored


def _hdf5_encoding(dataset: Any) -> Encoding | None:
    digits, is_float = dataset.scaleoffset, dataset.dtype.kind == "f"
    if digits is None or not (is_float or digits):  # for integers, 0 is as many bits as it takes
        return None
    return Encoding(
        f"{dataset.dtype} with scaleoffset={digits}",
        functools.partial(_through_hdf5, dataset),
        step=10.0**-digits if is_float else 0,
        chunks=dataset.chunks,
    )


def _through_hdf5(dataset: Any, values: Array) -> Array:
    if not np.isfinite(values).all():  # the filter changes these, or makes the chunk unreadable
        return np.nan_to_num(values, posinf=0, neginf=0)
    settings = {"scaleoffset": dataset.scaleoffset, "fillvalue": dataset.fillvalue}
    # With no chunk cache, every write and read goes through the filter.
    with sys.modules["h5py"].File(io.BytesIO(), "w", rdcc_nbytes=0) as file:
        trial = file.create_dataset("trial", data=values, chunks=values.shape, **settings)
        stored: Array = trial[:]
    return stored


def _zarr_encoding(array: Any) -> Encoding | None:
    codecs, is_narrowed = [], False
    unit, step, offset, eps = 1.0, 0.0, 0.0, 0.0  # `unit` is what 1 stands for after the filters
    for codec in (*(array.filters or ()), *getattr(array, "compressors", ())):  # as in Zarr 2 too
        if hasattr(codec, "codec_config"):  # format 3 wraps the codecs of format 2
            codec = sys.modules["numcodecs"].get_codec(codec.codec_config)
        kind = getattr(codec, "codec_id", None)
        if kind == "astype":
            given, stored = codec.decode_dtype, codec.encode_dtype
        elif kind in ("fixedscaleoffset", "quantize", "delta"):
            given, stored = codec.dtype, codec.astype
        else:
            continue
        if kind == "delta" and stored.kind == "f":
            continue  # its roundings add up, which no tolerance would allow
        if kind == "fixedscaleoffset":
            offset, unit = offset + unit * abs(codec.offset), unit / abs(codec.scale)
            step, is_narrowed = step + unit, True
        elif kind == "quantize":
            step += unit * 10.0**-codec.digits
        elif given.kind == "f" and stored.kind != "f":
            step += unit
        if stored.kind == "f":
            step += unit * float(np.finfo(stored).smallest_subnormal)
        is_narrowed |= not np.can_cast(given, stored)
        eps = max(eps, _eps(stored))
        codecs.append(codec)
    if not is_narrowed:
        return None
    chunks = array.chunks if any(codec.codec_id == "delta" for codec in codecs) else ()
    round_trip = functools.partial(_through_codecs, codecs, array.dtype)
    return Encoding(" and ".join(map(repr, codecs)), round_trip, step, offset, eps, chunks)


def _through_codecs(codecs: list[Any], dtype: DType, values: Array) -> Array:
    values = values.astype(dtype)
    for codec in codecs:
        values = codec.encode(values)
    for codec in reversed(codecs):
        values = codec.decode(values)
    return values
