"""Planning for another CPU than this one."""

import contextlib
import functools
import sys

from convws._cpu import machine
from convws._cpu import select as _select  # noqa: F401  (imports every planner)


@functools.cache
def _plan_caches():
    """Those that are bounded. The others hold kernels, which are named by their vector width."""
    modules = [module for name, module in sys.modules.items() if name.startswith("convws.")]
    cached = {f for m in modules for f in vars(m).values() if hasattr(type(f), "cache_info")}
    return [function for function in cached if function.cache_info().maxsize]


def forget_plans():
    for function in _plan_caches():
        function.cache_clear()


@contextlib.contextmanager
def forced_target(name=None, **changes):
    before = machine.current
    machine.current = machine.TARGETS.get(name, before)._replace(**changes)
    forget_plans()
    try:
        yield
    finally:
        machine.current = before
        forget_plans()
