"""Every call to the driver.

The rest of the back end knows memory by address, and streams and events by handle. Numba is asked
only for the arrays that callers see.
"""

import contextlib
import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from convws._core.arrays import Array
from convws._core.geometry import DType, Layout, Shape
from convws._core.loading import load, shielded
from convws._cuda import compiler
from convws._cuda.schedule import Launch, Span, parameters

LEGACY_STREAM = 1  # the handle of the default stream; the array interface forbids 0

Addresses = Mapping[str, int]
Launcher = Callable[[Addresses, int], None]  # queues one launch on a stream

_OUT_OF_MEMORY, _NOT_READY = 2, 600  # results
_DEVICE_ORDINAL = 9  # an attribute of a pointer
_MAJOR, _MINOR = 75, 76  # attributes of a device
_NO_TIMING, _NON_BLOCKING = 2, 1  # flags of an event and of a stream
_ACTIVE, _RELAXED = 1, 2  # a status and a mode of capture
_NO_DESTRUCTOR_SYNC, _MOVE = 1, 1  # flags for making a user object, and for giving it to a graph

dense_layout = functools.lru_cache(maxsize=1024)(Layout.contiguous)


def _checked(returned: tuple[Any, ...]) -> Any:
    """Return what a call of the driver gives beside its status."""
    if status := returned[0]:
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"the CUDA driver answered {status.name}")
    return returned[-1]


class Event:
    def __init__(self, driver: Any) -> None:
        self.handle = _checked(driver.cuEventCreate(_NO_TIMING))
        weakref.finalize(self, driver.cuEventDestroy, self.handle).atexit = False


class Stream:
    def __init__(self, driver: Any) -> None:
        self.handle = int(_checked(driver.cuStreamCreate(_NON_BLOCKING)))
        weakref.finalize(self, driver.cuStreamDestroy, self.handle).atexit = False


class _PackedLaunch:
    """A launch's parameters as the driver reads them. Only its pointers change between calls."""

    def __init__(self, driver: Any, kernel: Any, launch: Launch) -> None:
        given = list(parameters(launch.args))
        # An integer of 32 bits is the low half of its word.
        words = (0 if isinstance(each, Span) else int(each) for each in given)
        self._words = (ctypes.c_int64 * len(given))(*words)
        first = ctypes.addressof(self._words)
        self._places = (ctypes.c_int64 * len(given))(*range(first, first + 8 * len(given), 8))
        self._pointers = [
            (index, span.name, span.start * span.dtype.itemsize)
            for index, span in enumerate(given)
            if isinstance(span, Span)
        ]
        shape = *launch.grid, 1, launch.threads, 1, 1
        self._launch = functools.partial(driver.cuLaunchKernel, kernel, *shape, 0)
        self._address, self._lock = ctypes.addressof(self._places), threading.RLock()

    def __call__(self, addresses: Addresses, stream: int) -> None:
        with self._lock:
            for index, name, offset in self._pointers:
                self._words[index] = addresses[name] + offset
            _checked(self._launch(stream, self._address, 0))


