"""Choosing the tasks of a kernel that multiplies a tile of positions by a block of panels."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from convws._core.geometry import ceil_div
from convws._cpu.launch import PART_CYCLES, worth_waking
from convws._cpu.schedule import Schedule, busiest

_TASKS_PER_THREAD = 16  # more even out nothing


class Blocking(Protocol):
    """A size of tile."""

    count: int  # its positions
    tiles: int
    panels: int
    thread_bytes: int

    def cycles(self, panel_block: int) -> float:
        """Estimate the whole problem on one thread."""

    def largest_share(self, panel_block: int) -> float:
        """Return the share of the work that a task of a whole tile and whole panels has."""

    def launch(self, panel_block: int, threads: int) -> Schedule: ...


class Option(NamedTuple):
    time: float
    blocking: Blocking
    panel_block: int
    threads: int

    def launch(self) -> Schedule:
        return self.blocking.launch(self.panel_block, self.threads)


def options(
    tile_of: Callable[[int], Blocking], most: int, least: int, budget: float, threads: int
) -> Iterator[Option]:
    """Yield those that fit, halving a tile's positions from `most` until `least` is reached."""
    while most:
        blocking = tile_of(most)
        fitting, panel_block = int(min(threads, budget / blocking.thread_bytes)), blocking.panels
        while fitting:
            tasks = blocking.tiles * ceil_div(blocking.panels, panel_block)
            cycles = blocking.cycles(panel_block)
            is_short = cycles / tasks < PART_CYCLES / 2
            if is_short or panel_block == 1:
                largest = tasks * blocking.largest_share(panel_block)
                time = busiest(cycles, tasks, worth_waking(cycles, fitting), largest)
                yield Option(time, blocking, panel_block, fitting)
            if panel_block == 1 or (is_short and tasks >= _TASKS_PER_THREAD * fitting):
                break
            panel_block = ceil_div(panel_block, 2)
        if fitting == threads and blocking.tiles >= _TASKS_PER_THREAD * threads and is_short:
            return
        most = blocking.count // 2 if blocking.count > least else 0


def fastest(some: Iterable[Option]) -> Option | None:
    return min(some, key=lambda option: option.time, default=None)
