"""The *peak* of a line of outputs: the largest magnitude in the lines of inputs that it reads."""

import math
from collections.abc import Callable

from convws._core.geometry import DType
from convws._core.plan import ALIGNMENT
from convws._cpu.fft.fourier import Fourier
from convws._cpu.fft.tiling import FftTask, FftTiling, load_term
from convws._cpu.jit.compiler import helper
from convws._cpu.jit.simd import (
    Vector,
    absolute,
    larger,
    largest_lane,
    load,
    splat,
    store,
    where_less,
)
from convws._cpu.pack.grid import blocks
from convws._cpu.pack.window import clear


def peak_finder(dtype: DType) -> Callable[..., None]:
    size, lanes = dtype.itemsize, ALIGNMENT // dtype.itemsize
    line, scalar = Vector(dtype, lanes), Vector(dtype, 1)

    @helper
    def find_peaks(tiling: FftTiling, fourier: Fourier, task: FftTask, peaks: int) -> None:
        """Write one for each line of a block, over all terms. A NaN counts as infinite."""
        nbytes, infinity = 2 * fourier.plane_bytes // lanes, splat(line, math.inf)
        clear(peaks, nbytes + ALIGNMENT)
        for term in range(tiling.terms.number):
            for at in range(0, nbytes if load_term(tiling, fourier, task, term) else 0, size):
                sizes = absolute(load(line, task.spare + at * lanes))
                own = splat(scalar, largest_lane(where_less(sizes, infinity, sizes, infinity)))
                store(peaks + at, larger(own, load(scalar, peaks + at)))
        last = len(tiling.terms.taps) - 1
        for axis in range(1, last + 1):
            extent, pitch = tiling.terms.taps[axis].block, tiling.source.axes[axis].pitch
            if axis == last:
                extent, pitch = blocks((extent - 1) * size, ALIGNMENT) + 1, ALIGNMENT
            reach = 1
            while reach < extent:
                shift = min(reach, extent - reach) * pitch // lanes
                for at in range(peaks, peaks + nbytes - shift, ALIGNMENT):
                    store(at, larger(load(line, at), load(line, at + shift)))
                reach *= 2

    return find_peaks
