"""Doing without Python's collector of cycles, which is slow, and frees memory late."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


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


def weakly_cached(method: Method, maxsize: int | None = None) -> Method:
    """Cache a bound method, for as long as its object lives. That can keep it without a cycle."""
    weak: Any = weakref.WeakMethod(method)
    return cast(Method, functools.lru_cache(maxsize)(lambda *arguments: weak()(*arguments)))
