"""A layer's weights, and the forms of them that plans share."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from convws._args.operands import Array, address, aligned_bytes, describe
from convws._core.loading import shielded


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's weights and bias.

    A scale is applied only as they are packed, so that folding one in copies nothing.
    """

    w: Array
    bias: Array | None = None
    scale: Array | None = None  # of each output channel, in the compute dtype
    is_borrowed: bool = False  # the caller's own, which are read anew on every call

    def scaled(self, transposed: bool, groups: int, out: Array) -> Array:
        assert self.scale is not None
        by_group = (groups, -1, *self.w.shape[1:])
        scale = self.scale.reshape((groups, 1, -1) if transposed else (groups, -1, 1))
        scale = scale.reshape(scale.shape + (1,) * (self.w.ndim - 2))
        with np.errstate(all="ignore"):
            np.multiply(self.w.reshape(by_group), scale, out=out.reshape(by_group))
        return out


class Form:
    """Memory for weights in some form, which is filled when a plan first runs."""

    def __init__(self, nbytes: int, fill: Callable[[Array], object]) -> None:
        self.memory, self._fill, self._is_filled = aligned_bytes(nbytes), fill, False

    def fill(self) -> None:
        def fill_once() -> None:
            if not self._is_filled:
                self._fill(self.memory)
                self._is_filled = True

        shielded(fill_once)


_forms: weakref.WeakValueDictionary[Hashable, Form] = weakref.WeakValueDictionary()


def shared_form(
    weights: Weights, form: Hashable, nbytes: int, fill: Callable[[Array], object]
) -> Form:
    """Return the one that some plan holds, or a new one. `fill` must keep the weights alive."""
    scale = None if weights.scale is None else weights.scale.tobytes()
    key = address(weights.w), describe(weights.w), scale, form
    return _forms.get(key) or _forms.setdefault(key, Form(nbytes, fill))
