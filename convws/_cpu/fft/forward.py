"""The overlap-save kernel.

    for tile, group and block of output channels:          a task
        for output channel:
            for term:
                load the tile's inputs, take out their outliers, and transform them
                spectrum += inputs' spectrum * weights' spectrum
            transform it back, repair it, add the bias, and copy the tile to y

A task of several output channels holds the inputs' spectra from the first.
"""

import math
from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu.fft.error_bound import norm_product
from convws._cpu.fft.fourier import Fourier, from_spectrum, multiply_spectra, to_spectrum
from convws._cpu.fft.magnitudes import Measurer, magnitudes_of
from convws._cpu.fft.repair import InverseResult, Repairer
from convws._cpu.fft.spectra import measured_weights
from convws._cpu.fft.tiling import (
    FftTask,
    FftTiling,
    clear_unless_halted,
    reads_only_zeros,
    store_outputs,
)
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Vector, broadcast, load, store
from convws._cpu.jit.structs import call, local_table, table_address, table_at
from convws._cpu.jit.team import is_halted
from convws._cpu.operands import ConvOperands
from convws._cpu.pack.grid import blocks
from convws._cpu.scratch import PerThread, locate


class FftBuffers(NamedTuple):
    blocks: PerThread  # a spare, and the sum
    held: PerThread  # a block for each term, if a task has several output channels
    taps: PerThread
    suspects: PerThread
    notes: PerThread
    peaks: PerThread
    table: PerThread


class FftJob(NamedTuple):
    fourier: Fourier
    tiling: FftTiling
    inputs: Measurer
    repairer: Repairer
    add_bias: Kernel
    groups: int
    row_block: int
    buffers: FftBuffers


@kernel
def add_bias(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    def add_bias(bias: int, block: int, nbytes: int) -> None:
        value = broadcast(kind, bias)
        for at in range(block, block + nbytes, vector_bytes):
            store(at, load(kind, at) + value)

    return add_bias


@helper
def _correlate(
    job: FftJob, operands: ConvOperands, task: FftTask, row: int, is_first: bool
) -> InverseResult:
    fourier, tiling, block_bytes = job.fourier, job.tiling, job.fourier.block_bytes
    spectra, bound, slot = job.repairer.spectra, job.repairer.bound, task.slot
    total, elements = task.spare + block_bytes, fourier.rows * fourier.columns
    held = locate(job.buffers.held, operands, slot) if job.row_block > 1 else 0
    products, strongest, typical, reach, outliers, gaps = 0, -1, 0.0, 0.0, 0.0, 0.0
    norms = partial_norms = largest_input = total_input = largest_tap = 0.0
    for term in range(tiling.terms.number):
        if is_halted(operands.halt) or reads_only_zeros(tiling, task, term):
            continue
        inputs = held + term * block_bytes if held else task.spare if products else total
        if is_first:
            call(tiling.loader, tiling, fourier, task, term)
            call(job.inputs.kernel, job.inputs, fourier, task.spare, inputs, task.halt)
            if inputs == task.spare:
                table_at(task.loaded)[0] = -1
        index = row * tiling.terms.number + term
        weights = measured_weights(spectra, operands, slot, index)

        x, w = magnitudes_of(fourier, inputs), magnitudes_of(fourier, weights)
        reach += math.inf if w.outliers else x.total * w.total
        outliers, gaps = outliers + x.outliers, gaps + x.has_gap + w.has_gap
        if x.largest:
            for block, is_due in ((inputs, is_first), (weights, index >= spectra.stored)):
                if is_due:
                    to_spectrum(fourier, operands, block)
            multiply_spectra(fourier, operands, inputs, weights, total, products)
            own = norm_product(bound, x, w)
            products, typical, norms = products + 1, math.hypot(typical, own), norms + own
            partial_norms, largest_input = partial_norms + norms, max(largest_input, x.largest)
            if 2 * x.total * w.largest >= total_input * largest_tap:  # the last may stay loaded
                strongest = term
            if x.total * w.largest >= total_input * largest_tap:
                total_input, largest_tap = x.total, w.largest

    least = largest = 0.0
    if products:
        least, largest = from_spectrum(fourier, operands, total, job.repairer.tolerance > 0)
    else:
        clear_unless_halted(total, 2 * fourier.plane_bytes, task.halt)
    return InverseResult(
        row=row,
        block=total,
        error=bound.roundings * (norms + largest) + partial_norms,
        typical=typical / math.sqrt(elements),
        strongest=strongest,
        mean_input=total_input / (2 * elements),
        largest_input=largest_input,
        largest_tap=largest_tap,
        least=least,
        largest=largest,
        overflows=int(reach > bound.most),
        has_outliers=int(outliers > 0),
        has_gap=int(gaps > 0),
        held=held,
        taps=locate(job.buffers.taps, operands, slot),
        suspects=locate(job.buffers.suspects, operands, slot),
        notes=locate(job.buffers.notes, operands, slot),
        peaks=locate(job.buffers.peaks, operands, slot),
    )


@kernel
def overlap_save() -> Body:
    def overlap_save(job: FftJob, operands: ConvOperands, index: int, slot: int) -> None:
        fourier, tiling, loaded = job.fourier, job.tiling, local_table(1)
        index, row_index = divmod(index, blocks(tiling.terms.rows, job.row_block))
        loaded[0] = -1
        task = FftTask(
            number=index // job.groups,
            group=index % job.groups,
            slot=slot,
            x=operands.x,
            w=operands.w,
            spare=locate(job.buffers.blocks, operands, slot),
            loaded=table_address(loaded),
            table=locate(job.buffers.table, operands, slot),
            halt=operands.halt,
        )
        first = task.group * tiling.terms.rows + row_index * job.row_block
        for row in range(first, min(first + job.row_block, (task.group + 1) * tiling.terms.rows)):
            sums = _correlate(job, operands, task, row, row == first)
            if is_halted(task.halt):
                return
            call(job.repairer.kernel, job.repairer, tiling, fourier, task, operands, sums)
            if operands.bias:
                bias = operands.bias + row * fourier.item_size
                call(job.add_bias, bias, sums.block, tiling.valid_bytes)
            store_outputs(tiling, task, operands, row, sums.block)

    return overlap_save
