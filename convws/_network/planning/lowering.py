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

_MOST_REMEMBERED = 2**15  # a deep model in strips has as many, and its tiles hold them anyway


class Lowerer:
    """The tiles of a plan repeat its steps, and share each layer's packed form."""

    def __init__(self, is_cold: bool = False) -> None:
        self._is_cold, self._select = is_cold, functools.lru_cache(_MOST_REMEMBERED)(select_forward)
        self.forms = FormChoices({}, {}, {})
        self._known: dict[tuple[Hashable, ...], Lowered] = {}

    def keeping(self, kept: Mapping[Weights, str], limits: Mapping[Weights, int]) -> "Lowerer":
        """Return one for another try at the plan, which need not choose algorithms again."""
        other = copy.copy(self)
        other.forms, other._known = FormChoices(dict(kept), dict(limits), {}), {}
        return other

    def limit(self, limits: Mapping[Weights, int]) -> None:
        """Let these layers choose again, under new limits. The other steps stay as they are."""
        self.forms.limits.update(limits)
        for weights in limits:
            self.forms.kept.pop(weights, None)
            self.forms.algorithms.pop(weights, None)
        known = self._known.items()
        self._known = {k: v for k, v in known if getattr(k[0], "weights", None) not in limits}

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
