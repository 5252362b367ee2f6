"""Planning a layer that runs tile by tile: how large a tile is, and what runs inside it."""

import abc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from convws._args.call import Call, Request
from convws._args.settings import channels_first
from convws._core.arrays import Chunks
from convws._core.geometry import DType, Geometry, Layout, Shape
from convws._core.plan import Buffer, Selection, total_bytes
from convws._core.regions import whole
from convws._routes.layer_tiles import BY_TILE, TiledLayer
from convws._tiler.grid import Grid, Tile, even_edges
from convws._tiler.sizing import TileEstimate, ever_smaller, transfers

_COPIES_SHARE = 7 / 8  # of the budget above the minimum; kernels are slow in their least scratch
_RUN_OVERHEAD = 16  # elements that a short run of a window costs as much as


class TiledSchedule(NamedTuple):
    """The workspace holds `copies`, and then the scratch of whichever tile is running."""

    planner: "TilePlanner"
    grid: Grid
    copies: Mapping[str, Buffer]
    programs: Mapping[Geometry, Mapping[str, Any]]


class TilePlanner(abc.ABC):
    """A subclass says what the copies of a tile's operands are, and whose kernels compute it.

    The copies keep the caller's order of axes. Extents are channels first, and have every channel.
    """

    measure = staticmethod(total_bytes)  # a workspace of some buffers

    def __init__(self, request: Request, call: Call, algorithm: str) -> None:
        self.request, self.call, self.algorithm = request, call, algorithm
        self.geometry, needs = call.problem.geometry, request.needs
        self.layer = TiledLayer(self.geometry, request.settings, len(request.x.shape))
        if needs is None:
            self.reads, self.writes = ["x", "w", "bias"] if request.bias else ["x", "w"], ["y"]
        else:
            self.reads = ["x", "w", "y"] if "w" in needs else ["w", "y"]
            self.writes = list(call.results)

    @abc.abstractmethod
    def copies(self, extents: Shape) -> dict[str, Buffer]: ...

    @abc.abstractmethod
    def kernels(self, geometry: Geometry, budget: float) -> dict[str, Selection]:
        """Return the kernels that compute one tile, in turn."""

    @abc.abstractmethod
    def kernel_minimum(self, geometry: Geometry) -> int: ...

    @abc.abstractmethod
    def is_least(self, extents: Shape) -> bool:
        """Whether a smaller part of a sample would be all overhead."""

    @abc.abstractmethod
    def largest(self, larger: list[Shape], least: Shape, room: float) -> Shape:
        """Choose among ever smaller tiles one that needs at most `room`, or else the least."""

    def spare_bytes(self, extents: Shape) -> int:
        """Return what the budget should leave free, for memory that no pool can supply."""
        return 0

    def first_tile(self, extents: Shape) -> Geometry:
        return self.layer.geometry_of(whole(tuple(map(min, extents, self.layer.shape))))

    def geometry_of(self, tile: Tile) -> Geometry:
        return self.layer.geometry_of(tile.region("y", self.layer.shape))

    def grid(self, extents: Shape) -> Grid:
        batches = {0: range(0, self.geometry.batch + extents[0], extents[0])}  # there may be none
        return Grid(self.layer, batches | even_edges(self.layer.shape, extents))

    def geometries(self, extents: Shape) -> list[Geometry]:
        return list(map(self.geometry_of, self.grid(extents).variants().values()))

    def shape(self, name: str, tile: Geometry) -> Any:
        if name in BY_TILE:
            shape = tile.output_shape if name == "y" else tile.input_shape
            return self.layer.in_callers_order(shape)
        return tile.weight_shape if name in ("w", "dw") else (tile.out_channels,)

    def layout(self, name: str, tile: Geometry, dtype: DType) -> Layout:
        strides = Layout.contiguous(dtype, self.shape(name, tile)).strides
        return Layout(dtype, channels_first(self.request.settings, strides, len(tile.axes), 0))

    def copy_bytes(self, extents: Shape) -> int:
        return self.measure(self.copies(extents).values())

    def fits(self, extents: Shape, room: float) -> bool:
        left = room - self.copy_bytes(extents) - self.spare_bytes(extents)
        return left >= 0 and all(self.kernel_minimum(g) <= left for g in self.geometries(extents))

    def multiples(self) -> list[Shape]:
        """Return where tiles may end, best first."""
        transposed, (settings, x, _, _, y, *_) = self.geometry.transposed, self.request
        strides = (1, 1, *(axis.stride for axis in self.geometry.axes))
        multiples = [strides if transposed else (1,) * len(strides)]
        for spec in (y, x):  # y first, since a split chunk of `out` is written twice
            if spec and isinstance(spec.strides, Chunks):
                chunk = channels_first(settings, spec.strides, len(strides) - 2, 1)
                if spec is x:
                    pairs = zip(chunk, strides)
                    chunk = tuple(n * s if transposed else n // math.gcd(n, s) for n, s in pairs)
                multiples.insert(0, tuple(map(math.lcm, multiples[0], chunk)))
        return multiples

    def _sizes(self) -> list[Shape]:
        """Return ever smaller tiles, down to the least."""
        sizes, found = (max(self.geometry.batch, 1), *self.layer.shape[1:]), []
        halos = [(a.span - 1) / a.stride + _RUN_OVERHEAD for a in self.geometry.axes]

        def estimate(extents: Shape) -> TileEstimate:
            tile = self.first_tile(extents)._replace(batch=extents[0])
            elements = math.prod(tile.input_shape) + math.prod(tile.output_shape) + extents[0]
            return TileEstimate(extents, elements, transfers(sizes, extents, (0, 0, *halos)))

        least = (1, sizes[1], *[1] * len(halos))
        for tile in ever_smaller(sizes, estimate, self.multiples(), least=least, has_batch=True):
            found.append(tile.extents)
            if tile.extents[0] == 1 and self.is_least(tile.extents):
                break
        return found

    def select(self, budget: float) -> Selection:
        *larger, least = self._sizes()
        minimum = self.copy_bytes(least)
        minimum += max(map(self.kernel_minimum, self.geometries(least)), default=0)
        budget = max(budget, minimum)
        extents = self.largest(larger, least, minimum + (budget - minimum) * _COPIES_SHARE)

        copies, spare = self.copies(extents), 0 if extents == least else self.spare_bytes(extents)
        left = budget - self.measure(copies.values()) - spare
        chosen = {each: self.kernels(each, left) for each in self.geometries(extents)}
        every = [each for kernels in chosen.values() for each in kernels.values()]
        scratch = max((each.buffers for each in every), key=self.measure, default=())
        programs = {g: {name: k.schedule for name, k in own.items()} for g, own in chosen.items()}
        return Selection(
            algorithm=every[0].algorithm if every else self.algorithm.replace("auto", "implicit"),
            batch_tile=extents[0],
            buffers=(*copies.values(), *scratch),
            minimum=minimum,
            schedule=TiledSchedule(self, self.grid(extents), copies, programs),
        )
