"""Calls over `stub_driver`, which importing this installs for the rest of the process."""

import gc
from types import SimpleNamespace

import pytest

import convws
from stub_driver import GPU_BYTES, StubDriver

X, W, Y = (2, 2, 9), (3, 2, 2), (2, 3, 8)
A, B, C = 11, 12, 13  # stream handles
MIB = 2**20

driver = StubDriver().install()
cuda = pytest.importorskip("numba.cuda")  # which looks for a driver at once


class Foreign:
    """An array as CuPy exports it."""

    def __init__(self, shape, address, stream, dtype="<f4", strides=None):
        self.shape, self.address = shape, address
        self.__cuda_array_interface__ = {
            "version": 3, "shape": shape, "typestr": dtype, "data": (address, False),
            "strides": strides, "stream": stream,
        }  # fmt: skip


def operands(x=None, w=None, out=None, gpu=0):
    """Keywords for `conv`, with the stream that each array names."""
    base = gpu * GPU_BYTES + MIB
    return {
        "x": Foreign(X, base, x),
        "w": Foreign(W, 2 * MIB + base, w),
        "out": Foreign(Y, 4 * MIB + base, out),
    }


def work_of(function, *arguments, **keywords):
    start = len(driver.work)
    function(*arguments, **keywords)
    assert driver.work[start:]
    return driver.work[start:]


def conv(**keywords):
    return work_of(convws.conv, **keywords)


def names(work):
    return [each.name for each in work]


def idle_pool():
    """Return an empty pool, with all earlier work finished and forgotten."""
    driver.finish()
    gc.collect()
    pool = convws.WorkspacePool(device="cuda")
    pool.reserve(SimpleNamespace(workspace_bytes=256))
    pool.trim()
    driver.capacity = GPU_BYTES
    driver.host_waits.clear()
    return pool
