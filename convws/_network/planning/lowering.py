"""Lowering a plan's steps to schedules, each only once."""

import copy
import functools
from collections.abc import Hashable, Mapping

from convws._core.arrays import Spec
from convws._core.geometry import DType
from convws._cpu.schedule import Schedule
from convws._cpu.select import select_forward
from convws._network.building.operation import Lowered, Operation, Site
from convws._network.building.weights import FormChoices, Weights

_MOST_REMEMBERED = 4096


class Lowerer:
    """The tiles of a plan repeat its steps, and share each layer's packed form."""

    def __init__(self, is_cold: bool = False) -> None:
        self._is_cold, self._select = is_cold, functools.lru_cache(_MOST_REMEMBERED)(select_forward)
        self.forms = FormChoices({}, {}, {})
        self._known: dict[Hashable, Lowered] = {}

    def keeping(self, kept: Mapping[Weights, str], limits: Mapping[Weights, int]) -> "Lowerer":
        """Return one for another try at the plan, which need not choose algorithms again."""
        other = copy.copy(self)
        other.forms, other._known = FormChoices(dict(kept), dict(limits), {}), {}
        return other

    def lower(
        self,
        operation: Operation,
        inputs: tuple[Spec, ...],
        result: Spec,
        declared: DType,
        limits: tuple[float, int],
        in_place: tuple[int, ...] = (),
    ) -> Lowered:
        """`limits` are the scratch's budget and the threads."""
        key = operation, inputs, result, declared, limits, in_place
        if (lowered := self._known.get(key)) is None:
            dtypes = declared, operation.arithmetic_dtype(inputs, declared)
            site = Site(
                inputs, result, *dtypes, *limits, in_place, self._is_cold, self.forms, self._select
            )
            made = Schedule() if 0 in result.shape else operation.lower(site)
            if len(self._known) >= _MOST_REMEMBERED:
                self._known = {}
            lowered = self._known[key] = made if isinstance(made, Lowered) else Lowered(made)
        return lowered
