"""Which back end takes a call.

Both offer `convolve`, `differentiate`, `explain`, `explain_backward` and `read_weights`.
"""

from typing import Any

from convws._core.loading import load
from convws._cpu import backend as _cpu_calls
from convws._memory import is_on_gpu
from convws._memory.pool import read_device


def runs_on_gpu(device: Any, *operands: Any) -> bool:
    return (device is not None and read_device(device) is not None) or any(map(is_on_gpu, operands))


def gpu_calls() -> Any:
    return load("convws._cuda.backend")


def back_end(device: Any, *operands: Any) -> Any:
    return gpu_calls() if runs_on_gpu(device, *operands) else _cpu_calls
