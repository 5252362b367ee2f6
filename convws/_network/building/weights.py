"""A layer's weights, and their scaled and packed forms, which plans and networks share."""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convws._core.arrays import Array, address, aligned_bytes, describe
from convws._core.geometry import DType, Shape
from convws._core.loading import shielded
from convws._cpu.jit.compiler import Kernel
from convws._cpu.program import Program, pack_weights
from convws._cpu.schedule import Packing


class Part(NamedTuple):
    """Some of a layer's input channels; with `upsampling`, as a transposed layer that does that."""

    channels: range
    upsampling: Shape = ()


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's weights and bias.

    A scale or a part is *derived* only as they are packed, so that folding one in copies nothing.
    """

    w: Array
    bias: Array | None = None
    scale: Array | None = None  # one for each output channel, in the compute dtype
    is_borrowed: bool = False  # the caller's own, which are read anew on every call
    part: Part | None = None

    @property
    def shape(self) -> Shape:
        """That of the weights which the kernels read."""
        if self.part is None:
            return self.w.shape
        (channels, scale), (outputs, _, *kernel) = self.part, self.w.shape
        if not scale:
            return outputs, len(channels), *kernel
        return len(channels), outputs, *(taps + n - 1 for taps, n in zip(kernel, scale))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.w.itemsize

    @property
    def is_derived(self) -> bool:
        return self.scale is not None or self.part is not None

    def kind(self) -> Hashable:
        """Return a value that is equal for weights that cost the same to apply."""
        return describe(self.w), self.is_borrowed, self.part

    def identity(self) -> Hashable:
        """Return one that is equal for a layer in every trace, though each folds its own bias."""
        contents = address if self.is_borrowed else np.ndarray.tobytes
        small = (a if a is None else (describe(a), contents(a)) for a in (self.bias, self.scale))
        return address(self.w), self.kind(), *small

    def derived_bytes(self, dtype: DType) -> int:
        return math.prod(self.shape) * dtype.itemsize if self.is_derived else 0

    def source(self, transposed: bool, groups: int, dtype: DType) -> "Source":
        scale = self.scale
        if scale is not None:
            channels = (1, -1) if transposed and self.part is None else (-1, 1)
            scale = scale.reshape(groups, *channels, *[1] * (self.w.ndim - 2))
        return Source(self.w, scale, self.part, self.shape, dtype)


class Source(NamedTuple):
    """All that a packed form is made from."""

    w: Array
    scale: Array | None  # shaped to multiply `w` with its first axis split into the groups
    part: Part | None
    shape: Shape
    dtype: DType

    def key(self) -> Hashable:
        scale = None if self.scale is None else (describe(self.scale), self.scale.tobytes())
        derived = self[2:] if scale or self.part else None
        return address(self.w), describe(self.w), scale, derived

    def derive(self, result: Array) -> None:
        channels, upsampling = self.part or (range(self.w.shape[1]), ())
        w = self.w[:, channels.start : channels.stop]
        scale = np.ones(1) if self.scale is None else self.scale
        by_group = (len(scale), -1, *w.shape[1:])
        if not upsampling:
            np.multiply(w.reshape(by_group), scale, out=result.reshape(by_group))
            return
        for own, sums, factor in zip(w, result.swapaxes(0, 1), np.resize(scale, len(w))):
            total, flipped = np.zeros(sums.shape), np.flip(own, tuple(range(1, own.ndim)))
            for shifts in np.ndindex(upsampling):
                total[:, *(slice(i, i + n) for i, n in zip(shifts, own.shape[1:]))] += flipped
            sums[...] = total * factor


class PackedForm:
    """Memory for some weights, derived or packed or both. It is filled when a plan first runs."""

    def __init__(self, source: Source, packing: Packing | None) -> None:
        self._source, self._packing, self._is_filled = source, packing, False
        derived_bytes = math.prod(source.shape) * source.dtype.itemsize
        self.memory = aligned_bytes(packing.buffer.nbytes if packing else derived_bytes)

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
        w, scale, part, shape, dtype = self._source
        if scale is not None or part is not None:
            w = np.empty(shape, dtype) if self._packing else self.memory.view(dtype).reshape(shape)
            with np.errstate(all="ignore"):
                self._source.derive(w)
        if self._packing:
            pack_weights(self._packing, w, self.memory)
        self._is_filled = True


class FormChoices(NamedTuple):
    """What all the tiles of a layer share: one packed form, and a limit on its bytes."""

    kept: dict[Weights, str]
    limits: dict[Weights, int]
    algorithms: dict[Weights, tuple[str, Hashable]]  # with the choices of their packings


_forms: weakref.WeakValueDictionary[Hashable, PackedForm] = weakref.WeakValueDictionary()


def shared_form(source: Source, packing: Packing | None) -> PackedForm:
    """Return the form that some plan holds, or a new one.

    The key covers both arguments whole, and a form is made from nothing else. It keeps `w` alive,
    so the address cannot come to mean another array.
    """
    key = source.key(), packing and packing.form
    return _forms.get(key) or _forms.setdefault(key, PackedForm(source, packing))
