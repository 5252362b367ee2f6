"""Every call to numba-cuda's host API, and what its simulator needs instead.

The rest of the back end knows memory by address and streams by handle.
"""

import contextlib
import ctypes
import functools
import importlib.util
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convws._core.geometry import DType, Shape
from convws._cuda import compiler
from convws._cuda.schedule import DeviceArray, Kernel, Launch

LEGACY_STREAM = 1  # the handle of the default stream; the array interface forbids 0

_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_NOT_READY = 600  # CUDA_ERROR_NOT_READY

_exclusive = threading.RLock()  # for warning filters and the simulator, which are global


class Gpu:
    """One device. Its methods are for use inside `with gpu.active():`."""

    def __init__(self, cuda: Any, ordinal: int) -> None:
        self._cuda, self.ordinal = cuda, ordinal
        self._stream = functools.lru_cache(maxsize=64)(self._wrap_stream)
        self._configured: Any = functools.lru_cache(maxsize=256)(self._configure)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the thread's device, and then restore the caller's."""
        with self._cuda.gpus[self.ordinal]:
            yield

    def locate(self, address: int) -> int:
        """The ordinal of the device, this one or another, that holds `address`."""
        module = self._cuda.cudadrv.driver
        attribute = module.binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(module.driver.cuPointerGetAttribute(attribute, address))

    def allocate(
        self, shape: Shape, dtype: DType, stream: int = 0, stream_owner: Any = None
    ) -> DeviceArray:
        """A new array that names `stream`, if any, and keeps that stream's owner alive."""
        bound: Any = 0
        if stream:
            bound = self._wrap_stream(stream)
            bound.owner = stream_owner
        try:
            return self._cuda.device_array(shape, dtype, stream=bound)
        except self._cuda.cudadrv.driver.CudaAPIError as error:
            if int(error.code) != _OUT_OF_MEMORY:
                raise
            nbytes = math.prod(shape) * dtype.itemsize
            raise MemoryError(f"cuda:{self.ordinal} has no room for {nbytes} bytes") from error

    def free_dropped(self) -> None:
        """Numba only queues a dropped array's memory, and a third-party manager has no queue."""
        manager = self._cuda.current_context().memory_manager
        if (queue := getattr(manager, "deallocations", None)) is not None:
            queue.clear()

    def view(
        self, address: int, shape: Shape, dtype: DType, owner: Any = None, stream: int | None = None
    ) -> DeviceArray:
        """A C-contiguous array at `address`, which keeps `owner` alive."""
        interface = {
            "version": 3,
            "shape": shape,
            "typestr": dtype,  # Numba takes a dtype too, and a string would lose its fields
            "data": (address, False),
            "stream": stream,
        }
        return self._cuda.from_cuda_array_interface(interface, owner, sync=False)

    def upload(self, host: NDArray[Any], address: int, stream: int) -> None:
        """`host` is C-contiguous, and must not change until the stream is synchronised."""
        target = self.view(address, (host.size,), host.dtype)
        target.copy_to_device(host.reshape(-1), stream=self._stream(stream))

    def download(self, address: int, host: NDArray[Any], stream: int) -> None:
        """`host` is C-contiguous, and is complete once the stream is synchronised."""
        source = self.view(address, (host.size,), host.dtype)
        source.copy_to_host(host.reshape(-1), stream=self._stream(stream))

    def launch(self, launch: Launch, stream: int) -> None:
        self._configured(launch.kernel, launch.grid, launch.block, stream)(*launch.args)

    def synchronize(self, stream: int) -> None:
        self._stream(stream).synchronize()

    def new_event(self) -> Any:
        return self._cuda.event(timing=False)

    def record(self, event: Any, stream: int) -> None:
        event.record(self._stream(stream))

    def wait(self, event: Any, stream: int) -> None:
        """Hold back the stream's later work. The host does not wait."""
        event.wait(self._stream(stream))

    def has_happened(self, event: Any) -> bool:
        # `event.query()` would log an error each time the answer is no.
        (status,) = self._cuda.cudadrv.driver.binding.cuEventQuery(event.handle)
        return int(status) != _NOT_READY

    def _wrap_stream(self, handle: int) -> Any:
        return self._cuda.external_stream(handle)

    def _configure(self, kernel: Kernel, grid: Shape, block: Shape, stream: int) -> Any:
        dispatcher = kernel.dispatcher()
        with _exclusive, warnings.catch_warnings():
            # A small layer or budget makes a small grid, which is not the caller's fault.
            warnings.filterwarnings("ignore", "(?s).*Grid size .* under-utilization")
            return dispatcher[grid, block, self._stream(stream)]


class SimulatedGpu(Gpu):
    """Under NUMBA_ENABLE_CUDASIM=1: host memory, and work that is done when it is queued."""

    def locate(self, address: int) -> int:
        return self.ordinal

    def allocate(
        self, shape: Shape, dtype: DType, stream: int = 0, stream_owner: Any = None
    ) -> DeviceArray:
        return self._cuda.device_array(shape, dtype)

    def free_dropped(self) -> None:
        pass

    def view(
        self, address: int, shape: Shape, dtype: DType, owner: Any = None, stream: int | None = None
    ) -> DeviceArray:
        memory: Any = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
        memory.owner = owner
        return self._cuda.cudadrv.devicearray.FakeCUDAArray(np.ndarray(shape, dtype, memory))

    def launch(self, launch: Launch, stream: int) -> None:
        with _exclusive:
            launch.kernel.dispatcher()[launch.grid, launch.block](*launch.args)

    def new_event(self) -> Any:
        return self._cuda.event()

    def has_happened(self, event: Any) -> bool:
        return True

    def _wrap_stream(self, handle: int) -> Any:
        return self._cuda.stream()


@functools.cache
def _all_gpus() -> tuple[Gpu, ...]:
    # Without numba-cuda, `numba.cuda` is missing or is Numba's own deprecated copy.
    if importlib.util.find_spec("numba_cuda") is None:
        raise ImportError(
            "this call runs on CUDA, which needs numba-cuda: install convws[cuda13] or "
            "convws[cuda12], whichever your driver supports"
        )
    cuda = compiler.cuda_module()
    if compiler.SIMULATED:
        return (SimulatedGpu(cuda, 0),)
    if not cuda.is_available():
        reason = str(cuda.cuda_error() or "its compiler library, NVVM, was not found").strip()
        raise RuntimeError(
            "this call needs an NVIDIA GPU and its driver, but numba-cuda cannot use one; to run "
            f"on the CPU, pass NumPy arrays and leave out device. numba-cuda says: {reason}"
        )
    return tuple(Gpu(cuda, ordinal) for ordinal in range(len(cuda.gpus)))


def get_gpu(ordinal: int) -> Gpu:
    gpus = _all_gpus()
    if ordinal >= len(gpus):
        raise ValueError(
            f"device must be one of the {len(gpus)} visible GPUs, got 'cuda:{ordinal}'"
        )
    return gpus[ordinal]


def locate(address: int) -> int:
    return get_gpu(0).locate(address)
