"""Turning some samples channels-last in the workspace, before or after the transforms.

Under a large stride or dilation, a patch of a channels-first array is copied an element at a time.
Transposing whole rows once costs far less.
"""

import math
from collections.abc import Callable

from convws._core.geometry import Layout, Problem
from convws._core.plan import Buffer, total_bytes
from convws._cpu import machine
from convws._cpu.im2col import columns
from convws._cpu.im2col.forward import over_batch
from convws._cpu.pack.blocks import is_channels_last
from convws._cpu.pack.copies import Action
from convws._cpu.pack.taps import phase_dilation
from convws._cpu.schedule import Schedule, in_turn

_LEAST_STEP = 3  # vectors reach a step of 2 nearly as fast
_L3_SHARE = 8  # the copies of several samples stay within this many times L2


def _steps(problem: Problem) -> dict[str, int]:
    """Return how far apart the elements of a patch's row lie."""
    last = problem.geometry.axes[-1]
    if problem.geometry.transposed:
        jump = phase_dilation(last)
        return {"x": jump, "y": jump * last.stride}
    return {"x": last.stride * last.dilation, "y": last.dilation}


def through_pixels(
    problem: Problem, budget: float, threads: int, inner: Callable[[Problem, float, int], Schedule]
) -> Schedule | None:
    """Return None if no array needs it, or if a sample would take more than half of the budget."""
    geometry, dtype = problem.geometry, problem.dtype
    shapes = {"x": geometry.input_shape[1:], "y": geometry.output_shape[1:]}
    shapes = {
        name: shapes[name]
        for name, step in _steps(problem).items()
        if step >= _LEAST_STEP
        and shapes[name][0] >= 4
        and not is_channels_last(getattr(problem, name))
    }
    sample_bytes = sum(map(math.prod, shapes.values())) * dtype.itemsize
    if not shapes or sample_bytes > budget / 2:
        return None
    room = min(budget / 2, _L3_SHARE * machine.current.l2_bytes)
    # Equal tiles of the batch want their weights in the same form.
    most = int(max(1, min(room // sample_bytes, geometry.batch)))
    samples = next(n for n in range(most, 0, -1) if geometry.batch % n == 0)
    buffers = {
        f"{name} pixels": Buffer(f"{name} pixels", (samples, *s[1:], s[0]), dtype)
        for name, s in shapes.items()
    }
    left = budget - total_bytes(buffers.values())

    def for_samples(part: Problem) -> Schedule:
        before, after, layouts = [], [], {}
        for name, shape in shapes.items():
            layouts[name] = Layout.channels_last(dtype, (samples, *shape))
            arguments = (part.geometry.batch, *shape), getattr(part, name), dtype, left, threads
            if name == "x":
                load = columns.store(*arguments, action=Action.LOAD, is_pixels=True)
                before.append(load.bound(y="x pixels"))
            else:
                store = columns.store(*arguments, part.epilogue, is_pixels=True)
                after.append(store.bound(x="y", y="y pixels"))
        turned = part._replace(
            x=layouts.get("x", part.x),
            y=layouts.get("y", part.y),
            epilogue=None if after else part.epilogue,
        )
        product = inner(turned, left, threads).bound(**{name: f"{name} pixels" for name in shapes})
        return in_turn(*before, product, *after)

    return over_batch(problem, samples, for_samples).holding(**buffers)
