"""The gradient functions."""

from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convws._execute import choose_pool, gpu_calls, run, run_in_blocks, runs_on_gpu
from convws._functional import Ints, Padding
from convws._memory import WorkspacePool
from convws._operands import (
    Array,
    address,
    as_array,
    as_source,
    describe,
    describe_or_imagine,
    is_shape,
)
from convws._planning import Call, plan_backward
from convws._progress import Progress
from convws._settings import Settings, read_needs, read_settings
from convws._stored import refuse_on_gpu
from convws._threads import get_num_threads
from convws._tuning import UntunedError


class Gradients(NamedTuple):
    """The gradients of a layer's input, weights and bias; None for those that were not needed.

    >>> x, w = np.ones((1, 1, 3)), np.ones((1, 1, 2))
    >>> convws.conv_backward(np.ones((1, 1, 2)), x, w, needs=("w",))
    Gradients(x=None, w=array([[[2., 2.]]]), bias=None)
    """

    x: Array | None
    w: Array | None
    bias: Array | None


Gradients.__module__ = "convws"  # so that pickles name only public things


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
    padding_mode: str = "zeros",
    workspace_mb: float = 1024,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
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
        False, stride, padding, dilation, groups, 0, None, padding_mode,
        workspace_mb, channels_last, dtype, algorithm,
    )  # fmt: skip
    return _differentiate(settings, grad_output, x, w, needs, pool, device, stream, progress)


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
        True, stride, padding, dilation, groups, output_padding, output_size, "zeros",
        workspace_mb, channels_last, dtype, algorithm,
    )  # fmt: skip
    return _differentiate(settings, grad_output, x, w, needs, pool, device, stream, progress)


def _differentiate(
    settings: Settings,
    gradient: Any,
    x: Any,
    w: Any,
    needs: Any,
    pool: Any,
    device: Any,
    stream: Any,
    progress: Progress,
) -> Gradients:
    needs, x_is_shape = read_needs(needs), is_shape(x)
    if x_is_shape and "w" in needs:
        raise ValueError(
            f"the gradient of w needs the values of x, but x is the shape {x}; "
            "pass the array, or leave 'w' out of needs"
        )
    if (type(gradient) is not np.ndarray or device is not None) and runs_on_gpu(device, gradient):
        refuse_on_gpu(grad_output=gradient, x=x)
        differentiate = gpu_calls().differentiate
        return Gradients(
            *differentiate(settings, gradient, x, w, needs, pool, device, stream, progress)
        )
    pool = choose_pool(pool, stream)
    gradient, w = as_source("grad_output", gradient), as_array("w", w)
    if not x_is_shape:
        x = as_source("x", x)
    x_spec = describe_or_imagine("x", x, w.dtype) if x_is_shape else describe(x)

    def attempt(call: Call, progress: Progress = None) -> Gradients:
        new_input = np.zeros if call.in_blocks or not gradient.size else np.empty
        results = Gradients(
            new_input(x_spec[0], call.dtype) if "x" in needs else None,
            np.zeros(w.shape, call.dtype) if "w" in needs else None,
            np.zeros(call.geometry.out_channels, call.dtype) if "bias" in needs else None,
        )
        if call.in_blocks:
            needed = {need: array for need, array in results._asdict().items() if need in needs}
            job = call.schedule.backward
            run_in_blocks(call.plan, job, (gradient, x, w, needed), pool, progress)
            return results
        arrays = (gradient, x if "w" in needs else None, w, *results)
        operands = tuple(0 if array is None else address(array) for array in arrays)
        run(call.plan, call.schedule, operands, pool, progress)
        return results

    specs = describe(gradient), x_spec, describe(w)
    try:
        call = plan_backward(settings, *specs, needs, pool._limit_bytes, get_num_threads())
    except UntunedError as untuned:
        call = untuned.race(attempt)
    return attempt(call, progress)
