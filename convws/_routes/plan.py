"""Planning a call that runs tile by tile: how large a tile is, and what runs inside it."""

import abc
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from convws._args.call import Call, Request
from convws._args.settings import callers_shape, channels_first
from convws._core.arrays import Chunks
from convws._core.geometry import DType, Geometry, Layout, Shape
from convws._core.plan import Buffer, Selection
from convws._routes.tiles import Tiling, halvings

BY_TILE = ("x", "dx", "y")  # the other operands are whole
_COPIES_SHARE = 7 / 8  # of the budget above the minimum; kernels are slow in their least scratch


class Tiled(NamedTuple):
    """The workspace holds `copies`, and then the scratch of whichever schedule is running."""

    job: "TiledJob"
    tiling: Tiling
    copies: Mapping[str, Buffer]
    schedules: Mapping[Geometry, Mapping[str, Any]]


class TiledJob(abc.ABC):
    """A call whose operands are copied, a tile at a time, to where some kernels can reach them.

    The copies keep the caller's order of axes. A subclass says what they are, and whose kernels.
    """

    def __init__(self, request: Request, call: Call, algorithm: str) -> None:
        self.request, self.call, self.algorithm = request, call, algorithm
        self.geometry, needs = call.problem.geometry, request.needs
        if needs is None:
            self.reads, self.writes = ["x", "w", *["bias"] * bool(request.bias)], ["y"]
        else:
            self.reads, self.writes = [*["x"] * ("w" in needs), "w", "y"], list(call.results)

    @abc.abstractmethod
    def copies(self, tiling: Tiling) -> dict[str, Buffer]: ...

    @abc.abstractmethod
    def measure(self, buffers: Iterable[Buffer]) -> int: ...

    @abc.abstractmethod
    def kernels(self, geometry: Geometry, budget: float) -> dict[str, Selection]:
        """Return the kernels that compute one tile, in turn."""

    @abc.abstractmethod
    def kernel_minimum(self, geometry: Geometry) -> int: ...

    @abc.abstractmethod
    def is_least(self, tiling: Tiling) -> bool:
        """Whether a smaller part of a sample would be all overhead."""

    @abc.abstractmethod
    def largest(self, larger: list[Tiling], least: Tiling, room: float) -> Tiling:
        """Choose among ever smaller tilings one that needs at most `room`, or else the least."""

    def spare_bytes(self, tiling: Tiling) -> int:
        """Return what the budget should leave free, for memory that no pool can supply."""
        return 0

    def in_callers_order(self, items: Any) -> Any:
        return callers_shape(self.request.settings, items, len(self.request.x.shape))

    def modes(self, name: str) -> tuple[str, ...]:
        """Return how each axis of an operand is padded."""
        if name not in BY_TILE:
            return ("zeros",) * len(self.shape(name, self.geometry))
        modes = ("zeros", "zeros", *(axis.mode for axis in self.geometry.axes))
        return tuple(self.in_callers_order(modes))

    def shape(self, name: str, tile: Geometry) -> Any:
        if name in BY_TILE:
            return self.in_callers_order(tile.output_shape if name == "y" else tile.input_shape)
        return tile.weight_shape if name in ("w", "dw") else (tile.out_channels,)

    def layout(self, name: str, tile: Geometry, dtype: DType) -> Layout:
        strides = Layout.contiguous(dtype, self.shape(name, tile)).strides
        return Layout(dtype, channels_first(self.request.settings, strides, len(tile.axes), 0))

    def fits(self, tiling: Tiling, room: float) -> bool:
        left = room - self.measure(self.copies(tiling).values()) - self.spare_bytes(tiling)
        return left >= 0 and all(self.kernel_minimum(each) <= left for each in tiling.geometries())

    def grids(self) -> list[Shape]:
        """Return where tiles may end, best first: steps along the batch and the output's axes."""
        transposed, (settings, x, _, _, y, *_) = self.geometry.transposed, self.request
        strides = (1, *(axis.stride for axis in self.geometry.axes))
        grids = [strides if transposed else (1,) * len(strides)]
        for spec in (y, x):  # y first, since a split chunk of `out` is written twice
            if spec and isinstance(spec.strides, Chunks):
                batch, _, *space = channels_first(settings, spec.strides, len(strides) - 1, 1)
                chunk = [batch, *space]
                if spec is x:
                    chunk = [
                        n * s if transposed else n // math.gcd(n, s) for n, s in zip(chunk, strides)
                    ]
                grids.insert(0, tuple(map(math.lcm, grids[0], chunk)))
        return grids

    def select(self, budget: float) -> Selection:
        sizes, tilings = (max(self.geometry.batch, 1), *self.geometry.output_shape[2:]), []
        for extents in halvings(sizes, self.grids()):
            tilings.append(Tiling(self.geometry, extents))
            if extents[0] == 1 and self.is_least(tilings[-1]):
                break
        # With its halo, part of a small sample may take more room than the whole.
        singles = [tiling for tiling in tilings if tiling.extents[0] == 1]
        least = min(
            reversed(singles), key=lambda tiling: self.measure(self.copies(tiling).values())
        )
        minimum = self.measure(self.copies(least).values())
        minimum += max(map(self.kernel_minimum, least.geometries()), default=0)
        budget = max(budget, minimum)
        room = minimum + (budget - minimum) * _COPIES_SHARE
        tiling = self.largest(tilings[: tilings.index(least)], least, room)

        copies = self.copies(tiling)
        left = budget - self.measure(copies.values()) - (tiling != least) * self.spare_bytes(tiling)
        chosen = {each: self.kernels(each, left) for each in tiling.geometries()}
        every = list(itertools.chain(*(kernels.values() for kernels in chosen.values())))
        scratch = max((each.buffers for each in every), key=self.measure, default=())
        schedules = {
            g: {name: k.schedule for name, k in kernels.items()} for g, kernels in chosen.items()
        }
        return Selection(
            algorithm=every[0].algorithm if every else self.algorithm.replace("auto", "implicit"),
            batch_tile=tiling.extents[0],
            buffers=(*copies.values(), *scratch),
            minimum=minimum,
            schedule=Tiled(self, tiling, copies, schedules),
        )
