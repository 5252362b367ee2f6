"""Prepared layers, which keep their weights in the form that the kernels read."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convws._api.dispatch import convolve, cuda, explain, read_weights
from convws._api.functional import Ints, Padding
from convws._args.call import Context, check_bias
from convws._args.dtypes import check_numeric, result_dtype
from convws._args.resolving import check_rank, check_settings, count_channels
from convws._args.settings import DEFAULT_PRECISION, Settings, flag, integers, read_settings
from convws._core.arrays import Array
from convws._core.plan import Plan
from convws._core.prepared import PackedWeights
from convws._core.progress import Progress
from convws._memory import is_on_gpu
from convws._memory.pool import WorkspacePool

_PICKLE_FORMAT = 2  # format 1 never has `precision`


class _Layer:
    def __init__(self, settings: Settings, w: Any, bias: Any, context: Context, copy: Any) -> None:
        self._settings, self._copy = settings, flag("copy", copy)
        packed = PackedWeights() if self._copy else None
        self._context = context._replace(packed=packed, borrows_weights=not self._copy)
        w, bias = read_weights(settings, w, bias, context)
        result_dtype(settings.dtype, w=w.dtype)
        check_settings(settings, check_rank(w.shape, settings.transposed))
        _, out_channels, _ = count_channels(settings, w.shape)
        if bias is not None:
            check_numeric("bias", bias.dtype)
            check_bias(bias.shape, out_channels)
        self._description = f"w={w.shape} {w.dtype}"
        self._w, self._bias = self._keep(w), self._keep(bias)

    def _keep(self, array: Any) -> Any:
        if array is not None and not isinstance(array, np.ndarray):
            return (
                cuda.Resident.snapshot(array, self._context.stream) if self._copy else array.owner
            )
        if array is not None and self._copy:
            array = np.array(array, order="C")
            array.flags.writeable = False
        return array

    @property
    def nbytes(self) -> int:
        """The memory that the layer owns: its snapshot of the weights, and their packed forms.

        It stays within 8 times the weights in the compute dtype, or 4 MiB if that is more.

        >>> convws.Conv(np.ones((8, 3, 3, 3), np.float32)).nbytes
        864
        """
        owned = [self._w, self._bias, self._context.packed] if self._copy else []
        return sum(array.nbytes for array in owned if array is not None)

    def _run(self, settings: Settings, x: Any, out: Any, progress: Progress) -> Array:
        context = self._context if progress is None else self._context._replace(progress=progress)
        y: Array = convolve(settings, x, self._w, self._bias, out, context)
        return y

    def _explain(self, settings: Settings, x: Any) -> Plan:
        return explain(settings, {"x": x, "w": self._w, "bias": self._bias}, None, self._context)

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, but for `stream`, which means nothing in another process."""
        arguments = self._settings._asdict()
        for private in Settings._field_defaults:
            del arguments[private]
        others = (
            ("padding_mode",) if arguments.pop("transposed") else ("output_padding", "output_size")
        )
        arguments = {name: value for name, value in arguments.items() if name not in others}
        if arguments["precision"] is DEFAULT_PRECISION:
            del arguments["precision"]
        pool, device, *_ = self._context
        arguments.update(w=self._w, bias=self._bias, pool=pool, device=device, copy=self._copy)
        state = {"format": _PICKLE_FORMAT, "arguments": arguments}
        if is_on_gpu(self._w):
            state["weights_on"], weights = cuda.Resident.to_host(w=self._w, bias=self._bias)
            arguments.update(weights)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(f"this layer was pickled by a later convws (format {state['format']})")
        arguments = state["arguments"]
        if device := state.get("weights_on"):
            weights = cuda.Resident.to_device(device, w=arguments["w"], bias=arguments["bias"])
            arguments = {**arguments, **weights}
        kind = Deconv if isinstance(self, Deconv) else Conv
        kind.__init__(self, **arguments)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        shown = (
            f"{n}={getattr(self._settings, n)!r}"
            for n in ("stride", "padding", "dilation", "groups")
        )
        return f"<{type(self).__name__} {self._description}, {', '.join(shown)}>"


class Conv(_Layer):
    """A convolution whose weights are checked and packed once. Thread-safe, and it pickles.

    The parameters are those of `conv`. The layer takes a snapshot of `w` and `bias`; with
    `copy=False` it reads them in place on every call instead, and keeps nothing. Device
    weights stay on their GPU.

    >>> layer = convws.Conv(np.ones((8, 3, 3, 3), np.float32), padding="same", workspace_mb=4)
    >>> layer(np.ones((2, 3, 16, 16), np.float32)).shape
    (2, 8, 16, 16)
    """

    def __init__(
        self,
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
        pool: WorkspacePool | None = None,
        device: str | None = None,
        stream: Any = None,
        copy: bool = True,
    ) -> None:
        settings = read_settings(
            stride, padding, dilation, groups, workspace_mb, algorithm, precision,
            padding_mode, channels_last, dtype,
        )  # fmt: skip
        super().__init__(settings, w, bias, Context(pool, device, stream), copy)

    def __call__(self, x: ArrayLike, out: Any = None, progress: Progress = None) -> Array:
        """Convolve `x`; `out` and `progress` are as for `conv`.

        >>> convws.Conv([[[1.0, 10.0]]])([[1.0, 2.0, 3.0]])
        array([[21., 32.]])
        """
        return self._run(self._settings, x, out, progress)

    def plan(self, x: ArrayLike) -> Plan:
        """Return the plan of a call on `x`, an array or a shape.

        >>> convws.Conv(np.ones((8, 3, 3, 3), np.float32)).plan((2, 3, 16, 16)).output_shape
        (2, 8, 14, 14)
        """
        return self._explain(self._settings, x)


class Deconv(_Layer):
    """A transposed convolution whose weights are checked and packed once; see `Conv`.

    The parameters are those of `deconv`.

    >>> layer = convws.Deconv(np.ones((3, 8, 3, 3), np.float32), stride=2, padding=1)
    >>> layer(np.ones((2, 3, 16, 16), np.float32), output_size=(32, 31)).shape
    (2, 8, 32, 31)
    """

    def __init__(
        self,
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
        pool: WorkspacePool | None = None,
        device: str | None = None,
        stream: Any = None,
        copy: bool = True,
    ) -> None:
        settings = read_settings(
            stride, padding, dilation, groups, workspace_mb, algorithm, precision,
            "zeros", channels_last, dtype, True, output_padding, output_size,
        )  # fmt: skip
        super().__init__(settings, w, bias, Context(pool, device, stream), copy)

    def __call__(
        self,
        x: ArrayLike,
        out: Any = None,
        progress: Progress = None,
        *,
        output_size: Ints | None = None,
    ) -> Array:
        """Apply the layer to `x`; an `output_size` here replaces the layer's own.

        >>> convws.Deconv([[[5.0]]], stride=2)([[1.0, 2.0]], output_size=4)
        array([[ 5.,  0., 10.,  0.]])
        """
        return self._run(self._sized(output_size), x, out, progress)

    def plan(self, x: ArrayLike, *, output_size: Ints | None = None) -> Plan:
        """Return the plan of a call on `x`, an array or a shape.

        >>> convws.Deconv(np.ones((3, 8, 2), np.float32), stride=2).plan((2, 3, 16)).output_shape
        (2, 8, 32)
        """
        return self._explain(self._sized(output_size), x)

    def _sized(self, output_size: Ints | None) -> Settings:
        if output_size is None:
            return self._settings
        return self._settings._replace(output_size=integers("output_size", output_size))
