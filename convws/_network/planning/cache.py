"""The traces and the plans of one model, for the sizes that it has met lately."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

from convws._core.arrays import Array, Spec, address
from convws._core.geometry import DType, Shape
from convws._network.building.graph import Graph
from convws._network.building.recording import UnsupportedError
from convws._network.building.trace import Trace, trace
from convws._network.limits import Limits
from convws._network.operators.layers import Convolve
from convws._network.planning.arena_plan import ArenaPlan, fit, fit_samples
from convws._network.planning.report import NetworkPlan, explain

Sizes = tuple[int | None, ...]

_MOST_TRACES, _MOST_PLANS = 4, 8
_TRIAL_SIZE = 256  # which most strides divide
_SECOND_TRIAL_BITS = 18  # of all its free sizes together


def _make_plan(
    plans: "weakref.WeakSet[ArenaPlan]",
    limits: Limits,
    traced: Trace,
    samples: int,
    specs: Sequence[Spec],
    threads: int,
) -> ArenaPlan:
    operands = dict(zip((traced.source, *traced.graph.outputs), specs, strict=True))
    if traced.keeps_batch:
        plan = fit_samples(traced.graph, operands, samples, limits, threads)
    else:
        plan = fit(traced.graph, operands, limits, threads)
    limits.check(plan.tiers.arena_bytes, plan.tiers.spill_bytes)
    plans.add(plan)
    return plan


class PlanCache:
    def __init__(
        self, model: Callable[[Any], Any], sizes: Sizes, dtype: DType, limits: Limits, is_file: bool
    ) -> None:
        """A file's model may mix its samples, and may have been written for another batch size."""
        self._sizes, self._batch = sizes, sizes[0] if sizes[0] is None else max(sizes[0], 1)
        if is_file and self._batch:
            self._batch = getattr(model, "batch", None)
        self._snapshots: MutableMapping[Hashable, Array] = weakref.WeakValueDictionary()
        self._live_plans: weakref.WeakSet[ArenaPlan] = weakref.WeakSet()
        tracer = functools.partial(
            trace, model, dtype=dtype, snapshots=self._snapshots, must_keep_batch=not is_file
        )
        self._trace = functools.lru_cache(_MOST_TRACES)(tracer)
        self._plan = functools.lru_cache(_MOST_PLANS)(
            functools.partial(_make_plan, self._live_plans, limits)
        )
        self._first: Graph | None = None
        self.trial_shape = tuple(
            (_TRIAL_SIZE if axis else 1) if size is None else size
            for axis, size in enumerate(sizes)
        )
        # A model's own mistakes show now, but not those that only come of a size made up here.
        try:
            self._first = self.trace(self.trial_shape).graph
        except ValueError as error:
            if isinstance(error, UnsupportedError) or None not in sizes[1:]:
                raise
            if not getattr(model, "branches_on_sizes", True) and self._recurs(error):
                raise

    def _recurs(self, error: ValueError) -> bool:
        """Whether a file's node fails in the same words at quite another size."""
        other = 3 * 2 ** (_SECOND_TRIAL_BITS // self._sizes[1:].count(None))
        try:
            self.trace((self._sizes[0] or 2, *(size or other for size in self._sizes[1:])))
        except ValueError as second:
            return repr(second.__cause__ or second) == repr(error.__cause__ or error)
        return False

    def trace(self, shape: Shape) -> Trace:
        """Unless the batch is free, the one trace at the declared size serves for any other."""
        if self._batch:
            traced = self._trace((self._batch, *shape[1:]))
            if traced.keeps_batch:
                return traced
        return self._trace((max(shape[0], 1), *shape[1:]))

    def output_shapes(self, traced: Trace, batch: int) -> list[Shape]:
        if not (batch or traced.keeps_batch):
            raise ValueError("x must have at least one sample, since this model mixes them")
        shapes = [tensor.shape for tensor in traced.graph.outputs]
        return [(batch, *shape[1:]) for shape in shapes] if traced.keeps_batch else shapes

    def runs(
        self, traced: Trace, specs: Sequence[Spec], threads: int
    ) -> Iterator[tuple[ArenaPlan, range]]:
        """Yield plans that cover the batch, each with the first samples of its turns."""
        batch, first = specs[0].shape[0], 0
        most = max(self._sizes[0], 1) if self._sizes[0] is not None else batch
        layouts = tuple(spec._replace(shape=()) for spec in specs)
        while True:
            plan = self._plan(traced, max(min(most, batch - first), 1), layouts, threads)
            starts = range(first, batch - plan.samples + 1, plan.samples)
            yield plan, starts
            if (first := first + len(starts) * plan.samples) >= batch:
                return

    def explain(self, traced: Trace, plan: ArenaPlan, batch: int) -> NetworkPlan:
        return explain(plan, self.output_shapes(traced, batch), traced.returns_tuple)

    def weight_bytes(self, constants: Iterable[Array]) -> int:
        return sum({address(a): a.nbytes for a in (*self._weights(), *constants)}.values())

    def _weights(self) -> Iterator[Array]:
        """Yield what is kept outside the budget, some of it more than once."""
        plans = list(self._live_plans)
        yield from self._snapshots.values()
        for graph in filter(None, [self._first, *(plan.graph for plan in plans)]):
            for operation, *_ in graph.steps:
                if isinstance(operation, Convolve) and not operation.weights.is_borrowed:
                    own = operation.weights.w, operation.weights.bias, operation.weights.scale
                    yield from (array for array in own if array is not None)
        for plan in plans:
            yield from (form.memory for stage in plan.stages for form in stage.forms)
