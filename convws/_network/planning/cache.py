"""The traces and the plans of one model, for the sizes that it has met lately."""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

from convws._core.arrays import Array, Chunks, Spec, address
from convws._core.collector import collector_paused
from convws._core.geometry import Shape
from convws._core.plan import MIB
from convws._core.regions import Region
from convws._network.building.graph import Graph
from convws._network.building.model import Model
from convws._network.building.recording import UnsupportedError
from convws._network.building.trace import Trace, trace
from convws._network.limits import Limits
from convws._network.operators.layers import Convolve, own_weight_bytes
from convws._network.planning.arena_plan import ArenaPlan, fit_samples
from convws._network.planning.halo import HaloTiler, HaloTiles
from convws._network.planning.jobs import Job, plan_jobs
from convws._network.planning.lengthening import lengthen
from convws._network.planning.region import cropped_to
from convws._network.planning.report import NetworkPlan, explain

_MOST_CALLS, _MOST_STEPS = 64, 5000  # kinds of call, and the steps of all their plans together
_MOST_GROWTH = 16  # of the weights, through the packed forms of all plans
_TRIAL_SIZE = 256  # which most strides divide
_SECOND_TRIAL_BITS = 18  # of all its free sizes together


def _with_batch(shapes: Sequence[Shape], batch: int) -> tuple[Shape, ...]:
    return tuple((batch, *shape[1:]) for shape in shapes)


