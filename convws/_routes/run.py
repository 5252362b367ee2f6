"""The loop over a call's tiles, wherever they are computed."""

from collections.abc import Mapping
from typing import Any, Protocol

from convws._core.geometry import Geometry
from convws._core.progress import Report
from convws._core.regions import Region
from convws._routes.plan import Tiled


class Copies(Protocol):
    """The copies of one tile's operands, and the kernels that work on them."""

    def read(self, name: str, array: Any, region: Region) -> None:
        """Fill a copy from `region` of `array`, with its padding."""

    def compute(self, tile: Geometry) -> None: ...

    def write(self, name: str, array: Any, region: Region) -> None: ...

    def add(self, name: str, array: Any, region: Region) -> None:
        """Add a copy to the elements that `read` would have filled it from."""


def run_tiles(tiled: Tiled, arrays: Mapping[str, Any], copies: Copies, report: Report) -> None:
    """Read, compute and write each tile.

    The last report of progress is left to the caller, which has other results to store first.
    """
    job, total = tiled.job, tiled.tiling.total
    for done, tile in enumerate(tiled.tiling.tiles()):
        if done:
            report(done, total)
        window, output = job.in_callers_order(tile.window), job.in_callers_order(tile.output)
        if "x" in job.reads:
            copies.read("x", arrays["x"], window)
        if "y" in job.reads:
            copies.read("y", arrays["y"], output)
        copies.compute(tile.geometry)
        if "y" in job.writes:
            copies.write("y", arrays["y"], output)
        if "dx" in job.writes:
            copies.add("dx", arrays["dx"], window)
