"""The structs that Winograd's forward kernel reads."""

from collections.abc import Sequence
from typing import NamedTuple

from convws._cpu.jit.compiler import Kernel
from convws._cpu.micro.gemm import Microkernels
from convws._cpu.pack.grid import Split
from convws._cpu.scratch import PerThread
from convws._cpu.winograd.filters import Filters, PackedPanels
from convws._cpu.winograd.patches import Patches, Transformer
from convws._cpu.winograd.suspects import Check


class MatrixA(NamedTuple):
    """The transformed inputs, `[point][tile][replica][channel]`."""

    offset: int  # bytes after the sums; if just one point, sums overwrite inputs already used
    point_pitch: int
    tile_pitch: int
    replica_pitch: int
    is_far: int  # whether they overflow L2, so that their transform prefetches


class MatrixC(NamedTuple):
    """The sums before the output transform, `[point][panel][tile][output channel]`."""

    point_pitch: int
    panel_pitch: int


class MatrixB(NamedTuple):
    """The transformed weights, `[panel][point][channel][replica][output channel]`."""

    packed: PackedPanels  # unless transformed, a task transforms one block of one panel at a time
    point_pitch: int
    is_far: int  # whether the weights overflow L2, so that each product prefetches the next one's


class WinogradBuffers(NamedTuple):
    transformed: PerThread  # the sums, and then the inputs
    panel: PerThread
    pixels: PerThread
    statistics: PerThread  # two maps of sums, then the inputs' statistics for each patch
    peaks: PerThread  # while inputs are transformed, it holds their squares instead
    suspects: PerThread
    filters: PerThread
    bias: PerThread
    tables: PerThread
    marks: PerThread  # the marks, and then the fallback's tables
    copy_lists: PerThread  # the input's, then one for each patch's output
    queue: PerThread


class WinogradJob(NamedTuple):
    patches: Patches
    patch_block: int
    outputs: Split  # a group's output channels, a block to a task
    inputs: Split  # a group's input channels, a block to a product
    panel_block: int  # panels that are summed before any is transformed back
    source: Transformer
    loaded: Transformer  # what is packed at once: one plane of a stack, or else as `source`
    result: Transformer
    filters: Filters
    check: Check
    a: MatrixA
    b: MatrixB
    c: MatrixC
    kernels: Microkernels
    narrow_kernels: Microkernels  # the kernels for a group's last panel
    fallback: Kernel
    direct_kernel: Kernel
    direct_rows: int  # pixels that the fallback sums at a time
    buffers: WinogradBuffers


class PhaseJobs(NamedTuple):
    """One job, or one for each stride phase. Those differ only in their weights and results."""

    phases: Sequence[WinogradJob]


class Channels(NamedTuple):
    """Output channels of one group."""

    group: int
    first: int
    stop: int
