"""The overlap-save kernel.

    for pair of tiles, group and block of output channels:          a task
        for output channel:
            for term:
                load both tiles' inputs, take out their outliers, and transform them
                spectrum += inputs' spectrum * weights' spectrum
            transform it back, repair it, add the bias, and copy both tiles to y

A task of several output channels holds the inputs' spectra from the first. As many of the weights'
as fit are stored beforehand, and each task makes the others itself.
"""

import math
from typing import NamedTuple

from convws._core.geometry import DType
from convws._cpu.fft.fourier import (
    Addend,
    Fourier,
    Pointwise,
    from_spectrum,
    to_spectrum,
    values_of,
)
from convws._cpu.fft.pieces import Pair, Pieces, Terms, list_outputs, load_weights, tiles_of
from convws._cpu.fft.repair import Outcome, Repairer
from convws._cpu.fft.survey import Surveyor, norm, survey_of
from convws._cpu.jit.compiler import Body, Kernel, helper, kernel
from convws._cpu.jit.simd import Vector, broadcast, load, store
from convws._cpu.jit.structs import call, local_table, records, table_address, table_at
from convws._cpu.jit.team import is_halted
from convws._cpu.operands import (
    ConvOperands,
)
from convws._cpu.pack.grid import blocks
from convws._cpu.pack.window import clear, copy_out
from convws._cpu.scratch import PerThread, locate


class Buffers(NamedTuple):
    blocks: PerThread  # a spare, and the sum
    held: PerThread  # a block for each term, if a task has several output channels
    weights: PerThread  # a block, unless all are stored
    taps: PerThread
    suspects: PerThread
    flags: PerThread
    table: PerThread


class SpectraJob(NamedTuple):
    """Transforming the weights, in the order of their output channels and terms."""

    fourier: Fourier
    terms: Terms
    surveyor: Surveyor
    offset: int  # of the first spectrum, among the packed
    table: PerThread


class FftJob(NamedTuple):
    fourier: Fourier
    pieces: Pieces
    inputs: Surveyor
    spectra: SpectraJob
    repairer: Repairer
    add_bias: Kernel
    groups: int
    row_block: int
    stored: int  # how many of the weights' spectra are packed beforehand
    most: float  # that a spectrum may reach
    least: float  # that a norm counts as, since tiny values are rounded more coarsely
    buffers: Buffers


@kernel
def add_bias(dtype: DType, lanes: int) -> Body:
    kind, vector_bytes = Vector(dtype, lanes), lanes * dtype.itemsize

    def add_bias(bias: int, plane: int, nbytes: int) -> None:
        value = broadcast(kind, bias)
        for at in range(plane, plane + nbytes, vector_bytes):
            store(at, load(kind, at) + value)

    return add_bias


@helper
def _stored(job: SpectraJob, operands: ConvOperands, index: int) -> int:
    return operands.packed + job.offset + 2 * job.fourier.plane_bytes * index


@helper
def _survey_weights(
    job: SpectraJob, operands: ConvOperands, slot: int, index: int, block: int
) -> None:
    (row, term), table = divmod(index, job.terms.number), locate(job.table, operands, slot)
    load_weights(job.terms, job.fourier, operands.w, row, term, table, block)
    call(job.surveyor.kernel, job.surveyor, job.fourier, block, block)


@kernel
def transform_weights() -> Body:
    def transform_weights(job: SpectraJob, operands: ConvOperands, index: int, slot: int) -> None:
        _survey_weights(job, operands, slot, index, _stored(job, operands, index))
        to_spectrum(job.fourier, operands.packed, _stored(job, operands, index))

    return transform_weights


