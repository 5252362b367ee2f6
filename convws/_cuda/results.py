"""The arrays that callers get: Numba's, but safe to use while their kernels are still queued.

Numba's class forgets its stream in `reshape`, returns from copies to the host before they are done,
and works on whichever GPU is current. PyTorch ignores the stream that an array names.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from convws._core.loading import load
from convws._cuda.ordering import read_stream, stream_users
from convws._cuda.runtime import LEGACY_STREAM, Gpu
from convws._cuda.tiles import SIMULATED

_METHODS = (
    "__getitem__ __setitem__ copy_to_device getitem ravel reshape setitem squeeze transpose view"
)


def as_result(gpu: Gpu, array: Any) -> Any:
    """Return `array`, a new Numba array on `gpu`, after changing its class."""
    if not SIMULATED:
        array.__class__ = _result_class(gpu)
    return array


def _handle(stream: Any) -> int:
    return read_stream(stream) or LEGACY_STREAM


def _torchs_stream(gpu: Gpu) -> int | None:
    if (torch := sys.modules.get("torch")) is None:
        return None
    if not torch.cuda.is_initialized():  # asking would initialise it
        return LEGACY_STREAM
    return _handle(torch.cuda.current_stream(gpu.ordinal).cuda_stream)


@functools.cache
def _result_class(gpu: Gpu) -> Any:
    base: Any = load("numba.cuda.cudadrv.devicearray").DeviceNDArray

    class DeviceNDArray(base):
        _convws_interface = base.__cuda_array_interface__  # for readers that heed its stream

        @property
        def __cuda_array_interface__(self) -> Any:
            """The reader may be `torch.as_tensor`."""
            if (stream := _torchs_stream(gpu)) is not None:
                self._make_ready_on(stream)
            return self._convws_interface

        def _make_ready_on(self, stream: int) -> None:
            if stream != (own := _handle(self.stream)):
                with gpu:
                    # A wait across the edge of a capture would break the capture.
                    if gpu.is_capturing(own) == gpu.is_capturing(stream):
                        stream_users(gpu).order(own, stream)

        def _default_stream(self, stream: Any) -> Any:
            """Numba calls this in every method that takes a stream, but for `bind`."""
            if stream:
                self._make_ready_on(_handle(stream))
            return stream or self.stream

        def _adopt(self, value: Any) -> Any:
            if isinstance(value, base):
                as_result(gpu, value).stream = value.stream or self.stream
            return value

        def _do_getitem(self, item: Any, stream: Any = 0) -> Any:
            if self._dummy[item].is_array:
                return super()._do_getitem(item, stream)
            # An element is copied to the host, and only a copy with no stream is waited for.
            self.bind(stream)._make_ready_on(LEGACY_STREAM)
            return base._do_getitem(super().bind(), item)

        def bind(self, stream: Any = 0) -> Any:
            return super().bind(self._default_stream(stream))

        def split(self, section: int, stream: Any = 0) -> Iterator[Any]:
            return map(self._adopt, super().split(section, stream))

        def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
            if stream or not self.size:
                return super().copy_to_host(ary, stream)
            with gpu:
                host = super().copy_to_host(ary)
                gpu.synchronize(_handle(self.stream))
            return host

    def on_its_gpu(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(self: DeviceNDArray, *arguments: Any, **keywords: Any) -> Any:
            with gpu:
                return self._adopt(method(self, *arguments, **keywords))

        return wrapper

    for name in _METHODS.split():
        setattr(DeviceNDArray, name, on_its_gpu(getattr(base, name)))
    return DeviceNDArray
