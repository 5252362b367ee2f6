"""What the tasks of Winograd's forward kernel are told."""

from typing import NamedTuple

from convws._cpu.jit.compiler import Kernel
from convws._cpu.micro.gemm import Microkernels
from convws._cpu.pack.grid import Split
from convws._cpu.pack.taps import Taps
from convws._cpu.scratch import PerThread
from convws._cpu.winograd.filters import Filters
from convws._cpu.winograd.patches import Patches, Transformer
from convws._cpu.winograd.suspects import Check


class Inputs(NamedTuple):
    """Matrix A, `[point][tile][replica][channel]`."""

    taps: Taps
    offset: int  # from the sums; if by only one point, each point's sums overwrite spent inputs
    point_pitch: int
    tile_pitch: int
    replica_pitch: int


class Sums(NamedTuple):
    """Matrix C, `[point][panel][tile][output channel]`."""

    point_pitch: int
    panel_pitch: int


class Weights(NamedTuple):
    """Matrix B, `[panel][point][channel][replica][output channel]`."""

    taps: Taps
    is_packed: int  # or else each task transforms one block of one panel at a time
    offset: int  # among the packed weights of all phases
    point_pitch: int
    is_far: int  # they do not stay in L2, so each product fetches the next one's


class Buffers(NamedTuple):
    transformed: PerThread  # the sums, and then the inputs
    panel: PerThread
    pixels: PerThread
    statistics: PerThread  # two maps of sums, then the inputs' statistics for each patch
    peaks: PerThread
    suspects: PerThread
    filters: PerThread
    bias: PerThread
    tables: PerThread
    marks: PerThread  # and after them, the fallback's tables
    copy_lists: PerThread  # the input's, then one for each patch's output
    queue: PerThread


class WinogradJob(NamedTuple):
    patches: Patches
    patch_block: int
    outputs: Split  # channels of a group, by the task
    inputs: Split  # by the product
    panel_block: int  # summed before they are transformed back
    source: Transformer
    result: Transformer
    filters: Filters
    check: Check
    a: Inputs
    b: Weights
    c: Sums
    kernels: Microkernels
    narrow_kernels: Microkernels  # for a group's last panel
    fallback: Kernel
    direct_rows: int  # pixels that it sums at a time
    buffers: Buffers


class Channels(NamedTuple):
    """Output channels of one group."""

    group: int
    first: int
    stop: int
