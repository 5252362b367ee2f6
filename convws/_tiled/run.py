"""Running a call box by box, for operands that the kernels cannot address.

Each box is copied into blocks of the workspace, in the caller's axis order. A complex product is up
to four real ones, over the real and imaginary parts where they lie.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from convws._args.operands import Array, address, real_parts
from convws._args.settings import Settings, callers_shape
from convws._core.geometry import Geometry, Shape
from convws._core.plan import Buffer, total_bytes
from convws._core.progress import Report
from convws._core.regions import Box, Cut, gather, scatter_add, slices
from convws._memory import Workspace

X, GRADIENT, Y, TERM = "x block", "grad_output block", "out block", "real product"
SUMS = {"w": "w sums", "bias": "bias sums"}

_UFUNC_BUFFER = 256  # elements; NumPy's own buffers are in no plan, so keep them tiny


class Term(NamedTuple):
    """One real product, and the part of the result (0 real, 1 imaginary) that it belongs to."""

    left: int  # addresses
    right: int
    part: int
    negative: bool


def _terms(left: Array, right: Array | None, conjugate_right: bool) -> list[Term]:
    """A real operand has one part, so nothing is multiplied by zeros."""
    rights = [0] if right is None else list(map(address, real_parts(right)))
    return [
        Term(address(part), other, a ^ b, bool(b and a != conjugate_right))
        for a, part in enumerate(real_parts(left))
        for b, other in enumerate(rights)
    ]


@contextlib.contextmanager
def _like_a_kernel() -> Iterator[None]:
    with np.errstate(all="ignore"):  # which restores the buffer size too
        np.setbufsize(_UFUNC_BUFFER)
        yield


class Blockwise(NamedTuple):
    """`kernels` has a real schedule for each box geometry and result: "y", "x", "w" or "bias"."""

    settings: Settings
    ndim: int
    cut: Cut
    blocks: tuple[Buffer, ...]  # the workspace starts with these; the kernels have the rest
    kernels: dict[tuple[Geometry, str], Any]

    def forward(
        self, space: Workspace, report: Report, x: Any, w: Array, bias: Array | None, out: Any
    ) -> None:
        biases = [] if bias is None else [np.ascontiguousarray(part) for part in real_parts(bias)]
        for box in self._boxes(report):
            with _like_a_kernel():
                window = self._read(space, X, x, box.window)
                y = self._block(space, Y, self._ordered(box.geometry.output_shape))
                self._multiply(space, box.geometry, _terms(window, w, False), biases, y)
                out[slices(self._ordered(box.output))] = y

    def _multiply(
        self, space: Workspace, geometry: Geometry, terms: list[Term], biases: list[Array], y: Array
    ) -> None:
        kernel, scratch = self.kernels[geometry, "y"], self._scratch(space)
        for index, part in enumerate(real_parts(y)):
            product = y if part is y else self._block(space, TERM, y.shape)
            mine = [term for term in terms if term.part == index]
            if not mine:
                trailing = 0 if self.settings.channels_last else len(geometry.axes)
                part[...] = biases[index].reshape(-1, *[1] * trailing) if biases else 0
            for term in mine:
                operands = {"x": term.left, "w": term.right, "y": address(product)}
                if biases and term is mine[0]:
                    operands["bias"] = address(biases[index])
                kernel.run({**operands, "workspace": scratch})
                if term is not mine[0]:
                    _add(part, product, term.negative)
                elif product is not part:
                    part[...] = product  # a part's first term is never negative

    def backward(
        self,
        space: Workspace,
        report: Report,
        gradient: Any,
        x: Any,
        w: Array,
        results: dict[str, Array],
    ) -> None:
        """Add each box's share to `results`, which hold zeros."""
        declared = {block.name for block in self.blocks}
        sums = {
            need: self._block(space, SUMS[need], result.shape)
            for need, result in results.items()
            if SUMS.get(need) in declared
        }
        for total in sums.values():
            total[...] = 0
        for box in self._boxes(report):
            with _like_a_kernel():
                block = self._read(space, GRADIENT, gradient, box.output)
                window = self._read(space, X, x, box.window) if "w" in results else None
                factors = {"x": w, "w": window, "bias": None}
                for need, total in (results | sums).items():
                    for term in _terms(block, factors[need], True):
                        self._add_share(space, box, need, term, real_parts(total)[term.part])
        with _like_a_kernel():
            for need, total in sums.items():
                results[need][...] = total

    def _add_share(self, space: Workspace, box: Box, need: str, term: Term, total: Array) -> None:
        shape = self._ordered(box.geometry.input_shape) if need == "x" else total.shape
        share = self._block(space, TERM, shape)
        share[...] = 0
        operands = {"y": term.left, f"d{need}": address(share), "workspace": self._scratch(space)}
        self.kernels[box.geometry, need].run({**operands, "w" if need == "x" else "x": term.right})
        if need != "x":
            _add(total, share, term.negative)
            return
        if term.negative:
            np.negative(share, out=share)
        scatter_add(share, self._ordered(box.window), self.cut.geometry.padding_mode, total)

    def _boxes(self, report: Report) -> Iterator[Box]:
        total = self.cut.total
        for done, box in enumerate(self.cut.boxes(), 1):
            yield box
            report(done, total)
        if not total:
            report(1, 1)

    def _ordered(self, items: Any) -> Any:
        return callers_shape(self.settings, items, self.ndim)

    def _read(self, space: Workspace, name: str, source: Any, region: Any) -> Array:
        region = self._ordered(region)
        block = self._block(space, name, tuple(map(len, region)))
        gather(source, region, self.cut.geometry.padding_mode, block)
        return block

    def _block(self, space: Workspace, name: str, shape: Shape) -> Array:
        index = [block.name for block in self.blocks].index(name)
        assert math.prod(shape) <= math.prod(self.blocks[index].shape)
        return space.array(total_bytes(self.blocks[:index]), shape, self.blocks[index].dtype)

    def _scratch(self, space: Workspace) -> int:
        return space.address + total_bytes(self.blocks)


def _add(total: Array, values: Array, negative: bool) -> None:
    (np.subtract if negative else np.add)(total, values, out=total)
