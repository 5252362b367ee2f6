"""A network's model: its function, with its inputs, its precision and its padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from convws._args.settings import DEFAULT_PRECISION
from convws._core.collector import weakly_cached
from convws._core.geometry import DType, Shape, round_up
from convws._network.building import strides
from convws._network.building.recording import Symbol, UnsupportedError
from convws._network.building.trace import trace
from convws._network.inputs import Sizes
from convws._network.operators import joining, logic, views

_NEAREST = "; the nearest sizes that work are "


class Model:
    """`sizes` has None for an input of any shape. A file has a dtype of its own for integers."""

    def __init__(
        self,
        function: Callable[..., Any],
        sizes: Sequence[Sizes | None],
        dtype: DType,
        precision: str,
        pad: str | None,
    ) -> None:
        self.function, self.sizes, self.dtype = function, sizes, dtype
        self.precision, self.pad = precision, pad
        own = getattr(function, "integer_dtypes", [None] * len(sizes))
        self.dtypes = tuple(dtype if each is None else each for each in own)
        self._strides = weakly_cached(self._find_strides, maxsize=16)

    def check(self, shapes: Sequence[Shape]) -> None:
        """The first axis may have any size."""
        for i, (sizes, shape) in enumerate(zip(self.sizes, shapes)):
            wanted = (None,) * len(shape) if sizes is None else sizes
            is_met = (
                found == n or (n is None and found) for n, found in zip(wanted[1:], shape[1:])
            )
            if len(shape) != len(wanted) or not all(is_met):
                text = ", ".join(["N", *("any" if n is None else str(n) for n in wanted[1:])])
                name = f"x[{i}]" if len(shapes) > 1 else "x"
                raise ValueError(
                    f"step 0 (input): {name} must have shape ({text}), as the network was built "
                    f"for; got {shape}"
                )

    def __call__(self, *inputs: Symbol) -> Any:
        shapes = tuple(x.shape for x in inputs)
        if self.pad is not None:
            return self._padded(inputs, self.pad)
        try:
            return self._unpadded(*inputs)
        except ValueError as error:
            if isinstance(error, UnsupportedError) or not (nearest := self._nearest(shapes)):
                raise
            cause = str(error).partition(_NEAREST)[0]  # an inner network may have named its own
            advice = f"{_NEAREST}{nearest}; or pass pad, such as pad='reflect'"
            raise ValueError(cause + advice) from error.__cause__

    def _unpadded(self, *inputs: Symbol) -> Any:
        recording = inputs[0]._recording
        outer = recording.precision, recording.dtype
        if self.precision is not DEFAULT_PRECISION:
            recording.precision = self.precision
        recording.dtype = self.dtype
        given = (logic.converted(x, d) if d.kind == "f" else x for x, d in zip(inputs, self.dtypes))
        try:
            return self.function(*given)
        finally:
            recording.precision, recording.dtype = outer

    def _graph_at(self, shapes: Sequence[Shape]) -> Any:
        return trace(self._unpadded, shapes, self.dtypes, {})

    def _find_strides(self, shapes: tuple[Shape, ...]) -> strides.Strides | None:
        return strides.find(self._graph_at, shapes, self.sizes)

    def _nearest(self, shapes: tuple[Shape, ...]) -> str:
        """Return the sizes around these that are multiples of the model's stride, if they work."""
        found, working = self._strides(shapes), list[list[Shape]]()
        for rounding in (math.floor, math.ceil) if found else ():
            assert found is not None
            rounded = [
                tuple(max(rounding(n / step), 1) * step for n, step in zip(*each))
                for each in zip(shapes, found.inputs)
            ]
            if rounded not in (list(shapes), *working) and strides.works(self._graph_at, rounded):
                working.append(rounded)
        return " and ".join(str(tuple(each) if each[1:] else each[0]) for each in working)

    def _padded(self, inputs: Sequence[Symbol], mode: str) -> Any:
        shapes = tuple(x.shape for x in inputs)
        if (found := self._strides(shapes)) is None:
            return self._unpadded(*inputs)  # it works at no round size, but may at this one
        added = [
            [round_up(n, step) - n for n, step in zip(*each)] for each in zip(shapes, found.inputs)
        ]
        padded = (joining.pad(x, [(0, n) for n in own], mode) for x, own in zip(inputs, added))
        returned = self._unpadded(*padded)
        results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        for i, followed in enumerate(found.outputs):
            for axis, ((source, own), scale) in followed.items():
                length = results[i].shape[axis] - math.floor(added[source][own] * scale)
                results[i] = views.sliced_along(results[i], axis, 0, 1, max(length, 0))
        return tuple(results) if isinstance(returned, (tuple, list)) else results[0]
