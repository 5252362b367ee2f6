"""The convolution functions: arguments in, arrays out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, SupportsIndex

from numpy.typing import ArrayLike, DTypeLike

from convws._api.dispatch import convolve
from convws._args.call import Context
from convws._args.settings import DEFAULT_PRECISION, read_settings
from convws._arrays.sources import as_array
from convws._core.arrays import Array
from convws._core.progress import Progress
from convws._memory.pool import WorkspacePool

Ints = SupportsIndex | Sequence[SupportsIndex]
Padding = str | SupportsIndex | Sequence[Ints]
Arguments = ParamSpec("Arguments")


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: SupportsIndex = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    workspace_mb: float = 1024,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    precision: str = DEFAULT_PRECISION,
    out: Any = None,
    pool: WorkspacePool | None = None,
    progress: Progress = None,
    device: str | None = None,
    stream: Any = None,
) -> Array:
    """Convolve over any number of spatial axes, as PyTorch does: the kernel is not flipped.

    Parameters
    ----------
    x
        `(N, C_in, *spatial)`, or `(C_in, *spatial)` with no batch.
    w
        `(C_out, C_in/groups, *kernel)`. Its rank gives the number of spatial axes.
    bias
        `(C_out,)`, added to every position.
    stride, dilation
        An integer, or one for each axis.
    padding
        An integer; an integer or `(before, after)` for each axis; or "valid", "same",
        "same_lower", "full" or "causal".
    groups
        How many independent groups the channels form.
    padding_mode
        "zeros", "reflect", "replicate", "circular" or "symmetric"; or one for each axis.
    workspace_mb
        The ceiling on scratch memory over all threads, in MiB. One that is too small for a
        batch of one is enlarged.
    channels_last
        `x` and the result are `(N, *spatial, C)`; `w` keeps its layout.
    dtype
        The dtype to compute in and return; by default `np.result_type(x, w)`, or int64.
    algorithm
        "auto", "implicit", "im2col", "winograd", "fft" or "tune".
    precision
        "high" keeps each output's error small beside its own window's sum of `|w * x|`. Under
        "fast", Winograd's and the FFT's errors may scale with the largest finite value nearby.
    out
        A writable array of the result's shape, which is filled and returned.
    pool
        Where scratch comes from; by default `default_pool()`.
    progress
        Called as `progress(done, total)` between the parts of the job; True draws a tqdm bar.
    device, stream
        Where to run; by default where `x` is, and for a device array on its stream. "cuda" or
        "cuda:N" streams host arrays through that GPU, and returns a host array.

    Examples
    --------
    >>> convws.conv([[1.0, 2.0, 3.0, 4.0]], [[[1.0, 10.0]]], padding="same")
    array([[21., 32., 43.,  4.]])
    """
    settings = read_settings(
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        padding_mode, channels_last, dtype,
    )  # fmt: skip
    y: Array = convolve(settings, x, w, bias, out, Context(pool, device, stream, progress))
    return y


def deconv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: SupportsIndex = 1,
    dilation: Ints = 1,
    *,
    output_size: Ints | None = None,
    workspace_mb: float = 512,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    precision: str = DEFAULT_PRECISION,
    out: Any = None,
    pool: WorkspacePool | None = None,
    progress: Progress = None,
    device: str | None = None,
    stream: Any = None,
) -> Array:
    """Apply a transposed convolution, the adjoint of `conv`. This is not deblurring.

    Parameters
    ----------
    w
        `(C_in, C_out/groups, *kernel)`.
    padding
        Cropped from the result: an integer; an integer or `(before, after)` for each axis; or
        "valid", "same" or "same_lower". The last two give `output_size`, or else `n * stride`,
        and crop an odd element from the end and from the start respectively.
    output_padding
        Elements added at the end of each axis, fewer than `max(stride, dilation)`.
    output_size
        The result's spatial sizes; unless the padding is "same", in place of `output_padding`.

    The others are as for `conv`; note that `groups` comes before `dilation`, as in PyTorch.

    Examples
    --------
    >>> convws.deconv([[1.0, 2.0, 3.0]], [[[1.0, 10.0, 100.0]]], stride=2, padding="same")
    array([[  1.,  10., 102.,  20., 203.,  30.]])
    """
    settings = read_settings(
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        "zeros", channels_last, dtype, True, output_padding, output_size,
    )  # fmt: skip
    y: Array = convolve(settings, x, w, bias, out, Context(pool, device, stream, progress))
    return y


def _with_rank(function: Callable[Arguments, Array], rank: int) -> Callable[Arguments, Array]:
    """`function` with the same signature, refusing weights of another rank."""
    general = function.__name__

    @functools.wraps(function)
    def ranked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Array:
        if len(args) > 1 or "w" in keywords:
            w: Any = args[1] if len(args) > 1 else keywords["w"]
            shape = w.shape if hasattr(w, "shape") else as_array("w", w).shape
            if len(shape) != rank + 2:
                hint = (
                    "for a bare kernel, pass w[None, None]"
                    if len(shape) == rank
                    else f"{general} takes any rank"
                )
                raise ValueError(
                    f"{ranked.__name__} takes w with {rank + 2} axes, two of channels and {rank} "
                    f"of kernel; got shape {tuple(shape)}; {hint}"
                )
        return function(*args, **keywords)

    ranked.__name__ = ranked.__qualname__ = f"{general}{rank}d"
    ranked.__doc__ = f"""`{general}` with the rank checked to be {rank}, and the same parameters.

    >>> x, w = np.ones({(1, 2, *[4] * rank)}), np.ones({(2, 2, *[3] * rank)})
    >>> convws.{ranked.__name__}(x, w, padding="same").shape
    {(1, 2, *[4] * rank)}
    """
    return ranked


conv1d = _with_rank(conv, 1)
conv2d = _with_rank(conv, 2)
conv3d = _with_rank(conv, 3)
deconv1d = conv_transpose1d = _with_rank(deconv, 1)
deconv2d = conv_transpose2d = _with_rank(deconv, 2)
deconv3d = conv_transpose3d = _with_rank(deconv, 3)
