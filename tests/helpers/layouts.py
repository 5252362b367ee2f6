"""Ways to lay the same values out in memory. Each takes an array and returns an equal one."""

import numpy as np


def reversed_axes(array):
    return np.flip(np.flip(array).copy())


def stepped(array):
    # NaN in the gaps shows up in the result if one of them is read.
    view = np.full([2 * size for size in array.shape], np.nan, array.dtype)
    view = view[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


def unaligned(array):
    view = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def record_field(array):
    records = np.zeros(array.shape, [("tag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


WRITABLE_LAYOUTS = {
    "reversed": reversed_axes,
    "stepped": stepped,
    "fortran": np.asfortranarray,
    "unaligned": unaligned,
    "record-field": record_field,
}
LAYOUTS = WRITABLE_LAYOUTS | {"byte-swapped": byte_swapped, "read-only": read_only}