class Gpu:
    """One device. Its methods are for use inside `with gpu:`, which restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._cuda = ordinal, load("numba.cuda")
        self._kernels: dict[compiler.Variant, Any] = {}

    @functools.cached_property
    def _driver(self) -> Any:
        return load("cuda.bindings.driver")

    @functools.cached_property
    def _context(self) -> Any:
        device = _checked(self._driver.cuDeviceGet(self.ordinal))
        return _checked(self._driver.cuDevicePrimaryCtxRetain(device))

    def __enter__(self) -> None:
        # Numba and cuda-core may replace the top of the stack, so that must be our own.
        _checked(self._driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        _checked(self._driver.cuCtxPopCurrent())

    def locate(self, address: int) -> int:
        """The ordinal of the device, this one or another, that holds `address`."""
        ordinal = ctypes.c_int()
        if status := self._pointer_attribute(ordinal, _DEVICE_ORDINAL, address):
            _checked((self._driver.CUresult(status),))
        return ordinal.value

    @functools.cached_property
    def _pointer_attribute(self) -> Any:
        """The C function, since several releases of its Python wrapper always give device 0."""
        find = load("numba.extending").get_cython_function_address
        parameters = ctypes.POINTER(ctypes.c_int), ctypes.c_int, ctypes.c_uint64
        address = find("cuda.bindings.cydriver", "cuPointerGetAttribute")
        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(address)

    def allocate(
        self, shape: Shape, dtype: DType, stream: int = 0, stream_owner: Any = None
    ) -> Any:
        """A new array that names `stream`, if any, and keeps that stream's owner alive."""
        module, bound = self._cuda.cudadrv.driver, 0
        if stream:
            bound = module.Stream(self._driver.CUstream(stream), external=True)
            bound.owner = stream_owner
        try:
            strides = dense_layout(dtype, shape).strides
            return self._cuda.cudadrv.devicearray.DeviceNDArray(shape, strides, dtype, bound)
        except module.CudaAPIError as error:
            if int(error.code) != _OUT_OF_MEMORY:
                raise
            nbytes = math.prod(shape) * dtype.itemsize
            raise MemoryError(f"cuda:{self.ordinal} has no room for {nbytes} bytes") from error

    def free_dropped(self) -> None:
        """Free the memory of dropped arrays now.

        Numba only queues a dropped array's memory, and a third-party manager has no queue.
        """
        manager = self._cuda.current_context().memory_manager
        if (queue := getattr(manager, "deallocations", None)) is not None:
            queue.clear()

    def view(self, address: int, shape: Shape, dtype: DType, owner: Any, stream: int) -> Any:
        """A C-contiguous array at `address`, which keeps `owner` alive."""
        interface = {
            "version": 3,
            "shape": shape,
            "typestr": dtype,  # Numba takes a dtype too, and a string would lose its fields
            "data": (address, False),
            "stream": stream,
        }
        return self._cuda.from_cuda_array_interface(interface, owner, sync=False)

    def pinned(self, size: int, dtype: DType) -> Array:
        """Host memory that the GPU copies while the host goes on. It is freed with the array."""
        address = _checked(self._driver.cuMemHostAlloc(size * dtype.itemsize, 0))
        memory: Any = (ctypes.c_byte * (size * dtype.itemsize)).from_address(address)
        weakref.finalize(memory, self._free_pinned, address).atexit = False
        return np.frombuffer(memory, dtype)

    def _free_pinned(self, address: int) -> None:
        with self:
            _checked(self._driver.cuMemFreeHost(address))

    def upload(self, host: Array, address: int, stream: int) -> None:
        """`host` is C-contiguous, and must not change until the copy has run."""
        _checked(self._driver.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, stream))

    def download(self, address: int, host: Array, stream: int) -> None:
        _checked(self._driver.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, stream))

    def kernel(self, variant: compiler.Variant) -> Any:
        if variant not in self._kernels:
            shielded(functools.partial(self._load, variant))
        return self._kernels[variant]

    def _load(self, variant: compiler.Variant) -> None:
        driver = self._driver
        with self:  # this may be another thread
            device = _checked(driver.cuCtxGetDevice())
            major, minor = (
                _checked(driver.cuDeviceGetAttribute(driver.CUdevice_attribute(part), device))
                for part in (_MAJOR, _MINOR)
            )
            entry, cubin = compiler.binary_of(variant, (major, minor))
            library = _checked(driver.cuLibraryLoadData(cubin, None, None, 0, None, None, 0))
            kernel = _checked(driver.cuLibraryGetKernel(library, entry))
        self._kernels[variant] = driver.CUfunction(int(kernel))

    def prepare(self, launch: Launch) -> Launcher:
        return _PackedLaunch(self._driver, self.kernel(compiler.Variant.of(launch)), launch)

    def new_stream(self) -> Any:
        return Stream(self._driver)

    def synchronize(self, stream: int) -> None:
        _checked(self._driver.cuStreamSynchronize(stream))

    def is_capturing(self, stream: int) -> bool:
        """Whether its work goes into a graph. The default stream's never does."""
        return stream != LEGACY_STREAM and bool(_checked(self._driver.cuStreamIsCapturing(stream)))

    def capture_of(self, stream: int) -> tuple[int, Any]:
        """The id of the stream's capture, and its graph."""
        returned = self._driver.cuStreamGetCaptureInfo(stream)
        status, capture, graph = _checked((returned[0], returned[1:4]))
        if status != _ACTIVE:
            raise RuntimeError("an earlier error has invalidated this stream's capture")
        return int(capture), graph

    def call_when_destroyed(self, graph: Any, function: Any, argument: int) -> None:
        """`function` is the address of a C function that takes one pointer."""
        owned = _checked(
            self._driver.cuUserObjectCreate(argument, function, 1, _NO_DESTRUCTOR_SYNC)
        )
        _checked(self._driver.cuGraphRetainUserObject(graph, owned, 1, _MOVE))

    @contextlib.contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        """Let this thread allocate and wait during a capture. Numba's frees are put off."""
        exchange = self._driver.cuThreadExchangeStreamCaptureMode
        previous = _checked(exchange(self._driver.CUstreamCaptureMode(_RELAXED)))
        try:
            with self._cuda.defer_cleanup():
                yield
        finally:
            _checked(exchange(previous))

    def new_event(self) -> Any:
        return Event(self._driver)

    def record(self, event: Event, stream: int) -> None:
        _checked(self._driver.cuEventRecord(event.handle, stream))

    def wait(self, event: Event, stream: int) -> None:
        """Hold back the stream's later work. The host does not wait."""
        _checked(self._driver.cuStreamWaitEvent(stream, event.handle, 0))

    def wait_on_host(self, event: Event) -> None:
        _checked(self._driver.cuEventSynchronize(event.handle))

    def has_happened(self, event: Event) -> bool:
        return bool(self._driver.cuEventQuery(event.handle)[0] != _NOT_READY)