class PlanCache:
    def __init__(self, model: Model, halo: Shape | None, limits: Limits) -> None:
        self._model, self._halo, self._limits = model, halo, limits
        declared = {sizes[0] if sizes else None for sizes in model.sizes}
        self._samples = declared.pop() if len(declared) == 1 else None  # at a time, at most
        # A file may have been written for another batch size.
        self._batch = (
            None
            if self._samples is None
            else getattr(model.function, "batch", max(self._samples, 1))
        )
        self._snapshots: MutableMapping[Hashable, Array] = weakref.WeakValueDictionary()
        self._tracer = functools.partial(
            trace, model, dtypes=model.dtypes, snapshots=self._snapshots
        )
        self._traces: MutableMapping[Hashable, Trace] = weakref.WeakValueDictionary()
        self._jobs = OrderedDict[Hashable, list[Job]]()  # the latest last; keys hold their traces
        self._shared: MutableMapping[Hashable, ArenaPlan] = weakref.WeakValueDictionary()
        self._halo_tiles = weakref.WeakKeyDictionary[Trace, list[HaloTiles]]()
        self._latest_trace: Trace | None = None  # kept alive until a job or a caller holds it
        # A repeated call skips its checks and lookups, which are slow from cold caches. Any other
        # call forgets it, so it never keeps a dropped plan alive.
        self.last_call: dict[Hashable, Any] = {}
        self._first: Graph | None = None
        self._free = [sizes[1:].count(None) for sizes in model.sizes if sizes is not None]
        if len(self._free) == len(model.sizes):
            self._try()

    def declared_shapes(self, size: int = _TRIAL_SIZE, batch: int = 1) -> list[Shape]:
        """Return the inputs' shapes, with these in place of the free sizes."""
        return [
            tuple(
                (size if axis else batch) if n is None else n for axis, n in enumerate(sizes or ())
            )
            for sizes in self._model.sizes
        ]

    def _try(self) -> None:
        """A model's own mistakes show now, but not those that only come of a size made up here."""
        try:
            self._first = self.trace(self.declared_shapes()).graph
        except ValueError as error:
            if isinstance(error, UnsupportedError) or not any(self._free):
                raise
            if not getattr(self._model.function, "branches_on_sizes", True) and self._recurs(error):
                raise

    def _recurs(self, error: ValueError) -> bool:
        """Whether a file's node fails in the same words at quite another size."""
        try:
            self.trace(self.declared_shapes(3 * 2 ** (_SECOND_TRIAL_BITS // max(self._free)), 2))
        except ValueError as second:
            return repr(second.__cause__ or second) == repr(error.__cause__ or error)
        return False

    def _trace(self, shapes: tuple[Shape, ...]) -> Trace:
        if (traced := self._traces.get(shapes)) is None:
            with collector_paused():
                traced = self._traces[shapes] = self._latest_trace = self._tracer(shapes)
        return traced

    def trace(self, shapes: Sequence[Shape]) -> Trace:
        """Unless the batch is free, the one trace at the declared size serves for any other."""
        if not all(shapes) or any(shape[0] != shapes[0][0] for shape in shapes):
            return self._trace(tuple(shapes))
        own = _with_batch(shapes, max(shapes[0][0], 1))
        known = self._traces.get(own)
        if self._batch and (known is None or known.keeps_batch):
            traced = self._trace(_with_batch(shapes, self._batch))
            if traced.keeps_batch:
                return traced
        return self._trace(own)

    def within(self, traced: Trace, batch: int, regions: tuple[Region, ...]) -> Trace:
        if (part := self._traces.get(key := (traced, batch, regions))) is None:
            if self.halo_tiles(traced):
                raise ValueError("region is for exact results, but this input is cut with a halo")
            part = cropped_to(traced.at_batch(batch), regions)
            self._traces[key] = self._latest_trace = part
            self._halo_tiles[part] = []
        return part

    def output_shapes(self, traced: Trace, batch: int) -> list[Shape]:
        if not (batch or traced.keeps_batch):
            raise ValueError("x must have at least one sample, since this model mixes them")
        shapes = [tensor.shape for tensor in traced.graph.outputs]
        return [(batch, *shape[1:]) for shape in shapes] if traced.keeps_batch else shapes

    def halo_tiles(self, traced: Trace) -> list[HaloTiles]:
        if self._halo is not None and traced not in self._halo_tiles:
            tiler = HaloTiler(traced, self.trace, self._halo)
            self._halo_tiles[traced], self._latest_trace = tiler.choose(self._limits), traced
        return self._halo_tiles.get(traced, [])

    def jobs(self, traced: Trace, specs: Sequence[Spec], threads: int) -> list[Job]:
        """Return the jobs that cover a call's arrays, beginning with that of the most runs."""
        self.last_call = {}
        layouts = tuple(Spec((), dtype, strides) for _, dtype, strides in specs)
        if not traced.keeps_batch:
            return [
                job._replace(samples=range(1)) for job in self._group(traced, layouts, 1, threads)
            ]
        batch, first, jobs = specs[0].shape[0], 0, []
        most = batch if self._samples is None else max(self._samples, 1)
        while True:
            group = self._group(traced, layouts, max(min(most, batch - first), 1), threads)
            samples = range(first, batch - group[0].plan.samples + 1, group[0].plan.samples)
            jobs += [job._replace(samples=samples) for job in group]
            if (first := first + len(samples) * samples.step) >= batch:
                return jobs

    def _group(self, traced: Trace, specs: Sequence[Spec], samples: int, threads: int) -> list[Job]:
        if jobs := self._jobs.get(key := (traced, specs, samples, threads)):
            with contextlib.suppress(KeyError):  # another thread may have dropped it
                self._jobs.move_to_end(key)
            return jobs
        known = set(self._plans())
        with collector_paused():
            jobs = self._lengthened_jobs(traced, specs, samples, threads) or plan_jobs(
                traced, self.halo_tiles(traced), specs, samples, self._limits, threads
            )
        for plan, *_ in jobs:
            self._limits.check(plan.tiers.arena_bytes, plan.tiers.spill_bytes)
        self._jobs[key] = jobs
        if jobs[0].plan not in known or len(self._jobs) > _MOST_CALLS:
            self._drop_oldest(own_weight_bytes(traced.graph))
        return jobs

    def _lengthened_jobs(
        self, traced: Trace, specs: Sequence[Spec], samples: int, threads: int
    ) -> list[Job]:
        has_files = any(isinstance(spec.strides, Chunks) for spec in specs)
        if self._free != [1] or len(traced.sources) > 1 or has_files or self._halo is not None:
            return []
        if (
            longer := lengthen(traced, (self._model.sizes[0] or ()).index(None, 1), samples)
        ) is None:
            return []
        if (plan := self._shared.get(key := (longer.signature(), samples, threads))) is None:
            plan = fit_samples(longer.graph, longer.operands, samples, self._limits, threads)
            self._shared[key] = plan
        return [] if plan.is_enlarged else [Job(plan, lengthened=longer)]

    def _drop_oldest(self, own: int) -> None:
        """`own` is the size of the model's weights."""
        most_bytes = min(2 * own + self._limits.budget, _MOST_GROWTH * own) + 4 * MIB
        for oldest in list(self._jobs)[:-1]:
            steps = sum(len(plan.graph.steps) for plan in self._plans())
            is_few = len(self._jobs) <= _MOST_CALLS and steps <= _MOST_STEPS
            if is_few and self.weight_bytes() <= most_bytes:
                break
            self._jobs.pop(oldest, None)

    def _plans(self) -> list[ArenaPlan]:
        return list({job.plan: None for group in list(self._jobs.values()) for job in group})

    def explain(self, traced: Trace, jobs: Sequence[Job], batch: int) -> NetworkPlan:
        own = [job for job in jobs if job.samples == jobs[0].samples]
        return explain(traced, own, self.output_shapes(traced, batch), self._halo is not None)

    def weight_bytes(self, constants: Iterable[Array] = ()) -> int:
        return sum({address(a): a.nbytes for a in (*self._weights(), *constants)}.values())

    def _weights(self) -> Iterator[Array]:
        """Yield what is kept outside the budget, some of it more than once."""
        plans = self._plans()
        yield from list(self._snapshots.values())
        for graph in filter(None, [self._first, *(plan.graph for plan in plans)]):
            for operation, *_ in graph.steps:
                if isinstance(operation, Convolve) and not operation.weights.is_borrowed:
                    own = operation.weights.w, operation.weights.bias, operation.weights.scale
                    yield from (array for array in own if array is not None)
        yield from (form.memory for plan in plans for form in plan.forms)
