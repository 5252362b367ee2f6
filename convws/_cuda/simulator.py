"""A GPU under NUMBA_ENABLE_CUDASIM=1: host memory, and work that is done when it is queued."""

import ctypes
import math
import threading
from typing import Any

import numpy as np

from convws._core.arrays import Array
from convws._core.geometry import DType, Shape
from convws._cuda import compiler
from convws._cuda.runtime import Addresses, Gpu, Launcher
from convws._cuda.schedule import Launch, Span

_simulator = threading.RLock()  # the simulator's state is global


def _memory_at(address: int, shape: Shape, dtype: DType, owner: Any = None) -> Array:
    memory: Any = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    memory.owner = owner
    return np.ndarray(shape, dtype, memory)


class _IdleDriver:
    """Every call succeeds, and gives zero."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: (0, 0)


class SimulatedGpu(Gpu):
    _driver = _IdleDriver()

    def locate(self, address: int) -> int:
        return 0

    def kernel(self, variant: compiler.Variant) -> Any:
        return self._cuda.jit(compiler.function_of(variant.kernel))

    def free_dropped(self) -> None:
        pass

    def allocate(
        self, shape: Shape, dtype: DType, stream: int = 0, stream_owner: Any = None
    ) -> Any:
        return self._cuda.device_array(shape, dtype)

    def view(self, address: int, shape: Shape, dtype: DType, owner: Any, stream: int) -> Any:
        return self._cuda.cudadrv.devicearray.FakeCUDAArray(
            _memory_at(address, shape, dtype, owner)
        )

    def pinned(self, size: int, dtype: DType) -> Array:
        return np.empty(size, dtype)

    def upload(self, host: Array, address: int, stream: int) -> None:
        _memory_at(address, host.shape, host.dtype)[...] = host

    def download(self, address: int, host: Array, stream: int) -> None:
        host[...] = _memory_at(address, host.shape, host.dtype)

    def prepare(self, launch: Launch) -> Launcher:
        kernel = self.kernel(compiler.Variant.of(launch))

        def run(addresses: Addresses, stream: int) -> None:
            def bind(span: Span) -> Any:
                address = addresses[span.name] + span.start * span.dtype.itemsize
                return self.view(address, (span.size,), span.dtype, None, stream)

            args = [bind(arg) if isinstance(arg, Span) else arg for arg in launch.args]
            with _simulator:
                kernel[launch.grid, launch.threads](*args)

        return run
