"""The groups of a tile's points, whose norms the error bound uses.

Small points weigh most in a tile's first outputs, and large ones in its last. So each axis is cut
into *bands* by magnitude, and each point has a *weight* that makes Cauchy-Schwarz tight there. At
the corners, where the bound is largest, two bands are then nearly as good as a norm for each point.
A deep layer's check is cheap beside its products, and its direct sums are dear, so it has three.
"""

import functools
from collections.abc import Sequence
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from convws._cpu.winograd.matrices import Coefficients, Side, equal_points, matrix

FEW_GROUPS, MANY_GROUPS = 4, 9
_DEEP = 96  # channels, over all replicas


def count_groups(depth: int) -> int:
    return MANY_GROUPS if depth >= _DEEP else FEW_GROUPS


def _bands(side: Side, count: int) -> tuple[Coefficients, Coefficients]:
    """Return each point's band, and the weight of its square."""
    sets, bands, weights = equal_points(side[0]), np.zeros(side[0], int), np.zeros(side[0])
    b, g, a = (matrix(role, *side) for role in ("input", "weights", "output"))
    for band, part in enumerate(np.array_split(range(len(sets)), count)):
        for points in (sets[i] for i in part):
            ratio = np.linalg.norm(g[points]) / np.linalg.norm(b[points])
            bands[points], weights[points] = band, np.abs(a[:, points]).max() * ratio
    return bands, weights / weights.max()


class PointGroups(NamedTuple):
    number: int
    owners: Sequence[int]  # each point's group
    weights: Sequence[float]  # of each point's |V|^2; its |U|^2 is divided by it
    starts: Sequence[int]  # where each group begins in the next two, and where the last ends
    rows: Sequence[int]
    columns: Sequence[int]
    height: int
    width: int

    @classmethod
    @functools.cache
    def of(cls, down: Side, across: Side, number: int) -> "PointGroups":
        (height, _), (width, _) = down, across
        tall = 1 if height == 1 else number if width == 1 else round(number**0.5)
        (outer, by_row), (inner, by_column) = _bands(down, tall), _bands(across, number // tall)
        owners = np.add.outer(outer * (number // tall), inner)
        rows, columns = zip(*sorted(product(range(height), range(width)), key=owners.__getitem__))
        starts = accumulate(np.bincount(owners.ravel(), minlength=number).tolist(), initial=0)
        tables = (tuple(each.ravel().tolist()) for each in (owners, np.outer(by_row, by_column)))
        return cls(number, next(tables), next(tables), tuple(starts), rows, columns, height, width)
