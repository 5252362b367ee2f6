"""Which inputs a range of outputs needs, along one axis of a sliding window."""

import functools

from convws._core.geometry import Axis, ceil_div


def window_of(axis: Axis, outputs: range, transposed: bool) -> tuple[range, Axis]:
    """Return the inputs that these outputs depend on, and the axis that joins the two."""
    if transposed:
        first = ceil_div(outputs.start + axis.before - axis.span + 1, axis.stride)
        last = max(first, (outputs[-1] + axis.before) // axis.stride)
        before = outputs.start + axis.before - first * axis.stride
    else:
        first = outputs.start * axis.stride - axis.before
        last = outputs[-1] * axis.stride - axis.before + axis.span - 1
        before = 0
    window = range(first, last + 1)
    return window, axis._replace(size=len(window), output=len(outputs), before=before, mode="zeros")


@functools.lru_cache(maxsize=1024)  # a deep model's layers ask the same
def clipped_window(axis: Axis, outputs: range, transposed: bool = False) -> tuple[range, Axis]:
    """Return a window inside the input, which the new axis pads just as the whole is padded.

    Circular padding has no such window.
    """
    window, local = window_of(axis, outputs, transposed)
    low, high = window.start, window.stop
    if axis.mode in ("reflect", "symmetric"):
        low, high = min(low, 2 * axis.size - high - 1), max(high, 1 - low)
    low = min(max(low, 0), axis.size - 1)
    inside, skipped = range(low, min(max(high, low + 1), axis.size)), low - window.start
    before = local.before + (-skipped * axis.stride if transposed else skipped)
    return inside, local._replace(size=len(inside), before=before, mode=axis.mode)


@functools.lru_cache(maxsize=1024)  # all the tiles of a band ask the same
def runs_read(axis: Axis, elements: range, transposed: bool) -> list[range]:
    """Return the parts of a window that some tap meets. A wide dilation leaves gaps."""
    runs: list[range] = []
    for tap in reversed(range(axis.kernel)) if transposed else range(axis.kernel):
        offset = tap * axis.dilation - axis.before
        if transposed:
            start = ceil_div(elements.start - offset, axis.stride)
            stop = ceil_div(elements.stop - offset, axis.stride)
        else:
            start, stop = (
                elements.start * axis.stride + offset,
                elements[-1] * axis.stride + offset + 1,
            )
        if runs and start <= runs[-1].stop:
            start = runs.pop().start
        runs.append(range(start, stop))
    return runs
