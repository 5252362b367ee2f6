"""Telling the caller how far a job has come."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from convws._core.loading import load

Report = Callable[[int, int], object]
Progress = Report | bool | None

_UNITS = 10**6


@contextlib.contextmanager
def reporter(progress: Progress) -> Iterator[Report]:
    """Yield the function to report to: the caller's, one that draws a bar, or an idle one."""
    if callable(progress):
        yield progress
    elif progress is None or progress is False:
        yield lambda done, total: None
    elif progress is True:
        with _new_bar() as bar:

            def draw(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield draw
    else:
        raise TypeError(f"progress must be a function of (done, total) or True, got {progress!r}")


def share_of(report: Report | None, index: int, count: int) -> Report | None:
    """Return what one of so many equal parts of a job reports to, whatever its own total."""
    if not report:
        return None
    return lambda done, total: report(index * _UNITS + _UNITS * done // total, count * _UNITS)


def _new_bar() -> Any:
    try:
        tqdm = load("tqdm.auto").tqdm
    except ImportError:
        raise ImportError("progress=True draws its bar with tqdm: pip install tqdm") from None
    return tqdm(desc="convws")
