"""Running a schedule. Its launches are prepared once, and each later call only queues them."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from convws._core.progress import Report
from convws._cuda.runtime import Addresses, Gpu, Launcher
from convws._cuda.schedule import Role, Schedule, places

_MOST_KEPT = 256  # prepared launches; a tiny budget's many would take megabytes of host memory


class _Prepared(NamedTuple):
    every: list[Launcher]
    on_repeat: list[Launcher]  # for a repeated call: without the launches that fill tables


class Program:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._places = schedule, places(schedule.buffers)
        self._prepared: dict[Gpu, _Prepared | None] = {}

    def _prepare(self, gpu: Gpu) -> _Prepared | None:
        launches = list(itertools.islice(self._schedule.launches(), _MOST_KEPT + 1))
        if len(launches) > _MOST_KEPT:
            return None
        every = list(map(gpu.prepare, launches))
        if any(launch.role is Role.REFILL for launch in launches):
            return _Prepared(every, every)
        computes = (launch.role is Role.COMPUTE for launch in launches)
        return _Prepared(every, list(itertools.compress(every, computes)))

    def run(
        self,
        gpu: Gpu,
        stream: int,
        operands: Addresses,
        workspace: int,
        is_repeat: bool = False,
        report: Report | None = None,
    ) -> None:
        """`is_repeat` says that nothing has written to the workspace since this program did.

        `report` is called as launches are queued; the GPU may be far behind.
        """
        if gpu not in self._prepared:
            self._prepared[gpu] = self._prepare(gpu)
        launchers: Iterable[Launcher]
        if prepared := self._prepared[gpu]:
            total = len(launchers := prepared.on_repeat if is_repeat else prepared.every)
        else:
            launchers = map(gpu.prepare, self._schedule.launches())
            total = sum(1 for _ in self._schedule.launches()) if report else 0
        addresses = {name: workspace + place for name, place in self._places.items()}
        addresses.update(operands)
        try:
            for done, launcher in enumerate(launchers, 1):
                launcher(addresses, stream)
                if report:
                    report(done, total)
        except BaseException:
            if not gpu.is_capturing(stream):
                gpu.synchronize(stream)  # nothing may write to `out` after an interrupted call
            raise
        if report and total == 0:
            report(1, 1)
