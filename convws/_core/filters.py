"""Filters, which keep an array's shape and have no channels, as passes."""

from typing import NamedTuple

from convws._core.geometry import Shape

NEGLIGIBLE = 2.0**-52  # SciPy leaves such weights out of an N-D kernel's footprint


class Pass(NamedTuple):
    """One correlation, whose result is rounded to the output's dtype before the next reads it.

    No two passes of a filter span the same axis.
    """

    kernel: Shape  # with a size for every axis of the array
    before: Shape
    mode: str  # the padding's; `fill` takes the place of zeros
    fill: complex
    weights: tuple[bytes, ...]  # float64: the real part and any imaginary one; none for a mean
    is_line: bool = True  # it is summed in the order that SciPy's 1-D filters use

    @property
    def fills(self) -> bool:
        return self.mode == "zeros" and self.fill != 0

    def part(self, of_input: int, of_weights: int) -> "Pass":
        """Return the pass between a real (0) or imaginary (1) part of each operand."""
        fill = self.fill.imag if of_input else self.fill.real
        return self._replace(fill=fill, weights=self.weights[of_weights : of_weights + 1])


Passes = tuple[Pass, ...]


class Terms(NamedTuple):
    """Filters of one input. Their results are added in the output's dtype, or their squares are."""

    each: tuple[Passes, ...]
    is_magnitude: bool = False  # the root of the sum of squares

    @property
    def passes(self) -> Passes:
        return sum(self.each, ())

    @property
    def is_plain(self) -> bool:
        return len(self.each) == 1 and not self.is_magnitude


def halos_of(passes: Passes) -> Shape:
    return tuple(max(sizes) - 1 for sizes in zip(*(each.kernel for each in passes)))


def reaches_of(passes: Passes) -> Shape:
    """Return how far from an output its inputs may lie on each axis, either way."""
    befores = map(max, zip(*(each.before for each in passes)))
    return tuple(max(before, halo - before) for before, halo in zip(befores, halos_of(passes)))


def modes_of(passes: Passes) -> tuple[str, ...]:
    """Where the passes of several terms span an axis, it is circular if it is for any."""
    spanning = ([p.mode for p in passes if p.kernel[a] > 1] for a in range(len(passes[0].kernel)))
    return tuple(max(modes, key="circular".__eq__, default="zeros") for modes in spanning)