@helper
def _correlate(
    job: FftJob, operands: ConvOperands, slot: int, pair: Pair, row: int, is_first: bool
) -> Outcome:
    fourier, pieces, block_bytes = job.fourier, job.pieces, 2 * job.fourier.plane_bytes
    total, elements = pair.spare + block_bytes, fourier.rows * fourier.columns
    held = locate(job.buffers.held, operands, slot) if job.row_block > 1 else 0
    products, typical, reach, outliers, gaps = 0, 0.0, 0.0, 0.0, 0.0
    addend, largest_sum, all_sums = table_address(local_table(2)), 0.0, 0.0
    for term in range(pieces.terms.number):
        if is_halted(operands.halt):
            break
        inputs = held + term * block_bytes if held else pair.spare if products else total
        if is_first:
            call(pieces.loader, pieces, fourier, pair, term)
            call(job.inputs.kernel, job.inputs, fourier, pair.spare, inputs)
            if inputs == pair.spare:
                table_at(pair.loaded)[0] = -1
        index = row * pieces.terms.number + term
        weights = _stored(job.spectra, operands, index)
        if index >= job.stored:
            weights = locate(job.buffers.weights, operands, slot)
            _survey_weights(job.spectra, operands, slot, index, weights)

        x, w = survey_of(fourier, inputs), survey_of(fourier, weights)
        reach += math.inf if w.outliers else x.total * w.total
        outliers, gaps = outliers + x.outliers, gaps + x.has_gap + w.has_gap
        if x.largest:
            for block, is_due in ((inputs, is_first), (weights, index >= job.stored)):
                if is_due:
                    to_spectrum(fourier, operands.packed, block)
            nbytes = elements * fourier.item_size
            records(Addend, addend)[0] = Addend(reach / elements, 0.0)
            product = Pointwise(
                inputs, weights, total, 1, addend if products else 0, elements, nbytes
            )
            call(fourier.multiply, fourier, product)
            before = records(Addend, addend)[0].norm
            largest_sum, all_sums = max(largest_sum, before), all_sums + before
            own = max(norm(x), job.least) * max(norm(w), job.least)
            products, typical = products + 1, math.hypot(typical, own)

    least = largest = 0.0
    if products:
        least, largest = from_spectrum(fourier, operands.packed, total, job.repairer.tolerance > 0)
    else:
        clear(total, block_bytes)
    return Outcome(
        row=row,
        block=total,
        norm=typical,
        # Later terms may cancel a sum, but not its errors. Each addition rounds it once more.
        cancelled=2 * largest_sum + all_sums / 4,
        least=least,
        largest=largest,
        overflows=int(reach > job.most),
        has_outliers=int(outliers > 0),
        has_gap=int(gaps > 0),
        held=held,
        taps=locate(job.buffers.taps, operands, slot),
        suspects=locate(job.buffers.suspects, operands, slot),
        flags=locate(job.buffers.flags, operands, slot),
        halt=operands.halt,
    )


@kernel
def convolve_pair() -> Body:
    def convolve_pair(job: FftJob, operands: ConvOperands, index: int, slot: int) -> None:
        fourier, pieces, loaded = job.fourier, job.pieces, local_table(1)
        index, row_index = divmod(index, blocks(pieces.terms.rows, job.row_block))
        loaded[0] = -1
        pair = Pair(
            number=index // job.groups,
            group=index % job.groups,
            x=operands.x,
            w=operands.w,
            spare=locate(job.buffers.blocks, operands, slot),
            loaded=table_address(loaded),
            table=locate(job.buffers.table, operands, slot),
        )
        first = pair.group * pieces.terms.rows + row_index * job.row_block
        for row in range(first, min(first + job.row_block, (pair.group + 1) * pieces.terms.rows)):
            sums = _correlate(job, operands, slot, pair, row, row == first)
            call(job.repairer.kernel, job.repairer, pieces, fourier, pair, sums)
            if is_halted(operands.halt):
                return
            for part in range(tiles_of(pieces, pair)):
                plane = values_of(fourier, sums.block) + part * fourier.plane_bytes
                if operands.bias:
                    bias = operands.bias + row * fourier.item_size
                    call(job.add_bias, bias, plane, pieces.valid_bytes)
                copy_out(pieces.result, list_outputs(pieces, pair, part), operands, row, 1, plane)

    return convolve_pair
