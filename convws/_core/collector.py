"""Pausing Python's collector of cycles."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Planning and compiling make so many objects that it would take up to a third of the time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_recent() -> None:
    """Free the cycles among the latest objects, such as a search's caches, even during a pause."""
    gc.collect(0)
