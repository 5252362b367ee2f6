"""`plan_conv` and `plan_deconv`: the plan of a call, without the call."""

from collections.abc import Iterable
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike, DTypeLike

from convws._api.dispatch import back_end
from convws._api.functional import Ints, Padding
from convws._args.settings import Settings, flag, read_needs, read_settings
from convws._args.stored import unwrap
from convws._core.plan import Plan
from convws._core.progress import Progress
from convws._memory.pool import WorkspacePool


def plan_conv(
    x: ArrayLike,
    w: ArrayLike,
    *,
    backward: bool = False,
    needs: Iterable[str] = ("x", "w", "bias"),
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: SupportsIndex = 1,
    padding_mode: str = "zeros",
    workspace_mb: float = 1024,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    out: Any = None,
    pool: WorkspacePool | None = None,
    progress: Progress = None,
    device: str | None = None,
    stream: Any = None,
) -> Plan:
    """Return the plan that `conv` runs when given the same arguments. No data is touched.

    `x` and `w` are arrays, or shapes, which stand for C-contiguous arrays of `dtype` (by default
    float32). With `backward=True` the plan is that of `conv_backward` with these `needs`, for a
    C-contiguous `grad_output`.

    >>> plan = convws.plan_conv((8, 64, 56, 56), (64, 64, 3, 3), padding=1, workspace_mb=1)
    >>> plan.output_shape, plan.workspace_bytes <= 2**20
    ((8, 64, 56, 56), True)
    """
    settings = read_settings(
        False, stride, padding, dilation, groups, 0, None, padding_mode,
        workspace_mb, channels_last, dtype, algorithm,
    )  # fmt: skip
    return _explain(settings, x, w, backward, needs, bias, out, pool, device, stream)


def plan_deconv(
    x: ArrayLike,
    w: ArrayLike,
    *,
    backward: bool = False,
    needs: Iterable[str] = ("x", "w", "bias"),
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: SupportsIndex = 1,
    dilation: Ints = 1,
    output_size: Ints | None = None,
    workspace_mb: float = 512,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    out: Any = None,
    pool: WorkspacePool | None = None,
    progress: Progress = None,
    device: str | None = None,
    stream: Any = None,
) -> Plan:
    """Return the plan that `deconv` runs when given the same arguments; see `plan_conv`.

    >>> convws.plan_deconv((2, 16, 8, 8), (16, 4, 4, 4), stride=2, padding=1).output_shape
    (2, 4, 16, 16)
    """
    settings = read_settings(
        True, stride, padding, dilation, groups, output_padding, output_size, "zeros",
        workspace_mb, channels_last, dtype, algorithm,
    )  # fmt: skip
    return _explain(settings, x, w, backward, needs, bias, out, pool, device, stream)


def _explain(
    settings: Settings,
    x: Any,
    w: Any,
    backward: Any,
    needs: Any,
    bias: Any,
    out: Any,
    pool: Any,
    device: Any,
    stream: Any,
) -> Plan:
    x, w, bias, out = map(unwrap, (x, w, bias, out))
    calls = back_end(device, x, w)
    if not flag("backward", backward):
        plan: Plan = calls.explain(settings, x, w, bias, out, pool, device, stream)
    elif out is None:
        plan = calls.explain_backward(settings, x, w, read_needs(needs), pool, device, stream)
    else:
        raise ValueError("out must be None with backward=True: the gradient functions take no out")
    return plan
