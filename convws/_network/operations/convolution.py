"""A prepared layer as a step of a network."""

from collections.abc import Sequence
from dataclasses import dataclass

from convws._args.call import Request, check_request
from convws._args.dtypes import compute_bias
from convws._args.operands import Array, Spec, address, describe
from convws._args.prepared import PackedWeights
from convws._args.settings import Settings
from convws._core.geometry import DType, Problem, Shape
from convws._core.loading import load
from convws._core.plan import MIB, total_bytes
from convws._network.operations.common import Scheduled, program_of


@dataclass(frozen=True, eq=False)
class Convolve:
    """A `Conv` or a `Deconv`, with its weights and their packed forms."""

    settings: Settings
    w: Array
    bias: Array | None
    packed: PackedWeights | None

    @property
    def name(self) -> str:
        kernel = "x".join(map(str, self.w.shape[2:]))
        return f"{'deconv' if self.settings.transposed else 'conv'} {kernel}"

    def _problem(self, x: Spec, result: Spec | None) -> tuple[Problem, Shape, DType]:
        bias, is_prepared = None if self.bias is None else describe(self.bias), bool(self.packed)
        call = check_request(
            Request(self.settings, x, describe(self.w), bias, result, None, is_prepared)
        )
        return call.problem, call.output_shape, call.dtype

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        if len(inputs[0][0]) != self.w.ndim:
            raise ValueError(
                f"x must have a batch and {self.w.ndim} axes in all, got {inputs[0][0]}"
            )
        return self._problem(inputs[0], None)[1:]

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        (problem, *_), settings = self._problem(inputs[0], result), self.settings
        algorithm = "auto" if settings.algorithm == "tune" else settings.algorithm
        budget = min(budget, settings.workspace_mb * MIB)
        chosen = load("convws._cpu.select").select_forward(problem, algorithm, budget, threads)
        kernels, w, packing = program_of(chosen.schedule), self.w, chosen.schedule.packing

        def run(inputs: Sequence[int], result: int, scratch: int) -> None:
            arrays = {"w": w}
            if packing and self.packed:
                arrays["packed"] = load("convws._cpu.program").packed_weights(
                    packing, self.packed, w, problem.prepared_limit
                )
            if self.bias is not None:
                arrays["bias"] = compute_bias(self.bias, dtype)
            operands = {name: address(array) for name, array in arrays.items()}
            kernels.run({**operands, "x": inputs[0], "y": result, "workspace": scratch})

        return Scheduled(chosen.algorithm, max(chosen.minimum, total_bytes(chosen.buffers)), run)
