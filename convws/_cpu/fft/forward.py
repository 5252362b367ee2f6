"""The overlap-save kernel.

    for tile, group and block of output channels:          a task
        for output channel:
            for term:
                load the tile's inputs, take out their outliers, and transform them
                spectrum += inputs' spectrum * weights' spectrum
            transform it back, repair it, add the bias, and copy the tile to y

A task of several output channels holds the inputs' spectra from the first. As many of the weights'
as fit are stored beforehand, and each task makes the others itself.
"""

import math
from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu.fft.fourier import Fourier, SpectrumProduct, from_spectrum, to_spectrum
from convws._cpu.fft.magnitudes import Measurer, magnitudes_of
from convws._cpu.fft.repair import InverseResult, Repairer
from convws._cpu.fft.tiling import (
    FftTask,
    FftTiling,
    Terms,
    clear_unless_halted,
    load_weights,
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
    weights: PerThread  # a block, unless all are stored
    taps: PerThread
    suspects: PerThread
    notes: PerThread
    table: PerThread


class SpectraJob(NamedTuple):
    """Transforming the weights, in the order of their output channels and terms."""

    fourier: Fourier
    terms: Terms
    measurer: Measurer
    offset: int  # where the first spectrum lies in operand `packed`
    table: PerThread


class FftJob(NamedTuple):
    fourier: Fourier
    tiling: FftTiling
    inputs: Measurer
    spectra: SpectraJob
    repairer: Repairer
    add_bias: Kernel
    groups: int
    row_block: int
    stored: int  # how many of the weights' spectra are packed beforehand
    roundings: float  # what the three transforms add to E, in units of |x| |w|
    most: float  # the largest value that a spectrum may reach
    least: float  # a floor under norms, since tiny values are rounded more coarsely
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
def _stored(job: SpectraJob, operands: ConvOperands, index: int) -> int:
    return operands.packed + job.offset + job.fourier.block_bytes * index


@helper
def _load_and_measure_weights(
    job: SpectraJob, operands: ConvOperands, slot: int, index: int, block: int
) -> None:
    (row, term), table = divmod(index, job.terms.number), locate(job.table, operands, slot)
    load_weights(job.terms, job.fourier, operands, row, term, table, block)
    call(job.measurer.kernel, job.measurer, job.fourier, block, block, operands.halt)


@kernel
def transform_weights() -> Body:
    def transform_weights(job: SpectraJob, operands: ConvOperands, index: int, slot: int) -> None:
        _load_and_measure_weights(job, operands, slot, index, _stored(job, operands, index))
        to_spectrum(job.fourier, operands, _stored(job, operands, index))

    return transform_weights


@helper
def _correlate(
    job: FftJob, operands: ConvOperands, slot: int, task: FftTask, row: int, is_first: bool
) -> InverseResult:
    fourier, tiling, block_bytes = job.fourier, job.tiling, job.fourier.block_bytes
    total, elements = task.spare + block_bytes, fourier.rows * fourier.columns
    held = locate(job.buffers.held, operands, slot) if job.row_block > 1 else 0
    nbytes, plane = elements * fourier.item_size, fourier.plane_bytes
    products, typical, reach, outliers, gaps = 0, 0.0, 0.0, 0.0, 0.0
    norms = partial_norms = total_input = largest_tap = 0.0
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
        weights = _stored(job.spectra, operands, index)
        if index >= job.stored:
            weights = locate(job.buffers.weights, operands, slot)
            _load_and_measure_weights(job.spectra, operands, slot, index, weights)

        x, w = magnitudes_of(fourier, inputs), magnitudes_of(fourier, weights)
        reach += math.inf if w.outliers else x.total * w.total
        outliers, gaps = outliers + x.outliers, gaps + x.has_gap + w.has_gap
        if x.largest:
            for block, is_due in ((inputs, is_first), (weights, index >= job.stored)):
                if is_due:
                    to_spectrum(fourier, operands, block)
            step = SpectrumProduct(inputs, weights, total, 1, products, elements, nbytes, plane)
            if not is_halted(task.halt):
                call(fourier.multiply, step)
            own = max(x.norm, job.least) * max(w.norm, job.least) if w.largest else 0.0
            products, typical, norms = products + 1, math.hypot(typical, own), norms + own
            partial_norms += norms
            total_input, largest_tap = max(total_input, x.total), max(largest_tap, w.largest)

    least = largest = 0.0
    if products:
        least, largest = from_spectrum(fourier, operands, total, job.repairer.tolerance > 0)
    else:
        clear_unless_halted(total, 2 * fourier.plane_bytes, task.halt)
    return InverseResult(
        row=row,
        block=total,
        error=job.roundings * (norms + largest) + partial_norms,
        typical=typical / math.sqrt(elements),
        mean_input=total_input / (2 * elements),
        largest_tap=largest_tap,
        least=least,
        largest=largest,
        overflows=int(reach > job.most),
        has_outliers=int(outliers > 0),
        has_gap=int(gaps > 0),
        held=held,
        taps=locate(job.buffers.taps, operands, slot),
        suspects=locate(job.buffers.suspects, operands, slot),
        notes=locate(job.buffers.notes, operands, slot),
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
            x=operands.x,
            w=operands.w,
            spare=locate(job.buffers.blocks, operands, slot),
            loaded=table_address(loaded),
            table=locate(job.buffers.table, operands, slot),
            halt=operands.halt,
        )
        first = task.group * tiling.terms.rows + row_index * job.row_block
        for row in range(first, min(first + job.row_block, (task.group + 1) * tiling.terms.rows)):
            sums = _correlate(job, operands, slot, task, row, row == first)
            if is_halted(task.halt):
                return
            call(job.repairer.kernel, job.repairer, tiling, fourier, task, sums)
            if operands.bias:
                bias = operands.bias + row * fourier.item_size
                call(job.add_bias, bias, sums.block, tiling.valid_bytes)
            store_outputs(tiling, task, operands, row, sums.block)

    return overlap_save
