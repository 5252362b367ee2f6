"""A pytest plugin that runs the GPU tests with no GPU: `pytest -m gpu -p emulated_gpu`.

It gives `stub_driver` memory, and runs each kernel's PTX on the CPU. Work runs only once the host
waits for it, and streams take turns, so a missing wait gives wrong values. This shows that the
tests work. It does not show that a real driver agrees.
"""

import bisect
import ctypes
import functools
import os
from collections import defaultdict, deque
from ctypes import c_uint64

import numpy as np
import pytest

import ptx_runner
from convws._cuda import compiler
from stub_driver import FIRST_ADDRESS, StubDriver, give, small


class EmulatedDriver(StubDriver):
    """The only argument of a piece of work is the function that does it."""

    def __init__(self):
        super().__init__()
        self._memory, self._libraries = {}, {}
        self._pending = defaultdict(deque)  # by stream

    def queue(self, stream, kind, *arguments, name=""):
        work = super().queue(stream, kind, *arguments, name=name)
        if stream not in self.capturing:
            self._pending[work.stream].append(work)
        return work

    def _host_waits_for(self, clock):
        super()._host_waits_for(clock)
        while due := [work for work in self._next_of_each_stream() if precedes(work, clock)]:
            for work in due:
                if not any(precedes(other, work.clock) for other in due if other is not work):
                    self._pending[work.stream].popleft().arguments[0]()

    def _next_of_each_stream(self):
        return [queue[0] for queue in self._pending.values() if queue]

    def _bytes_from(self, address):
        """The rest of the allocation that holds `address`."""
        starts = sorted(self._memory)
        start = starts[bisect.bisect(starts, address) - 1]
        assert 0 <= address - start < self._memory[start].size, f"{address:#x} is not allocated"
        return self._memory[start][address - start :]

    def cuMemAlloc(self, pointer, nbytes):
        super().cuMemAlloc(pointer, nbytes)
        self._memory[c_uint64.from_address(pointer).value] = np.full(nbytes, 255, np.uint8)  # NaN

    def cuMemFree(self, address):
        self.cuCtxSynchronize()
        super().cuMemFree(address)
        del self._memory[address]

    def _copy(self, kind, address, nbytes, host, stream):
        """Only pinned memory is read or written after the call has returned."""
        host_bytes = np.frombuffer((ctypes.c_byte * nbytes).from_address(host), np.uint8)
        is_pinned = self._is_pinned(host, nbytes)
        if kind == "upload":
            source = host_bytes if is_pinned else host_bytes.copy()
            return self.queue(
                stream, kind, lambda: np.copyto(self._bytes_from(address)[:nbytes], source)
            )
        work = self.queue(
            stream, kind, lambda: np.copyto(host_bytes, self._bytes_from(address)[:nbytes])
        )
        if not is_pinned:
            self._host_waits_for(work.clock)
        return work

    def cuLibraryLoadData(self, library, code, jit, jit_values, jits, options, values, count):
        give(library, handle := next(self._handles))
        self._libraries[handle] = ptx_runner.Kernel(ctypes.string_at(code).decode(), True)

    def cuLibraryGetKernel(self, kernel, library, name):
        give(kernel, library)

    def cuLaunchKernel(self, kernel, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        kernel, shape = self._libraries[kernel], [small(n) for n in (gx, gy, gz, bx, by, bz)]
        places = (c_uint64 * len(kernel.parameter_bytes)).from_address(parameters)
        words = [
            np.frombuffer(ctypes.string_at(place, size), f"i{size}")[0]
            for place, size in zip(places, kernel.parameter_bytes)
        ]
        self.queue(stream, "kernel", functools.partial(self._run, kernel, shape, words))

    def _run(self, kernel, shape, words):
        args = [self._bytes_from(int(word)) if word >= FIRST_ADDRESS else word for word in words]
        kernel(shape[:3], shape[3:], *args)


def precedes(work, clock):
    return work.clock[work.stream] <= clock[work.stream]


driver = EmulatedDriver().install()


@pytest.fixture(scope="session", autouse=True)
def load_kernels_as_ptx():
    """They get a cache of their own, where no real GPU will find them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONVWS_CACHE_DIR", os.path.join(os.environ["CONVWS_CACHE_DIR"], "emulated"))
        patch.setattr(compiler, "assemble", lambda ptx, _: compiler.Binary(b"", ptx.encode()))
        yield


def pytest_collection_modifyitems(items):
    for item in items:
        item.module.SLOW_BATCH = 1  # here all work is late, however little there is
