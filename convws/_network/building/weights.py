"""A layer's weights, and their scaled and packed forms, which plans and networks share."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convws._core.arrays import Array, address, aligned_bytes, describe
from convws._core.loading import shielded
from convws._cpu.jit.compiler import Kernel
from convws._cpu.program import Program, pack_weights
from convws._cpu.schedule import Packing


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's weights and bias.

    A scale is applied only as they are packed, so that folding one in copies nothing.
    """

    w: Array
    bias: Array | None = None
    scale: Array | None = None  # one for each output channel, in the compute dtype
    is_borrowed: bool = False  # the caller's own, which are read anew on every call

    def scale_by_group(self, transposed: bool, groups: int) -> Array | None:
        """Return the scale, shaped to multiply `w` with its first axis split into the groups."""
        if self.scale is None:
            return None
        channels = (1, -1) if transposed else (-1, 1)
        return self.scale.reshape(groups, *channels, *[1] * (self.w.ndim - 2))


class PackedForm:
    """Memory for `w`, times a scale, packed. It is filled when a plan first runs."""

    def __init__(self, w: Array, scale: Array | None, packing: Packing | None) -> None:
        self._w, self._scale, self._packing, self._is_filled = w, scale, packing, False
        scaled_bytes = 0 if scale is None else w.size * scale.itemsize
        self.memory = aligned_bytes(packing.buffer.nbytes if packing else scaled_bytes)

    def kernels(self) -> list[Kernel]:
        """Return those that `fill` has yet to run."""
        if self._is_filled or not self._packing:
            return []
        return Program(self._packing.schedule).kernels()

    def fill(self) -> None:
        if not self._is_filled:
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


class FormChoices(NamedTuple):
    """What all the tiles of a layer share: one packed form, and a limit on its bytes."""

    kept: dict[Weights, str]
    limits: dict[Weights, int]
    algorithms: dict[Weights, tuple[str, Hashable]]  # with the choices of their packings


_forms: weakref.WeakValueDictionary[Hashable, PackedForm] = weakref.WeakValueDictionary()


def shared_form(w: Array, scale: Array | None, packing: Packing | None) -> PackedForm:
    """Return the form that some plan holds, or a new one.

    The key covers each of the three arguments whole, and a form is made from nothing else. It keeps
    `w` alive, so the address cannot come to mean another array.
    """
    scale_key = None if scale is None else (describe(scale), scale.tobytes())
    key = address(w), describe(w), scale_key, packing and packing.form
    return _forms.get(key) or _forms.setdefault(key, PackedForm(w, scale, packing))
