"""A call as jobs: each is a plan, and the places in the caller's arrays where it runs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convws._core.arrays import Spec
from convws._core.geometry import Shape
from convws._network.building.trace import Trace
from convws._network.limits import Limits
from convws._network.planning.arena_plan import ArenaPlan, fit, fit_samples
from convws._network.planning.halo import HaloTiles, Spans
from convws._network.planning.lengthening import Lengthened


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
                    tuple(at.get(a, 0 if a else first) for a in range(len(tensor.shape)))
                    for tensor, at in zip(operands, starts)
                ]


def plan_jobs(
    traced: Trace,
    halo_tiles: Sequence[HaloTiles],
    specs: Sequence[Spec],
    samples: int,
    limits: Limits,
    threads: int,
) -> list[Job]:
    """Return the jobs for one group of at most so many samples. All have the same number."""
    jobs = list[Job]()
    for tiles in halo_tiles:
        operands, like = dict(zip(tiles.operands, specs)), jobs[0].plan if jobs else None
        plan = fit(tiles.graph, operands, limits, threads, like, tiles.most_work)
        jobs.append(Job(plan, tiles.bands))
    if jobs:
        return jobs
    operands = dict(zip((*traced.sources, *traced.graph.outputs), specs, strict=True))
    if traced.keeps_batch:
        return [Job(fit_samples(traced.graph, operands, samples, limits, threads))]
    return [Job(fit(traced.graph, operands, limits, threads))]
