"""The weights' spectra, numbered by output channel and then by term.

As many as fit are stored beforehand, and a task makes each of the others when it needs it.
"""

from typing import NamedTuple

from convws._cpu.fft.fourier import Fourier, to_spectrum
from convws._cpu.fft.magnitudes import Measurer
from convws._cpu.fft.tiling import Terms, load_weights
from convws._cpu.jit.compiler import Body, helper, kernel, subroutine
from convws._cpu.jit.structs import call
from convws._cpu.operands import ConvOperands
from convws._cpu.scratch import PerThread, locate


class SpectraJob(NamedTuple):
    fourier: Fourier
    terms: Terms
    measurer: Measurer
    offset: int  # where the first spectrum lies in operand `packed`
    table: PerThread


class Spectra(NamedTuple):
    job: SpectraJob
    stored: int
    block: PerThread  # for one of the others


@helper
def _stored(job: SpectraJob, operands: ConvOperands, index: int) -> int:
    return operands.packed + job.offset + job.fourier.block_bytes * index


@subroutine
def _load_and_measure(
    job: SpectraJob, operands: ConvOperands, slot: int, index: int, block: int
) -> None:
    (row, term), table = divmod(index, job.terms.number), locate(job.table, operands, slot)
    load_weights(job.terms, job.fourier, operands, row, term, table, block)
    call(job.measurer.kernel, job.measurer, job.fourier, block, block, operands.halt)


@kernel
def transform_weights() -> Body:
    def transform_weights(job: SpectraJob, operands: ConvOperands, index: int, slot: int) -> None:
        _load_and_measure(job, operands, slot, index, _stored(job, operands, index))
        to_spectrum(job.fourier, operands, _stored(job, operands, index))

    return transform_weights


@helper
def measured_weights(spectra: Spectra, operands: ConvOperands, slot: int, index: int) -> int:
    """Return their block. Unless it is one of the stored, it is still to be transformed."""
    if index < spectra.stored:
        return _stored(spectra.job, operands, index)
    block = locate(spectra.block, operands, slot)
    _load_and_measure(spectra.job, operands, slot, index, block)
    return block
