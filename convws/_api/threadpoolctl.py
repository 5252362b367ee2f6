"""Letting `threadpoolctl.threadpool_limits` limit convws, where that package is installed."""

import contextlib

from convws._core.threads import MAX_THREADS, get_num_threads, set_num_threads
from convws._version import __version__


def register_with_threadpoolctl() -> None:
    with contextlib.suppress(ImportError):  # it is missing, or older than 3.2
        from threadpoolctl import LibController, register

        class Controller(LibController):
            user_api = internal_api = "convws"
            # It finds controllers only through loaded libraries. convws has none of its own, and
            # NumPy's is there before any kernel is.
            filename_prefixes = ("_multiarray_umath",)

            def get_num_threads(self) -> int:
                return get_num_threads()

            def set_num_threads(self, num_threads: int) -> None:
                set_num_threads(max(1, min(num_threads, MAX_THREADS)))

            def get_version(self) -> str:
                return __version__

        register(Controller)
