"""`plan_conv` and `plan_deconv`: the plan of a call, without the call."""

from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike, DTypeLike

from convws._api.dispatch import explain
from convws._api.functional import Ints, Padding
from convws._args.call import Context
from convws._args.settings import flag, read_needs, read_settings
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
    padding_mode: str | Sequence[str] = "zeros",
    workspace_mb: float = 1024,
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    precision: str = "high",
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
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        padding_mode, channels_last, dtype,
    )  # fmt: skip
    values = {"x": x, "w": w, "bias": bias, "out": out}
    return explain(settings, values, _needs(backward, needs, out), Context(pool, device, stream))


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
    precision: str = "high",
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
        stride, padding, dilation, groups, workspace_mb, algorithm, precision,
        "zeros", channels_last, dtype, True, output_padding, output_size,
    )  # fmt: skip
    values = {"x": x, "w": w, "bias": bias, "out": out}
    return explain(settings, values, _needs(backward, needs, out), Context(pool, device, stream))


def _needs(backward: Any, needs: Any, out: Any) -> frozenset[str] | None:
    if not flag("backward", backward):
        return None
    if out is not None:
        raise ValueError("out must be None with backward=True: the gradient functions take no out")
    return read_needs(needs)
