"""A call as jobs: each is a plan, and the places in the caller's arrays where it runs."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convws._core.arrays import Spec
from convws._core.geometry import Shape
from convws._network.building.trace import Trace
from convws._network.limits import Limits
from convws._network.planning.arena_plan import ArenaPlan, fit, fit_samples
from convws._network.planning.halo import HaloTiler, Spans
from convws._network.planning.lengthening import Lengthened
from convws._network.planning.stage_costs import MOST_WORK


class Job(NamedTuple):
    plan: ArenaPlan
    bands: Sequence[Sequence[Spans]] = ()  # of tiles with a halo, by axis
    samples: range = range(0)  # the first of each group that runs together, once a call is known
    lengthened: Lengthened | None = None

    @property
    def runs(self) -> int:
        return len(self.samples) * math.prod(map(len, self.bands))

    def corners(self) -> Iterator[Sequence[Shape]]:
        """Yield where each operand begins, for every run of the plan. Trailing zeros may lack."""
        operands = self.plan.operands
        for first in self.samples:
            if not self.bands:
                yield [(first,)] * len(operands)
                continue
            for tile in itertools.product(*self.bands):
                starts = [{span.axis: span.elements.start for span in own} for own in zip(*tile)]
                yield [
                    (first, *(at.get(axis, 0) for axis in range(1, len(tensor.shape))))
                    for tensor, at in zip(operands, starts)
                ]


def plan_jobs(
    traced: Trace,
    trace: Callable[[Shape], Trace],
    specs: Sequence[Spec],
    samples: int,
    halo: Shape | None,
    limits: Limits,
    threads: int,
) -> list[Job]:
    """Return the jobs for one group of at most so many samples. All have the same number."""
    tiler = None if halo is None else HaloTiler(traced, trace, halo)
    if tiler and (extents := tiler.choose(limits)):
        jobs, groups = list[Job](), tiler.cut(extents)
        most_work = max(1, MOST_WORK / tiler.work(groups))
        for tiles in groups:
            operands, like = dict(zip(tiles.operands, specs)), jobs[0].plan if jobs else None
            plan = fit(tiles.graph, operands, limits, threads, like, most_work)
            jobs.append(Job(plan, tiles.bands))
        return jobs
    operands = dict(zip((traced.source, *traced.graph.outputs), specs, strict=True))
    if traced.keeps_batch:
        return [Job(fit_samples(traced.graph, operands, samples, limits, threads))]
    return [Job(fit(traced.graph, operands, limits, threads))]
