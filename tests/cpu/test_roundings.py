"""Winograd's error bound, against the worst that the transforms' roundings can do to one tile."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from convws._cpu import machine
from convws._cpu.jit.compiler import kernel
from convws._cpu.jit.simd import Vector, linear_map, load, registers, store
from convws._cpu.launch import Launch
from convws._cpu.operands import ConvOperands, conv_operands
from convws._cpu.program import Program
from convws._cpu.schedule import single
from convws._cpu.scratch import Scratch
from convws._cpu.winograd.groups import PointGroups
from convws._cpu.winograd.matrices import (
    MOST_TAPS,
    POINT_COUNTS,
    equal_points,
    matrix,
    steps_of,
)
from convws._cpu.winograd.roundings import transform_errors
from convws._cpu.winograd.transforms import Values

SIDES = [(n, taps) for n in POINT_COUNTS for taps in range(2, min(n, MOST_TAPS + 1))]
TILES = [
    *(((1, 1), side) for side in SIDES),
    *((side, side) for side in SIDES if side[0] < 8),
    *[((8, 3), (6, 3)), ((4, 2), (8, 5)), ((6, 3), (1, 1)), ((10, 7), (1, 1))],
]


def transformed(role, side, values, axis, fuses, rounded):
    """Run the steps along an axis, with `rounded` applied wherever the kernel rounds."""
    registers = list(np.moveaxis(values, axis, 0))
    for terms in steps_of(role, *side, side[0]):
        total = None
        for factor, index in terms:
            term = factor * registers[index]
            if float(np.float32(factor)) != factor:
                term = rounded(term)
            if math.log2(abs(factor)) % 1 and (total is None or not fuses):
                term = rounded(term)
            total = term if total is None else rounded(total + term)
        registers.append(total)
    return np.moveaxis(registers[-len(matrix(role, *side)) :], 0, axis)


def worst_and_bound(sides, fuses, x, w):
    """In units of u. Arrays are `[tile][the value, then each rounding's error][row][column]`."""

    def run(room):
        slots = itertools.count(1)

        def rounded(values):
            values = values.copy()
            for line in range(values.shape[2]):
                if (slot := next(slots)) <= room:
                    values[:, slot, line] += values[:, 0, line]
            return values

        def both(role, values, axes):
            for axis in axes:
                values = transformed(role, sides[axis], values, axis + 2, fuses, rounded)
            return values

        inputs, weights = (np.pad(v[:, None], [(0, 0), (0, room), (0, 0), (0, 0)]) for v in (x, w))
        v, u = both("input", inputs, (0, 1)), both("weights", weights, (0, 1))
        products = u * v[:, :1] + u[:, :1] * v
        products[:, 0] /= 2
        return u[:, 0], v[:, 0], both("output", products, (1, 0)), next(slots)

    u, v, y, _ = run(run(0)[-1])
    errors = transform_errors(*sides, fuses)
    norms = np.sqrt((w**2).sum((1, 2))) * np.abs(x).max((1, 2))
    last = norms + errors.peak_share * np.abs(u * v).max((1, 2))
    bound = last[:, None, None] * np.outer(errors.row_growth, errors.column_growth)
    a, b = (np.abs(matrix("output", *side)) for side in sides)
    for rows, columns in itertools.product(*(equal_points(count) for count, _ in sides)):
        own = math.prod(np.sqrt((z[:, rows][:, :, columns] ** 2).sum((1, 2))) for z in (u, v))
        bound += errors.roundings * own[:, None, None] * np.outer(a[:, rows[0]], b[:, columns[0]])
    return np.abs(y[:, 1:]).sum(1), bound


@pytest.mark.parametrize("fuses", [True, False])
@pytest.mark.parametrize("sides", TILES, ids=str)
def test_no_choice_of_roundings_passes_the_bound(sides, fuses):
    rng, (points, taps) = np.random.default_rng(0), zip(*sides)
    x, w = rng.choice([-1.0, 1.0], (24, *points)), rng.normal(size=(24, *taps))
    for _ in range(8):  # keep the worst few, and vary them
        shares = np.divide(*worst_and_bound(sides, fuses, x, w)).max((1, 2))
        assert shares.max() <= 1
        best = np.resize(np.argsort(-shares)[:4], len(x))
        x, w = x[best], w[best]
        x[4:] *= rng.choice([1, -1], x[4:].shape, p=[0.85, 0.15])
        w[4:] += rng.normal(size=w[4:].shape) / 2
    assert shares.max() > (0.4 if 1 in points else 0.15)  # nor is the bound idle


@pytest.mark.parametrize("sides", TILES, ids=str)
def test_the_bound_is_convex_along_each_axis(sides):
    errors = transform_errors(*sides, True)
    points = (factors for side in sides for factors in np.abs(matrix("output", *side)).T)
    for factors in (errors.row_growth, errors.column_growth, *points):
        assert np.diff(factors, 2).min(initial=0) > -1e-9


@kernel
def input_and_output_steps(role):
    kind, outputs = Vector(np.dtype("float32"), 1), len(matrix(role, 7, 3))
    apply = linear_map(steps_of(role, 7, 3, 7), 7, outputs)

    def steps(job: Values, operands: ConvOperands, index: int, slot: int) -> None:
        values = registers(kind, 7)
        for i in range(7):
            values[i] = load(kind, operands.x + index * job.pitch + 4 * i)
        apply(values)
        for i in range(outputs):
            store(operands.y + index * job.pitch + 4 * i, values[i])

    return steps


@pytest.mark.skipif(not machine.current.fuses, reason="it emulates fused multiply-adds")
@pytest.mark.parametrize("role", ["input", "output"])
def test_compiled_steps_round_just_where_the_bound_expects(role):
    x = np.random.default_rng(0).standard_normal((50, 7), "float32")
    y, task = np.zeros_like(x), input_and_output_steps(role)
    launch = Launch(task, Values(0, 28, 0, 0), conv_operands("x", "y"), len(x), Scratch(1), 1)
    Program(single(launch)).run({"x": x.ctypes.data, "y": y.ctypes.data})

    def nearest(value):
        return Fraction(float(np.float32(float(value))))

    outputs = len(matrix(role, 7, 3))
    for given, found in zip(x.tolist(), y.tolist()):
        exact = list(map(Fraction, given))
        for terms in steps_of(role, 7, 3, 7):
            exact.append(0)
            for factor, index in terms:
                exact[-1] = nearest(exact[-1] + nearest(factor) * exact[index])
        assert found[:outputs] == exact[-outputs:]


@pytest.mark.parametrize("number", [4, 9])
@pytest.mark.parametrize("sides", TILES, ids=str)
def test_a_group_has_all_the_points_of_a_magnitude(sides, number):
    groups, owner = PointGroups.of(*sides, number), np.full([count for count, _ in sides], -1)
    owner[groups.rows, groups.columns] = np.repeat(range(number), np.diff(groups.starts))
    assert owner.ravel().tolist() == list(groups.owners)
    weights = np.reshape(groups.weights, owner.shape)
    for rows, columns in itertools.product(*(equal_points(count) for count, _ in sides)):
        assert np.ptp(owner[at := np.ix_(rows, columns)]) == np.ptp(weights[at]) == 0
