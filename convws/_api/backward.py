"""The gradient functions."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex

from numpy.typing import ArrayLike, DTypeLike

from convws._api.dispatch import differentiate
from convws._api.functional import Ints, Padding
from convws._args.call import Context
from convws._args.settings import Settings, read_needs, read_settings
from convws._core.arrays import Array
from convws._core.progress import Progress
from convws._memory.pool import WorkspacePool


class Gradients(NamedTuple):
    """The gradients of a layer's input, weights and bias; None for those that were not needed.

    >>> x, w = np.ones((1, 1, 3)), np.ones((1, 1, 2))
    >>> convws.conv_backward(np.ones((1, 1, 2)), x, w, needs=("w",))
    Gradients(x=None, w=array([[[2., 2.]]]), bias=None)
    """

    x: Array | None
    w: Array | None
    bias: Array | None


def conv_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: SupportsIndex = 1,
    *,
    needs: Iterable[str] = ("x", "w", "bias"),
    padding_mode: str | Sequence[str] = "zeros",
    workspace_mb: float = 1024,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    precision: str = "high",
    pool: WorkspacePool | None = None,
    progress: Progress = None,
    device: str | None = None,
    stream: Any = None,
) -> Gradients:
    """Return the gradients of `conv(x, w, bias, ...)`, given the gradient of its result.

    Parameters
    ----------
    grad_output
        The gradient of the loss with respect to the forward result, in that result's shape.
    x
        The forward input. Its shape is enough unless "w" is needed.
    needs
        Which of "x", "w" and "bias" to compute.

    The others are as for `conv`.

    Examples
    --------
    >>> grads = convws.conv_backward([[1.0, 1.0]], [[1.0, 2.0, 3.0]], [[[1.0, 10.0]]])
    >>> grads.x, grads.w, grads.bias
    (array([[ 1., 11., 10.]]), array([[[3., 5.]]]), array([2.]))
    """
    settings = read_settings(
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        padding_mode, channels_last, dtype,
    )  # fmt: skip
    return _differentiate(
        settings, grad_output, x, w, needs, Context(pool, device, stream, progress)
    )


def deconv_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: SupportsIndex = 1,
    dilation: Ints = 1,
    *,
    needs: Iterable[str] = ("x", "w", "bias"),
    output_size: Ints | None = None,
    workspace_mb: float = 512,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    precision: str = "high",
    pool: WorkspacePool | None = None,
    progress: Progress = None,
    device: str | None = None,
    stream: Any = None,
) -> Gradients:
    """Return the gradients of `deconv(x, w, bias, ...)`; see `conv_backward` and `deconv`.

    >>> grad_output, w = [[1.0, 2.0, 3.0, 4.0]], [[[1.0, 10.0]]]
    >>> convws.deconv_backward(grad_output, (1, 2), w, stride=2, needs=("x",)).x
    array([[21., 43.]])
    """
    settings = read_settings(
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        "zeros", channels_last, dtype, True, output_padding, output_size,
    )  # fmt: skip
    return _differentiate(
        settings, grad_output, x, w, needs, Context(pool, device, stream, progress)
    )


def _differentiate(
    settings: Settings, gradient: Any, x: Any, w: Any, needs: Any, context: Context
) -> Gradients:
    results = differentiate(settings, gradient, x, w, read_needs(needs), context)
    return Gradients(x=results.get("dx"), w=results.get("dw"), bias=results.get("dbias"))
