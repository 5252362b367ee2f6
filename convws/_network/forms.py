"""The scaled and packed forms of weights, which plans and networks share."""

import weakref
from collections.abc import Hashable

import numpy as np

from convws._core.arrays import Array, address, aligned_bytes, describe
from convws._core.loading import shielded
from convws._cpu.program import pack_weights
from convws._cpu.schedule import Packing


class Form:
    """Memory for `w`, times a scale, packed. It is filled when a plan first runs."""

    def __init__(self, w: Array, scale: Array | None, packing: Packing | None) -> None:
        self._w, self._scale, self._packing, self._is_filled = w, scale, packing, False
        scaled_bytes = 0 if scale is None else w.size * scale.itemsize
        self.memory = aligned_bytes(packing.buffer.nbytes if packing else scaled_bytes)

    def fill(self) -> None:
        shielded(self._fill_once)

    def _fill_once(self) -> None:
        if self._is_filled:
            return
        w, scale = self._w, self._scale
        if scale is not None:
            w = np.empty(w.shape, scale.dtype) if self._packing else self.memory.view(scale.dtype)
            by_group = (len(scale), -1, *self._w.shape[1:])
            with np.errstate(all="ignore"):
                np.multiply(self._w.reshape(by_group), scale, out=w.reshape(by_group))
        if self._packing:
            pack_weights(self._packing, w, self.memory)
        self._is_filled = True


_forms: weakref.WeakValueDictionary[Hashable, Form] = weakref.WeakValueDictionary()


def shared_form(w: Array, scale: Array | None, packing: Packing | None) -> Form:
    """Return the form that some plan holds, or a new one.

    The key covers each of the three arguments whole, and a form is made from nothing else. It keeps
    `w` alive, so the address cannot come to mean another array.
    """
    scale_key = None if scale is None else (describe(scale), scale.tobytes())
    key = address(w), describe(w), scale_key, packing and packing.form
    return _forms.get(key) or _forms.setdefault(key, Form(w, scale, packing))
