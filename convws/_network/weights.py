"""A layer's weights."""

from dataclasses import dataclass

from convws._core.arrays import Array


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's weights and bias.

    A scale is applied only as they are packed, so that folding one in copies nothing.
    """

    w: Array
    bias: Array | None = None
    scale: Array | None = None  # of each output channel, in the compute dtype
    is_borrowed: bool = False  # the caller's own, which are read anew on every call

    def scale_by_group(self, transposed: bool, groups: int) -> Array | None:
        """Return the scale, shaped to multiply `w` with its first axis split into the groups."""
        if self.scale is None:
            return None
        channels = (1, -1) if transposed else (-1, 1)
        return self.scale.reshape(groups, *channels, *[1] * (self.w.ndim - 2))
