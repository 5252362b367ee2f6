"""`Network`: its arguments and pickles, and the way of a call from its trace to its jobs."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from convws._args.dtypes import check_real, is_real
from convws._args.settings import (
    DEFAULT_PRECISION,
    choice,
    is_shape,
    read_dtype,
    spec_of_shape,
)
from convws._arrays.out_of_core import is_dask, is_traced, unwrap
from convws._arrays.sources import as_source
from convws._arrays.targets import Operand, as_targets, commit
from convws._core.arrays import Spec, describe
from convws._core.geometry import PADDING_MODES
from convws._core.loading import LateModule, late
from convws._core.progress import Progress
from convws._core.regions import shape_of, slices
from convws._core.threads import get_num_threads
from convws._memory.pool import WorkspacePool
from convws._network.inputs import Inputs, read_halo
from convws._network.limits import MemorySettings

if TYPE_CHECKING:
    from convws._network.building import model as models
    from convws._network.building.trace import Trace
    from convws._network.onnx.from_torch import Exported
    from convws._network.onnx.model import OnnxModel
    from convws._network.planning import cache
    from convws._network.planning import region as regions
    from convws._network.planning.jobs import Job
    from convws._network.planning.report import NetworkPlan
    from convws._network.running import call as calls
    from convws._network.running import lazy
    from convws._network.running import profile as profiles
    from convws._network.running.profile import Profile, Times
    from convws._network.streaming import stream as streams
    from convws._network.streaming.stream import Stream
else:  # they import the kernels, or Dask
    models, cache, regions, calls, lazy, profiles, streams = (
        LateModule(f"convws._network.{name}")
        for name in [
            "building.model",
            "planning.cache",
            "planning.region",
            "running.call",
            "running.lazy",
            "running.profile",
            "streaming.stream",
        ]
    )

_PICKLE_FORMAT = 2  # format 1 lacks `pad`, `halo` and `precision`, and takes their defaults


@late
def _onnx_model() -> "type[OnnxModel]":
    try:
        from convws._network.onnx.model import OnnxModel
    except ImportError as error:
        raise ImportError("from_onnx needs the onnx package: install convws[onnx]") from error

    return OnnxModel


@late
def _torch_export() -> "type[Exported]":
    try:
        _onnx_model()
        from convws._network.onnx.from_torch import Exported
    except ImportError as error:
        raise ImportError("from_torch needs torch and onnx: install convws[torch]") from error

    return Exported


class _Call(NamedTuple):
    traced: "Trace"
    jobs: "list[Job]"
    inputs: list[Spec]
    results: Sequence[Spec]


def _batch(inputs: Sequence[Spec]) -> int:
    return math.prod(inputs[0].shape[:1])


class Network:
    """A model whose tensors and scratch all have planned places in one arena.

    Parameters
    ----------
    model
        A function from arrays to an array or a tuple of them. It may use convolutions, other
        networks, `convws.nn`, the ndimage filters, and NumPy's arithmetic, slices and reductions.
    input_shape, dtype
        The input's shape, or a tuple of them, and the dtype that inputs are read as. The first axis
        may have any size. None leaves a size free, or all; the model is traced for each new one.
    workspace_mb
        The ceiling on intermediates and scratch together, in MiB, kept by tiling the batch and then
        rolling through space. One that is too small even for that is enlarged.
    arena_mb
        A hard size for the arena. What does not fit is leased from `spill_pool`. Without a
        `spill_pool` that is `pool` itself, so no memory is saved.
    pool, spill_pool
        Where the arena and the spilled tensors come from; by default, `default_pool()` and `pool`.
        A `spill_pool` also takes what must be kept whole and does not fit `workspace_mb`.
    pad
        A padding mode. The end of each spatial axis is padded to a multiple of the model's total
        stride, and the results are cropped back.
    halo
        Allows approximate tiles, for an input that does not fit whole. Each then runs as an image
        of its own, with this many elements of the input around it: one number, or one per axis.
    precision
        As for `conv`, in every layer that does not set its own.

    Examples
    --------
    >>> layer = convws.Conv(np.ones((8, 3, 3, 3), np.float32), padding=1)
    >>> net = convws.Network(lambda x: convws.nn.max_pool(layer(x), 2), (4, 3, None, None))
    >>> net(np.ones((5, 3, 16, 16), np.float32)).shape, net.batch_tile
    ((5, 8, 8, 8), 4)
    """

    _file: "OnnxModel | None" = None

    def __init__(
        self,
        model: Callable[..., Any],
        input_shape: Any = None,
        dtype: DTypeLike = "float32",
        *,
        workspace_mb: float = 1024,
        arena_mb: float | None = None,
        pool: WorkspacePool | None = None,
        spill_pool: WorkspacePool | None = None,
        pad: str | None = None,
        halo: int | Sequence[int] | None = None,
        precision: str = DEFAULT_PRECISION,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a function of arrays, got {type(model).__name__}")
        self._inputs = Inputs.of(model, input_shape, self._file.names if self._file else None)
        sizes = self._file.check_sizes(self._inputs.sizes) if self._file else self._inputs.sizes
        if (dtype := read_dtype(dtype)) not in (np.float16, np.float32, np.float64):
            raise TypeError(f"dtype must be float16, float32 or float64, got {dtype}")
        self._memory = MemorySettings(workspace_mb, arena_mb, pool, spill_pool)
        self._halo = read_halo(halo, sizes[0])
        if precision is not DEFAULT_PRECISION:
            precision = str(choice("precision", precision, ("high", "fast")))
        pad = None if pad is None else str(choice("pad", pad, PADDING_MODES))
        self._model = models.Model(model, sizes, dtype, precision, pad)
        self._plans = cache.PlanCache(self._model, self._halo, self._memory.limits())
        self._latest: Any = None  # the inputs and the results whose plan the attributes describe
        self._is_fixed = all(own is not None and None not in own for own in sizes)
        if all(own is not None and None not in own[1:] for own in sizes):
            self._call(
                list(map(Spec.contiguous, self._plans.declared_shapes(), self._model.dtypes))
            )

    @classmethod
    def from_onnx(
        cls,
        model: Any,
        input_shape: Any = None,
        dtype: DTypeLike | None = None,
        *,
        workspace_mb: float = 1024,
        arena_mb: float | None = None,
        pool: WorkspacePool | None = None,
        spill_pool: WorkspacePool | None = None,
        pad: str | None = None,
        halo: int | Sequence[int] | None = None,
        precision: str = DEFAULT_PRECISION,
    ) -> Self:
        """Read a convolutional model from an ONNX file's path, its bytes or a `ModelProto`.

        The sizes and the dtype are the file's unless they are given, and its symbolic sizes are
        free. A `ValueError` lists every node that is not supported. The network pickles.

        >>> import onnx.parser
        >>> text = "relu (float[1, 1, n] x) => (float[1, 1, n] y) { y = Relu(x) }"
        >>> model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
        >>> convws.Network.from_onnx(model)([[[-1.0, 2.0]]])
        array([[[0., 2.]]], dtype=float32)
        """
        network, memory = cls.__new__(cls), MemorySettings(workspace_mb, arena_mb, pool, spill_pool)
        network._open(
            model, input_shape, dtype, **memory._asdict(), halo=halo, pad=pad, precision=precision
        )
        return network

    @classmethod
    def from_torch(
        cls,
        module: Any,
        input_shape: Any,
        dtype: DTypeLike | None = None,
        *,
        workspace_mb: float = 1024,
        arena_mb: float | None = None,
        pool: WorkspacePool | None = None,
        spill_pool: WorkspacePool | None = None,
        pad: str | None = None,
        halo: int | Sequence[int] | None = None,
        precision: str = DEFAULT_PRECISION,
    ) -> Self:
        """Read a copy of a `torch.nn.Module`, in eval mode, through PyTorch's ONNX exporter.

        If sizes are free, it is compared with the module at a second size. The network pickles.

        >>> import torch
        >>> convws.Network.from_torch(torch.nn.ReLU(), (1, 1, None))([[[-1.0, 2.0]]])
        array([[[0., 2.]]], dtype=float32)
        """
        if input_shape is None:
            raise ValueError("input_shape must be given, with None for a free size")
        sizes: Any = Inputs.of(module, input_shape, None).sizes
        exported = _torch_export()(module, sizes)
        exported.check(lambda x: cls.from_onnx(exported.file)(x))
        network, memory = cls.__new__(cls), MemorySettings(workspace_mb, arena_mb, pool, spill_pool)
        settings = {**memory._asdict(), "pad": pad, "halo": halo, "precision": precision}
        network._open(
            exported.file, input_shape, exported.dtype if dtype is None else dtype, **settings
        )
        return network

    def _open(self, model: Any, input_shape: Any, dtype: Any, **settings: Any) -> None:
        file = self._file = _onnx_model()(model)
        Network.__init__(
            self, file, input_shape, file.dtype if dtype is None else dtype, **settings
        )

    def __getstate__(self) -> dict[str, Any]:
        if self._file is None:
            raise TypeError(
                "only a Network from ONNX or torch can be pickled or copied; otherwise pickle its "
                "model or layers, and make a Network of them where it is to run"
            )
        arguments = {
            "input_shape": self._declared(),
            "dtype": self._model.dtype.name,
            **self._memory._asdict(),
            "pad": self._model.pad,
            "halo": self._halo[0] if self._halo and len(self._halo) == 1 else self._halo,
        }
        if self._model.precision is not DEFAULT_PRECISION:
            arguments["precision"] = self._model.precision
        return {
            "format": _PICKLE_FORMAT,
            "arguments": {"model": self._file.to_bytes(), **arguments},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"this network was pickled by a later convws (format {state['format']})"
            )
        self._open(**state["arguments"])

    def _explained(self) -> "NetworkPlan":
        if self._latest is None:
            raise ValueError("a network with free sizes has no plan yet; call it, or its plan(x)")
        return self._explain(self._call(*self._latest))

    def _explain(self, call: _Call) -> "NetworkPlan":
        return self._plans.explain(call.traced, call.jobs, _batch(call.inputs))

    def _declared(self) -> Any:
        sizes = self._model.sizes
        return tuple(sizes) if len(sizes) > 1 else sizes[0]

    @property
    def batch_tile(self) -> int:
        """How many samples go through the network at a time.

        >>> model = lambda x: convws.nn.global_avg_pool(convws.nn.relu(x))
        >>> convws.Network(model, (8, 1, 512, 512), workspace_mb=4.5).batch_tile
        3
        """
        return self._explained().batch_tile

    @property
    def enlarged(self) -> bool:
        """Whether even tiles of one sample need more than the budget.

        >>> model = lambda x: convws.nn.global_avg_pool(convws.nn.relu(x))
        >>> [convws.Network(model, (8, 1, 512, 512), workspace_mb=n).enlarged for n in (0.5, 0)]
        [False, True]
        """
        return self._explained().enlarged

    @property
    def arena_bytes(self) -> int:
        """What each call leases from `pool` for its whole length.

        >>> model = lambda x: convws.nn.global_avg_pool(convws.nn.relu(x))
        >>> convws.Network(model, (8, 1, 512, 512), workspace_mb=4).arena_bytes <= 4 * 2**20
        True
        """
        return self._explained().arena_bytes

    @property
    def lower_bound_bytes(self) -> int:
        """The most bytes that are live at once, which no placement can beat.

        >>> net = convws.Network(convws.nn.relu, (8, 1, 512, 512))
        >>> net.lower_bound_bytes <= net.arena_bytes
        True
        """
        return self._explained()._lower_bound

    @property
    def spilled_bytes(self) -> int:
        """What each call leases from the spill pool. Tensors reuse it, as they do the arena.

        >>> model = lambda x: convws.nn.global_avg_pool(convws.nn.relu(x))
        >>> convws.Network(model, (2, 1, 256, 256), arena_mb=0.1).spilled_bytes // 1024
        512
        """
        return self._explained().spilled_bytes

    @property
    def weight_bytes(self) -> int:
        """What is kept outside the budget: weights, constants, and the plans' packed forms.

        It is at most twice the weights, plus `workspace_mb`, plus 4 MiB.

        >>> layer = convws.Conv(np.ones((8, 3, 3, 3), np.float32))
        >>> convws.Network(layer, (1, 3, 16, 16)).weight_bytes >= 8 * 3 * 3 * 3 * 4
        True
        """
        return self._plans.weight_bytes(self._file.constants.values() if self._file else ())

    def plan(self, x: Any, *, out: Any = None) -> "NetworkPlan":
        """Return the plan of a call. `x` may be a shape, which stands for a C-contiguous array.

        It has `output_shape`, `batch_tile`, `tile_shape`, `enlarged`, `arena_bytes`,
        `spilled_bytes` and `work`, and prints as a summary and a table.

        >>> layer = convws.Conv(np.ones((16, 16, 3, 3), np.float32), padding=1)
        >>> net = convws.Network(lambda x: layer(layer(x)), (1, 16, None, None), workspace_mb=8)
        >>> plan = net.plan((1, 16, 4000, 4000))
        >>> plan.output_shape, plan.tile_shape < plan.output_shape, plan.arena_bytes <= 8 * 2**20
        ((1, 16, 4000, 4000), True, True)
        """
        given = zip(self._inputs.named(x).items(), self._model.dtypes)
        inputs, specs = {}, []
        for (name, value), dtype in given:
            if not is_shape(value):
                inputs[name] = as_source(name, value)
            specs.append(
                describe(inputs[name]) if name in inputs else spec_of_shape(name, value, dtype)
            )
        targets = [] if out is None else self._targets(out, self._trace(specs), specs, inputs)[1]
        return self._explain(self._call(specs, list(map(describe, targets))))

    def __str__(self) -> str:
        if self._latest is None:
            return f"a network for inputs of shape {self._declared()}, which has no plan yet"
        return str(self._explained())

    def __call__(
        self, x: Any, out: Any = None, progress: Progress = None, *, region: Any = None
    ) -> Any:
        """Return `model(x)`. Several inputs are a tuple, as is `out` if the model returns one.

        Both may be out-of-core, and a Dask `x` gives a lazy result. `progress` is as for `conv`,
        and counts the steps of every tile. With a `region`, a tuple of slices, only that part of
        the result is computed: it is returned, or written to its place in the whole `out`.

        >>> net = convws.Network(lambda x: convws.nn.relu(x + 1), (1, 1, 2))
        >>> net([[[-3.0, 2.0]]]), net([[[-3.0, 2.0]]], region=np.s_[..., 1:])
        (array([[[0., 3.]]], dtype=float32), array([[[3.]]], dtype=float32))
        """
        kind = None
        if type(x) is np.ndarray and out is None and region is None:
            kind = describe(x), get_num_threads()
            if call := self._plans.last_call.get(kind):
                outs = self._results(call, [x], progress)
                return tuple(outs) if call.traced.returns_tuple else outs[0]
        inputs = self._inputs.named(x)
        if type(x) is not np.ndarray:
            inputs = {name: unwrap(value) for name, value in inputs.items()}
            if any(map(is_traced, inputs.values())):
                return self._record(list(inputs.values()), out, region)
            if out is None and any(map(is_dask, inputs.values())):
                return self._run_lazily(list(inputs.values()), progress, region)
            inputs = {name: as_source(name, value) for name, value in inputs.items()}
        specs = list(map(describe, inputs.values()))
        traced = self._trace(specs)
        shapes = self._plans.output_shapes(traced, _batch(specs))
        parts = (
            None if region is None else regions.read_regions(region, shapes, traced.returns_tuple)
        )
        if out is None:
            shapes = shapes if parts is None else list(map(shape_of, parts))
            outs = [np.empty(shape, t.dtype) for shape, t in zip(shapes, traced.graph.outputs)]
            results: list[Any] = outs
        else:
            outs, targets = self._targets(out, traced, specs, inputs)
            results = targets if parts is None else list(map(regions.part_of, targets, parts))
        if parts is None or any(map(all, parts)):
            arrays, part = list(inputs.values()), None
            if parts is not None:
                part = self._plans.within(traced, _batch(specs), parts)
                arrays = [regions.part_of(arrays[i], window) for i, window in part.windows]
                specs = list(map(describe, arrays))
            call = self._call(specs, list(map(describe, results)), part)
            if kind:
                self._plans.last_call = {kind: call}
            calls.run_jobs(call.jobs, [*arrays, *results], self._memory, progress, stacklevel=2)
            if out is not None:
                commit(*targets)
        return tuple(outs) if traced.returns_tuple else outs[0]

    def profile(self, x: Any) -> "Profile":
        """Run once, and return each step's `name`, `algorithm` and `seconds`, slowest first.

        >>> layer = convws.Conv(np.ones((8, 3, 3, 3), np.float32))
        >>> [row.name for row in convws.Network(layer).profile(np.ones((1, 3, 16, 16)))]
        ['step 0']
        """
        inputs = [as_source(name, value) for name, value in self._inputs.named(x).items()]
        call = self._call(list(map(describe, inputs)))
        times: list[Times] = [defaultdict(float) for _ in call.jobs]
        self._results(call, inputs, times=times)
        return profiles.Profile.of(zip((job.plan for job in call.jobs), times))

    def stream(self, axis: int = -1) -> "Stream":
        """Return a stream, which takes the input in blocks of any length along `axis`.

        Its `push(block)` returns the outputs that are now final, and `finish()` returns the rest
        and starts afresh. Joined, they are the result for the joined blocks, to rounding.

        >>> running_sum = convws.Conv(np.ones((1, 1, 3), np.float32), padding=[(2, 0)])
        >>> stream = convws.Network(running_sum).stream()
        >>> stream.push([[[1, 2]]]), stream.push([[[3]]])
        (array([[[1., 3.]]], dtype=float32), array([[[6.]]], dtype=float32))
        """

        def run(inputs: Sequence[Any]) -> list[Any]:
            traced = self._plans.trace([x.shape for x in inputs])
            return self._results(self._call(list(map(describe, inputs)), (), traced), [*inputs])

        owner = streams.Owner(self._model, self._inputs, self._memory, self._plans.trace, run)
        return streams.Stream(owner, axis)

    def _results(
        self, call: _Call, inputs: list[Any], progress: Progress = None, times: Sequence[Any] = ()
    ) -> list[Any]:
        results = [np.empty(shape, dtype) for shape, dtype, _ in call.results]
        arrays = inputs + results
        calls.run_jobs(call.jobs, arrays, self._memory, progress, stacklevel=3, times=times)
        return results

    def _record(self, inputs: list[Any], out: Any, region: Any) -> Any:
        """Add this network's steps to those of the one whose model has called it."""
        if out is not None or region is not None or not all(map(is_traced, inputs)):
            raise TypeError("in a model, a network takes only stand-ins, and no out or region")
        self._model.check([x.shape for x in inputs])
        return self._model(*inputs)

    def _run_lazily(self, inputs: list[Any], progress: Progress, region: Any) -> Any:
        arrays = lazy.as_lazy(inputs, progress)
        traced = self._trace(arrays)
        results = lazy.run_lazily(arrays, traced, self._plans, self._memory)
        if region is not None:
            parts = regions.read_regions(region, [y.shape for y in results], traced.returns_tuple)
            results = tuple(y[slices(part)] for y, part in zip(results, parts))
        return results if traced.returns_tuple else results[0]

    def _trace(self, inputs: Sequence[Any]) -> "Trace":
        self._model.check(shapes := [x.shape for x in inputs])
        for x in inputs:
            check_real("x", x.dtype)
        return self._plans.trace(shapes)

    def _call(
        self, inputs: list[Spec], results: Sequence[Spec] = (), part: "Trace | None" = None
    ) -> _Call:
        """Results that are not described are C-contiguous. `part` is the trace of a region."""
        traced = part or self._trace(inputs)
        if not results:
            shapes = self._plans.output_shapes(traced, _batch(inputs))
            results = [Spec.contiguous(s, t.dtype) for s, t in zip(shapes, traced.graph.outputs)]
        jobs = self._plans.jobs(traced, [*inputs, *results], get_num_threads())
        if part is None and (self._latest is None or not self._is_fixed):
            self._latest = inputs, results
        return _Call(traced, jobs, inputs, results)

    def _targets(
        self, out: Any, traced: "Trace", specs: list[Spec], inputs: dict[str, Operand]
    ) -> tuple[list[Any], list[Operand]]:
        """Return each `out`, and what to write its result to, once all are known to suit."""
        outs = list(out) if traced.returns_tuple and isinstance(out, (tuple, list)) else [out]
        shapes = self._plans.output_shapes(traced, _batch(specs))
        if len(outs) != len(shapes):
            raise ValueError(f"out must be a tuple of {len(shapes)} arrays, got {len(outs)}")
        targets = as_targets(outs, inputs | traced.borrowed_arrays())
        for target, shape, tensor in zip(targets, shapes, traced.graph.outputs):
            if target.shape != shape:
                raise ValueError(f"out must have the result's shape {shape}, got {target.shape}")
            casting: Any = "same_kind" if target.dtype.kind == "f" else "safe"
            if not (is_real(target.dtype) and np.can_cast(tensor.dtype, target.dtype, casting)):
                fitting = "real floats" if tensor.dtype.kind == "f" else f"every {tensor.dtype}"
                raise TypeError(f"out must hold {fitting}, as the result does; got {target.dtype}")
        return outs, targets
