"""Runs a kernel's compiled PTX on the CPU, on NumPy arrays, checking every memory access.

Unlike Numba's simulator, this has the compiler's integer widths, and finds races that happen not
to change the result. It says nothing about speed, streams or the driver.
"""

import ctypes
import math
import tempfile
from ctypes import c_char_p, c_uint32, c_uint64
from functools import cache
from pathlib import Path

import numpy as np

from offline import run_program
from ptx_to_c import Translation

GRID_LIMITS = (2**31 - 1, 65535, 65535)
BLOCK_LIMITS = (1024, 1024, 64)
MAX_THREADS = 1024
ARRAY_SPACING = 2**40  # so that not even a wrapped 32-bit index reaches the next array
GCC_FLAGS = "-O1 -march=native -fwrapv -fno-strict-aliasing -ffp-contract=off -shared -fPIC"

# These mirror ptx_runtime.h.
SPACES = ("generic", "global", "shared", "local", "const")
HISTORY_BYTES = 16


class Region(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint64) for name in ("address", "size", "space", "writable", "data", "history")
    )


class Fault(ctypes.Structure):
    _fields_ = (
        ("what", c_char_p),
        ("statement", c_uint32),
        ("block", c_uint32 * 3),
        ("thread", c_uint32 * 3),
    )


class KernelFault(AssertionError):
    """The kernel did something that a GPU forbids or leaves undefined."""


class Kernel:
    """`Kernel(ptx)(grid, block, *args)` launches with arguments like those given to `ptx_of`.

    The kernel may touch only the bytes of the arrays passed, and write only to writable ones.
    """

    def __init__(self, ptx, takes_pointers=False):
        self._translation, self._library = build(ptx)
        self._takes_pointers = takes_pointers
        self.parameter_bytes = self._translation.parameter_bytes

    def __call__(self, grid, block, *args):
        grid, block = launch_shape(grid, block)
        leaves = list(flatten(args))
        arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        memory = Memory(self._translation, arrays)
        fault = Fault()
        self._library.launch(
            c_array(c_uint32, grid),
            c_array(c_uint32, block),
            c_array(c_uint64, self._parameters(leaves, iter(memory.array_addresses))),
            c_array(Region, [*memory.regions, Region()]),
            ctypes.byref(fault),
        )
        if fault.what:
            raise KernelFault(
                f"{fault.what.decode()} at `{self._translation.statements[fault.statement]}`, "
                f"in thread {tuple(fault.thread)} of block {tuple(fault.block)}"
            )

    def _parameters(self, leaves, addresses):
        fields = []
        for leaf in leaves:
            if isinstance(leaf, np.ndarray) and self._takes_pointers:
                fields.append(next(addresses))
            elif isinstance(leaf, np.ndarray):
                # Numba's array structure, which opens with two pointers that kernels do not use.
                fields += [0, 0, leaf.size, leaf.itemsize, next(addresses)]
                fields += [*leaf.shape, *leaf.strides]
            else:
                fields.append(leaf)
        values = [np.asarray(field).tobytes() for field in fields]
        given, expected = list(map(len, values)), self.parameter_bytes
        if given != expected:
            raise TypeError(f"the kernel takes parameters of {expected} bytes, not {given}")
        return [int.from_bytes(value, "little") for value in values]


class Memory:
    """The address space of one launch. It keeps alive what its regions point to."""

    def __init__(self, translation, arrays):
        self.regions, self.array_addresses = [], []
        self._element_bytes = translation.element_bytes
        self._buffers = []
        for space, address, content in translation.variables.values():
            data = self._keep(np.frombuffer(content, np.uint8).copy())
            writable = space in ("shared", "local")
            self._add(address, len(content), space, writable, data, self._history(len(content)))

        # Arrays that overlap share a history, so that a race between them is seen.
        spans = merge_overlaps(map(np.lib.array_utils.byte_bounds, arrays))
        histories = {start: self._history(stop - start) for start, stop in spans}
        for index, array in enumerate(arrays, 1):
            if not array.flags.c_contiguous:
                raise TypeError("arrays must be contiguous, as ptx_of compiles for")
            data = array.ctypes.data
            start = max(start for start in histories if start <= data)
            history = histories[start] + (data - start) // self._element_bytes * HISTORY_BYTES
            address = index * ARRAY_SPACING + data % 256  # as aligned as the array itself
            self.array_addresses.append(address)
            self._add(address, array.nbytes, "global", array.flags.writeable, data, history)

    def _add(self, address, size, space, writable, data, history):
        self.regions.append(Region(address, size, SPACES.index(space), writable, data, history))

    def _history(self, nbytes):
        return self._keep(np.zeros((nbytes // self._element_bytes + 1) * HISTORY_BYTES, np.uint8))

    def _keep(self, buffer):
        self._buffers.append(buffer)
        return buffer.ctypes.data


@cache
def build(ptx):
    translation = Translation(ptx)
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(directory, "kernel.c"), Path(directory, "kernel.so")
        source.write_text(translation.source)
        include = f"-I{Path(__file__).parent}"
        run_program("gcc", *GCC_FLAGS.split(), include, source, "-o", library, "-lm")
        # PyDLL holds the GIL during a launch, whose state is in static variables.
        return translation, ctypes.PyDLL(str(library))


def launch_shape(grid, block):
    grid, block = ((*map(int, np.atleast_1d(sizes)), 1, 1)[:3] for sizes in (grid, block))
    fits = all(1 <= n <= limit for n, limit in zip(grid + block, GRID_LIMITS + BLOCK_LIMITS))
    if not fits or math.prod(block) > MAX_THREADS:
        raise KernelFault(f"a GPU cannot launch a grid of {grid} with blocks of {block}")
    return grid, block


def flatten(args):
    for argument in args:
        if isinstance(argument, tuple):
            yield from flatten(argument)
        else:
            yield argument


def merge_overlaps(spans):
    merged = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


def c_array(c_type, values):
    return (c_type * len(values))(*values)
