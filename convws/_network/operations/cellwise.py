"""Operations that move each cell on its own: activations, sums, copies and concatenation."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convws._args.operands import Spec
from convws._core.geometry import DType, Shape
from convws._network.operations.common import (
    Scheduled,
    arithmetic_dtype,
    elementwise_kernels,
    floating_dtype,
    layout_of,
    program_of,
    scratch_bytes,
)


@dataclass(frozen=True)
class Elementwise:
    """An activation of one input or of the sum of two. With neither, a copy."""

    activation: str = ""
    slope: float = 0.0
    adds: bool = False

    @property
    def name(self) -> str:
        return "+".join(filter(None, ("add" * self.adds, self.activation))) or "copy"

    def then(self, other: "Elementwise") -> "Elementwise":
        return dataclasses.replace(other, adds=self.adds)

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        shapes, dtypes, _ = zip(*inputs, strict=True)
        try:
            shape, dtype = np.broadcast_shapes(*shapes), np.result_type(*dtypes)
        except ValueError:
            raise ValueError(f"shapes {shapes[0]} and {shapes[1]} do not match") from None
        needs_floats = self.activation in ("leaky_relu", "sigmoid")
        return shape, floating_dtype(dtype) if needs_floats else dtype

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        shape = result[0]
        activation, ops = "" if dtype.kind in "bu" else self.activation, elementwise_kernels()
        sources = [ops.Input(layout_of(spec, shape), name) for spec, name in zip(inputs, "xw")]
        chain = [ops.Instruction("add", (0, 1))] * self.adds
        if activation:
            function = "clip" if activation == "relu" else activation
            chain.append(ops.Instruction(function, (2 * self.adds,), self.slope, np.inf))
        compute = arithmetic_dtype(dtype)
        kernels = program_of(
            ops.schedule(shape, sources, chain, layout_of(result), compute, budget, threads)
        )

        def run(inputs: Sequence[int], result: int, scratch: int) -> None:
            kernels.run({"x": inputs[0], "w": inputs[-1], "y": result, "workspace": scratch})

        return Scheduled("", scratch_bytes(kernels), run)


@dataclass(frozen=True)
class Concat:
    axis: int
    name = "concat"

    def infer(self, inputs: Sequence[Spec]) -> tuple[Shape, DType]:
        shapes, dtypes, _ = zip(*inputs, strict=True)
        before, after = shapes[0][: self.axis], shapes[0][self.axis + 1 :]
        if any(
            len(s) != len(shapes[0]) or (s[: self.axis], s[self.axis + 1 :]) != (before, after)
            for s in shapes
        ):
            raise ValueError(
                f"arrays must match on every axis but {self.axis}, got shapes {shapes}"
            )
        return (*before, sum(shape[self.axis] for shape in shapes), *after), np.result_type(*dtypes)

    def schedule(
        self, inputs: Sequence[Spec], result: Spec, dtype: DType, budget: float, threads: int
    ) -> Scheduled:
        dtype, start, copies = arithmetic_dtype(dtype), 0, []
        for index, spec in enumerate(inputs):
            if 0 not in spec[0]:
                ops = elementwise_kernels()
                source = [ops.Input(layout_of(spec), "x")]
                kernels = ops.schedule(
                    spec[0], source, [], layout_of(result), dtype, budget, threads
                )
                copies.append((index, start * result[2][self.axis], program_of(kernels)))
            start += spec[0][self.axis]

        def run(inputs: Sequence[int], result: int, scratch: int) -> None:
            for index, offset, kernels in copies:
                kernels.run({"x": inputs[index], "y": result + offset, "workspace": scratch})

        return Scheduled("", scratch_bytes(*(kernels for *_, kernels in copies)), run)
