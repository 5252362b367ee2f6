"""A model's inputs as a caller gives them: one, a tuple, or for a file a dict by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from convws._args.settings import integers
from convws._core.geometry import Shape

Sizes = tuple[int | None, ...]  # a declared shape, with None for a free size


def _read_sizes(shape: Any) -> Sizes | None:
    if shape is None:
        return None
    if isinstance(shape, (tuple, list)):
        sizes: Any = tuple(n if n is None else integers("input_shape", n) for n in shape)
    else:
        sizes = integers("input_shape", shape)
    if isinstance(sizes, tuple) and all(
        n is None or (type(n) is int and n >= min(a, 1)) for a, n in enumerate(sizes)
    ):
        return sizes
    raise ValueError(f"input_shape must be a shape, with None for a free size; got {shape!r}")


def _required_arguments(model: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(model).parameters.values()
    except ValueError:  # a built-in
        return 1
    return max(
        1, sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    )


class Inputs(NamedTuple):
    names: Sequence[str]  # a file's
    sizes: Sequence[Sizes | None]

    @classmethod
    def of(cls, model: Callable[..., Any], shape: Any, names: Sequence[str] | None) -> "Inputs":
        is_nested = isinstance(shape, (tuple, list)) and any(
            isinstance(s, (tuple, list)) for s in shape
        )
        if shape is None:
            return cls(names or (), [None] * (len(names) if names else _required_arguments(model)))
        count = len(names) if names else len(shape) if is_nested else 1
        blank = cls(names or (), [None] * count)
        if isinstance(shape, Mapping):  # the others keep the file's sizes
            shape = dict.fromkeys(blank.names) | dict(shape)
        given = blank.named(
            shape[0] if is_nested and count == len(shape) == 1 else shape, "input_shape"
        )
        return blank._replace(sizes=list(map(_read_sizes, given.values())))

    def named(self, given: Any, argument: str = "x") -> dict[str, Any]:
        """Return a value for each input, by the name that errors give it."""
        count = len(self.sizes)
        if isinstance(given, dict):
            if given.keys() != set(self.names) or not self.names:
                wanted = f"the keys {list(self.names)}" if self.names else "no names"
                raise ValueError(f"{argument} must have {wanted}, got {list(given)}")
            return {f"{argument}[{name!r}]": given[name] for name in self.names}
        if count == 1:
            return {argument: given}
        if not isinstance(given, (tuple, list)) or len(given) != count:
            by_name = f", or a dict with the keys {list(self.names)}" if self.names else ""
            raise ValueError(f"{argument} must be a tuple for the model's {count} inputs{by_name}")
        return {f"{argument}[{i}]": value for i, value in enumerate(given)}


def read_halo(halo: Any, sizes: Sizes | None) -> Shape | None:
    """Return one width for every spatial axis, or one for each."""
    if halo is None:
        return None
    widths: Any = integers("halo", halo)
    each = widths if isinstance(widths, tuple) else (widths,)
    suits = each is not widths or sizes is None or len(each) in (len(sizes) - 2, len(sizes))
    if not (each and suits and all(type(n) is int and n >= 0 for n in each)):
        raise ValueError(
            f"halo must be an integer >= 0, or one for each spatial axis; got {halo!r}"
        )
    return each
