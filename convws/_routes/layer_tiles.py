"""A layer as the tiler sees it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from convws._args.settings import Settings, callers_shape
from convws._core.geometry import Geometry, Shape
from convws._core.regions import shape_of
from convws._tiler.grid import Band, Span, Tile, Transfer
from convws._tiler.windows import runs_read, window_of

BY_TILE = ("x", "dx", "y")  # the other operands are whole


class TiledLayer(NamedTuple):
    """Its axes are channels first, and its transfers are in the caller's order.

    A window holds its own padding on each axis that is cut, so tiles of one size share a geometry.
    For that, a transposed layer must be cut at multiples of its strides. Channels are cut by group.
    """

    geometry: Geometry
    settings: Settings
    ndim: int  # the caller's x may have no batch axis

    @property
    def shape(self) -> Shape:
        return self.geometry.output_shape

    def band(self, outputs: Span) -> Band:
        geometry, (axis, elements) = self.geometry, outputs
        window, local = elements, None
        if axis == 1:
            groups = self.groups_of(elements)
            window = range(*(end * geometry.group_inputs for end in (groups.start, groups.stop)))
        elif axis > 1:
            window, local = window_of(geometry.axes[axis - 2], elements, geometry.transposed)
        return Band(outputs, (len(elements), local), {"x": [Span(axis, window)], "y": [outputs]})

    def groups_of(self, channels: range) -> range:
        each = self.geometry.group_outputs
        if len(channels) == self.geometry.out_channels:
            return range(self.geometry.groups)
        return range(channels.start // each, channels.stop // each)

    def geometry_of(self, outputs: Sequence[range]) -> Geometry:
        """Return the layer that takes a tile's window to this region of the result."""
        geometry, groups = self.geometry, len(self.groups_of(outputs[1]))
        axes = tuple(
            axis if len(part) == axis.output else window_of(axis, part, geometry.transposed)[1]
            for axis, part in zip(geometry.axes, outputs[2:], strict=True)
        )
        samples, channels, *_ = shape_of(tuple(outputs))
        inputs = groups * geometry.group_inputs
        return Geometry(samples, inputs, channels, groups, axes, geometry.transposed)

    def in_callers_order(self, items: Any) -> Any:
        return callers_shape(self.settings, tuple(items), self.ndim)

    def transfers(
        self, tile: Tile, reads: Sequence[str], writes: Sequence[str], skips_gaps: bool = False
    ) -> Iterator[Transfer]:
        """With `skips_gaps`, a window lists the parts that the taps of a wide dilation meet."""
        geometry, order = self.geometry, self.in_callers_order
        window, outputs = tile.region("x", geometry.input_shape), tile.region("y", self.shape)
        modes = order(["zeros", "zeros", *(axis.mode for axis in geometry.axes)])
        runs = [[part] for part in window]
        for a, axis in enumerate(geometry.axes, 2):
            if skips_gaps and len(outputs[a]) < axis.output:
                runs[a] = runs_read(axis, outputs[a], geometry.transposed)
        if "x" in reads:
            yield Transfer("read", "x", order(window), modes, order(runs))
        if "y" in (*reads, *writes):
            yield Transfer("read" if "y" in reads else "write", "y", order(outputs))
        if "dx" in writes:
            yield Transfer("add", "dx", order(window), modes)
