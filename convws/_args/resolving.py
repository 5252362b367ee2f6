"""The geometry that settings give to operands of known shapes, or the reason why there is none."""

from collections.abc import Iterator, Sequence
from typing import Any

from convws._args.settings import MAX_EXTENT, Integers, Settings, channels_first, choice
from convws._core.geometry import MAX_RANK, Axis, Geometry, Shape, ceil_div

_CONV_PADDINGS = ("valid", "same", "same_lower", "full", "causal")
_DECONV_PADDINGS = _CONV_PADDINGS[:3]


def per_axis(name: str, value: Integers, rank: int, least: int) -> Shape:
    items = _broadcast(name, value, rank)
    if not all(isinstance(item, int) for item in items):
        raise TypeError(f"{name} must be an integer, or one for each axis; got {value!r}")
    if min(items) < least or max(items) > MAX_EXTENT:
        raise ValueError(f"{name} must be at least {least} and at most 2**40, got {value!r}")
    return items


def _broadcast(name: str, value: Integers | str, rank: int) -> tuple[Any, ...]:
    items = value if isinstance(value, tuple) else (value,)
    if len(items) not in (1, rank):
        is_pair = name == "padding" and len(items) == 2 * rank
        hint = "; write uneven padding as pairs, such as [(0, 1)]" if is_pair else ""
        raise ValueError(
            f"{name} must have one item, or one for each of the {rank} spatial axes; "
            f"got {value!r}{hint}"
        )
    return items * (rank // len(items))


def _paddings(settings: Settings, rank: int) -> list[Shape | str]:
    """For each axis, a name or (before, after)."""
    if isinstance(settings.padding, str):
        names = _DECONV_PADDINGS if settings.transposed else _CONV_PADDINGS
        name = choice("padding", settings.padding, names)
        return [(0, 0) if name == "valid" else name] * rank
    return [*padding_pairs(settings.padding, rank)]


def padding_pairs(padding: Integers, rank: int) -> list[Shape]:
    items = _broadcast("padding", padding, rank)
    if any(isinstance(item, tuple) and len(item) != 2 for item in items):
        raise ValueError(
            f"padding takes an integer or (before, after) for each axis, got {padding!r}"
        )
    return [per_axis("padding", item, 2, least=0) for item in items]


def _split(total: int, name: str) -> Shape:
    before = {"same": total // 2, "same_lower": total - total // 2, "causal": total}[name]
    return before, total - before


def _conv_axis(axis: Axis, padding: Shape | str) -> Axis:
    if padding == "full":
        padding = (axis.span - 1, axis.span - 1)
    elif padding == "causal":
        padding = _split(axis.span - 1, padding)
    elif isinstance(padding, str):
        last_start = (ceil_div(axis.size, axis.stride) - 1) * axis.stride
        padding = _split(max(0, last_start + axis.span - axis.size), padding)
    padded = axis.size + sum(padding)
    if padded < axis.span:
        raise ValueError(
            f"w's kernel spans {axis.span} elements (size {axis.kernel}, "
            f"dilation {axis.dilation}), "
            f"more than x's {axis.size} with padding {padding}; pad more or use a smaller kernel"
        )
    return axis._replace(output=(padded - axis.span) // axis.stride + 1, before=padding[0])


def _deconv_axis(axis: Axis, padding: Shape | str, extra: int, size: int | None) -> Axis:
    limit, full = max(axis.stride, axis.dilation), (axis.size - 1) * axis.stride + axis.span
    if extra >= limit:
        raise ValueError(
            f"output_padding must be below max(stride, dilation) = {limit}, got {extra}"
        )
    if isinstance(padding, str):
        size = size or axis.size * axis.stride
        if size >= full + extra + axis.stride:
            most = full + extra + axis.stride - 1
            raise ValueError(f"output_size must be at most {most} with this stride, got {size}")
        return axis._replace(output=size, before=_split(max(0, full + extra - size), padding)[0])
    least = full - sum(padding)
    if size is not None and not least <= size < least + limit:
        raise ValueError(f"output_size must be from {least} to {least + limit - 1}, got {size}")
    if (size := size or least + extra) < 1:
        raise ValueError(f"padding {padding} crops all of the output's {full + extra} elements")
    return axis._replace(output=size, before=padding[0])


def _with_least_padding(axis: Axis, settings: Settings) -> Axis:
    """Return an equivalent axis, with its dilation and its padding reduced as far as possible.

    Gradients and tiles of files hold the padding, so a huge dilation would cost its square.
    """
    size, mode = axis.size, axis.mode
    periods = {"circular": size, "symmetric": 2 * size, "reflect": max(1, 2 * size - 2)}
    if period := periods.get(mode):
        if axis.span <= period and axis.before <= period:
            return axis
        return axis._replace(dilation=(axis.dilation - 1) % period + 1, before=axis.before % period)
    fine, coarse = (axis.output, size) if settings.transposed else (size, axis.output)
    sweep = (coarse - 1) * axis.stride + 1
    if axis.dilation <= sweep + fine:
        return axis
    # At most one tap reaches the fine elements. The others need only stay on their own sides.
    tap = axis.live_taps(settings.transposed).start
    start = min(max(tap * axis.dilation - axis.before, -sweep), fine)
    return axis._replace(dilation=sweep + fine, before=tap * (sweep + fine) - start)


def check_rank(w_shape: Shape, transposed: bool) -> int:
    rank = len(w_shape) - 2
    if not 1 <= rank <= MAX_RANK:
        form = "(C_in, C_out/groups, *kernel)" if transposed else "(C_out, C_in/groups, *kernel)"
        hint = "; for a bare kernel, pass w[None, None]" if rank < 1 else ""
        raise ValueError(
            f"w must have shape {form} with 1 to {MAX_RANK} kernel axes, got {w_shape}{hint}"
        )
    if 0 in w_shape[2:]:
        raise ValueError(f"w's kernel must have at least one tap on each axis, got shape {w_shape}")
    return rank


def count_channels(settings: Settings, w_shape: Shape) -> tuple[int, int, int]:
    """The input channels, output channels and groups that `w` stands for."""
    groups, (first, second) = settings.groups, w_shape[:2]
    if not isinstance(groups, int):
        raise TypeError(f"groups must be one integer, got {groups!r}")
    if not 1 <= groups <= MAX_EXTENT or first % groups:
        side = "input" if settings.transposed else "output"
        raise ValueError(
            f"groups must be positive and divide w's {first} {side} channels, got {groups}"
        )
    whole = second * groups
    return (first, whole, groups) if settings.transposed else (whole, first, groups)


def _channel_error(settings: Settings, x_shape: Shape, w_shape: Shape, found: int) -> ValueError:
    wanted, outputs, groups = count_channels(settings, w_shape)
    hint = ""
    if not settings.channels_last and x_shape[-1] == wanted:
        hint = "; if x has its channels last, pass channels_last=True"
    elif settings.channels_last and x_shape[-len(w_shape) + 1] == wanted:
        hint = "; if x has its channels first, leave out channels_last"
    elif found == outputs and settings.transposed:
        hint = "; deconv takes w as (C_in, C_out/groups, *kernel): for conv weights, swapaxes(0, 1)"
    elif found == outputs:
        hint = "; conv takes w as (C_out, C_in/groups, *kernel)"
    return ValueError(
        f"x of shape {x_shape} has {found} channels, but w of shape {w_shape} with "
        f"groups={groups} takes {wanted}{hint}"
    )


def check_settings(settings: Settings, rank: int) -> list[tuple[Any, ...]]:
    """For each axis: stride, dilation, padding mode, padding, output padding and output size."""
    sizes = settings.output_size
    return list(
        zip(
            per_axis("stride", settings.stride, rank, least=1),
            per_axis("dilation", settings.dilation, rank, least=1),
            _broadcast("padding_mode", settings.padding_mode, rank),
            _paddings(settings, rank),
            per_axis("output_padding", settings.output_padding, rank, least=0),
            [None] * rank if sizes is None else per_axis("output_size", sizes, rank, least=1),
            strict=True,
        )
    )


def check_channels(settings: Settings, x_shape: Shape, w_shape: Shape) -> tuple[int, int, int]:
    """Return what `count_channels` does, once `x` is known to suit `w`."""
    rank = check_rank(w_shape, settings.transposed)
    if len(x_shape) - rank not in (1, 2):
        form = "*spatial, C" if settings.channels_last else "C, *spatial"
        index = "x[..., None]" if settings.channels_last else "x[None]"
        is_bare = len(x_shape) == rank
        hint = f"; a bare image or signal needs a channel axis: {index}" if is_bare else ""
        raise ValueError(
            f"x must have shape (N, {form}) or ({form}), with the {rank} spatial axes of w "
            f"{w_shape}; got {x_shape}{hint}"
        )
    _, found, *sizes = channels_first(settings, x_shape, rank, missing=1)
    counts = count_channels(settings, w_shape)
    if found != counts[0]:
        raise _channel_error(settings, x_shape, w_shape, found)
    if 0 in sizes:
        raise ValueError(
            f"x must have at least one element on each spatial axis, got shape {x_shape}"
        )
    return counts


def resolve_axes(settings: Settings, sizes: Sequence[int], kernel: Shape) -> Iterator[Axis]:
    for size, taps, (stride, dilation, mode, padding, *sizing) in zip(
        sizes, kernel, check_settings(settings, len(kernel)), strict=True
    ):
        axis = Axis(size, 0, taps, stride, dilation, mode=mode)
        if settings.transposed:
            yield _deconv_axis(axis, padding, *sizing)
        else:
            yield _conv_axis(axis, padding)


def make_geometry(settings: Settings, x_shape: Shape, w_shape: Shape) -> Geometry:
    in_channels, out_channels, groups = check_channels(settings, x_shape, w_shape)
    batch, _, *sizes = channels_first(settings, x_shape, len(w_shape) - 2, missing=1)
    axes = []
    for axis in settings.axes or resolve_axes(settings, sizes, w_shape[2:]):
        if max(axis.size, axis.output, axis.span) > 4 * MAX_EXTENT:
            raise ValueError(
                f"an axis may have at most 2**42 elements, but x has {axis.size}, the output "
                f"{axis.output} and the kernel {axis.span}; check stride, padding and dilation"
            )
        axis = axis if axis.kernel > 1 else axis._replace(dilation=1)
        axes.append(_with_least_padding(axis, settings).normalised())
    return Geometry(batch, in_channels, out_channels, groups, tuple(axes), settings.transposed)
