"""`Network`: checking a call, and running its plans in the leased arena."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convws._args.dtypes import check_out, check_real
from convws._args.settings import choice, integers, is_shape, read_dtype, spec_of_shape
from convws._arrays.out_of_core import is_dask, unwrap
from convws._arrays.sources import as_source
from convws._arrays.targets import Operand, as_targets, commit
from convws._core.arrays import Spec, describe
from convws._core.geometry import Shape
from convws._core.loading import LateModule, late
from convws._core.progress import Progress, reporter
from convws._core.threads import get_num_threads
from convws._memory.pool import WorkspacePool
from convws._network.limits import MemorySettings

if TYPE_CHECKING:
    from convws._network.building.trace import Trace
    from convws._network.onnx.model import OnnxModel
    from convws._network.planning import cache, report
    from convws._network.planning.jobs import Job
    from convws._network.planning.report import NetworkPlan
    from convws._network.running import lazy, stages
else:  # they import the kernels, or Dask
    cache, report, lazy, stages = (
        LateModule(f"convws._network.{name}")
        for name in ("planning.cache", "planning.report", "running.lazy", "running.stages")
    )

_PICKLE_FORMAT = 2  # format 1 lacks `halo` and `precision`, and takes their defaults


@late
def _onnx_model() -> "type[OnnxModel]":
    try:
        from convws._network.onnx.model import OnnxModel
    except ImportError as error:
        raise ImportError("from_onnx needs the onnx package: install convws[onnx]") from error

    return OnnxModel


def _read_sizes(input_shape: Any, least_rank: int) -> tuple[int | None, ...]:
    if isinstance(input_shape, (tuple, list)):
        sizes: Any = tuple(n if n is None else integers("input_shape", n) for n in input_shape)
    else:
        sizes = integers("input_shape", input_shape)
    is_shape = isinstance(sizes, tuple) and len(sizes) >= least_rank
    if is_shape and all(
        n is None or (type(n) is int and n >= min(a, 1)) for a, n in enumerate(sizes)
    ):
        return tuple(sizes)
    raise ValueError(
        f"input_shape must be (N, C, *spatial), with None for a free size; got {input_shape!r}"
    )


def _read_halo(halo: Any, rank: int) -> Shape | None:
    if halo is None:
        return None
    sizes: Any = integers("halo", halo)
    each = sizes if isinstance(sizes, tuple) else (sizes,) * max(rank, 1)
    if len(each) != rank or not all(type(n) is int and n >= 0 for n in each):
        raise ValueError(
            f"halo must be an integer >= 0, or one for each of the {rank} spatial axes; "
            f"got {halo!r}"
        )
    return each


class Network:
    """A model whose tensors and scratch all have planned places in one arena.

    Parameters
    ----------
    model
        A function from one array to an array or a tuple of them. It may use convolutions, as
        functions or layers, `+ - * /`, basic slices, `reshape` and `convws.nn`.
    input_shape, dtype
        `(N, C, *spatial)` and the dtype that the input is read as. Any batch size runs. None leaves
        a size free, and the model is then traced again for each new one.
    workspace_mb
        The ceiling on intermediates and scratch together, in MiB, kept by tiling the batch and then
        rolling through space. One that is too small even for that is enlarged.
    arena_mb
        A hard size for the arena. What does not fit is leased from `spill_pool`. Without a
        `spill_pool` that is `pool` itself, so no memory is saved.
    pool, spill_pool
        Where the arena and the spilled tensors come from; by default, `default_pool()` and `pool`.
        A `spill_pool` also takes what must be kept whole and does not fit `workspace_mb`.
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
        model: Callable[[Any], Any],
        input_shape: Sequence[int | None],
        dtype: DTypeLike = "float32",
        *,
        workspace_mb: float = 1024,
        arena_mb: float | None = None,
        pool: WorkspacePool | None = None,
        spill_pool: WorkspacePool | None = None,
        halo: int | Sequence[int] | None = None,
        precision: str = "high",
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a function of one array, got {type(model).__name__}")
        is_file = model is self._file
        self._sizes, self._dtype = _read_sizes(input_shape, 1 if is_file else 3), read_dtype(dtype)
        if self._dtype not in (np.float16, np.float32, np.float64):
            raise TypeError(f"dtype must be float16, float32 or float64, got {self._dtype}")
        self._memory = MemorySettings(workspace_mb, arena_mb, pool, spill_pool)
        self._halo = _read_halo(halo, len(self._sizes) - 2)
        self._precision = str(choice("precision", precision, ("high", "fast")))
        described = cache.Model(
            model, is_file, self._sizes, self._dtype, self._precision, self._halo
        )
        self._plans = cache.PlanCache(described, self._memory.limits())
        self._latest: list[Spec] | None = None  # the arrays whose plan the attributes describe
        if None not in self._sizes[1:]:
            self._jobs([Spec.contiguous(self._plans.trial_shape, self._dtype)])

    @classmethod
    def from_onnx(
        cls,
        model: Any,
        input_shape: Sequence[int | None] | None = None,
        dtype: DTypeLike | None = None,
        *,
        workspace_mb: float = 1024,
        arena_mb: float | None = None,
        pool: WorkspacePool | None = None,
        spill_pool: WorkspacePool | None = None,
        halo: int | Sequence[int] | None = None,
        precision: str = "high",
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
        network._open(model, input_shape, dtype, **memory._asdict(), halo=halo, precision=precision)
        return network

    def _open(self, model: Any, input_shape: Any, dtype: Any, **settings: Any) -> None:
        file = self._file = _onnx_model()(model)
        sizes = file.check_sizes(None if input_shape is None else _read_sizes(input_shape, 1))
        Network.__init__(self, file, sizes, file.dtype if dtype is None else dtype, **settings)

    def __getstate__(self) -> dict[str, Any]:
        if self._file is None:
            raise TypeError(
                "only a Network from ONNX can be pickled or copied; otherwise pickle its model or "
                "layers, and make a Network of them where it is to run"
            )
        arguments = {
            "input_shape": self._sizes,
            "dtype": self._dtype.name,
            **self._memory._asdict(),
            "halo": self._halo,
            "precision": self._precision,
        }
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
        return self._explain(self._latest)

    def _explain(self, specs: list[Spec]) -> "NetworkPlan":
        return self._plans.explain(*self._jobs(specs), specs[0].shape[0])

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
        inputs = {} if is_shape(x) else {"x": as_source("x", x)}
        spec = describe(inputs["x"]) if inputs else spec_of_shape("x", x, self._dtype)
        targets = [] if out is None else self._targets(out, self._trace(spec), spec, inputs)[1]
        return self._explain([spec, *map(describe, targets)])

    def __str__(self) -> str:
        if self._latest is None:
            return f"a network for inputs of shape {self._sizes}, which has no plan yet"
        return str(self._explained())

    def __call__(self, x: ArrayLike, out: Any = None, progress: Progress = None) -> Any:
        """Return `model(x)`. `out` is an array, or a tuple of them if the model returns one.

        Both may be out-of-core, and a Dask `x` gives a lazy result. `progress` is as for `conv`,
        and counts the steps of every tile.

        >>> net = convws.Network(lambda x: convws.nn.relu(x + 1), (1, 1, 2))
        >>> net([[[-3.0, 2.0]]])
        array([[[0., 3.]]], dtype=float32)
        """
        if type(x) is not np.ndarray and is_dask(x := unwrap(x)) and out is None:
            return lazy.run_lazily(x, progress, self._trace, self._plans, self._memory)
        source = as_source("x", x)
        traced = self._trace(source)
        results: list[Any]
        if out is None:
            shapes = self._plans.output_shapes(traced, source.shape[0])
            results = outs = [np.empty(s, t.dtype) for s, t in zip(shapes, traced.graph.outputs)]
        else:
            outs, results = self._targets(out, traced, source, {"x": source})
        arrays = [source, *results]
        self._run(self._jobs(list(map(describe, arrays)), traced)[1], arrays, progress)
        if out is not None:
            commit(*results)
        return tuple(outs) if traced.returns_tuple else outs[0]

    def _trace(self, x: Any) -> "Trace":
        sizes = self._sizes[1:]
        if x.shape[1:] != sizes or not x.shape:
            is_met = (
                found == size or (size is None and found) for size, found in zip(sizes, x.shape[1:])
            )
            if len(x.shape) != len(self._sizes) or not all(is_met):
                wanted = ", ".join(["N", *("any" if size is None else str(size) for size in sizes)])
                raise ValueError(
                    f"step 0 (input): x must have shape ({wanted}), as the network was built for; "
                    f"got {x.shape}"
                )
        check_real("x", x.dtype)
        return self._plans.trace(x.shape)

    def _jobs(self, specs: list[Spec], traced: "Trace | None" = None) -> "tuple[Trace, list[Job]]":
        """`specs` are those of `x`, and then of the results unless they are C-contiguous."""
        traced = traced or self._trace(specs[0])
        if len(specs) == 1:
            shapes = self._plans.output_shapes(traced, specs[0].shape[0])
            outputs = zip(shapes, traced.graph.outputs)
            specs = [*specs, *(Spec.contiguous(shape, t.dtype) for shape, t in outputs)]
        jobs = self._plans.jobs(traced, specs, get_num_threads())
        if self._latest is None or None in self._sizes:
            self._latest = specs
        return traced, jobs

    def _run(self, jobs: "list[Job]", arrays: list[Any], progress: Progress) -> None:
        arena = spill = done = total = 0
        for job in jobs:
            arena = max(arena, job.plan.tiers.arena_bytes)
            spill = max(spill, job.plan.tiers.spill_bytes)
            total += job.plan.total_steps * job.runs
        if any(job.plan.is_enlarged for job in jobs):
            report.tell_of_excess(max((job.plan for job in jobs), key=lambda plan: plan.nbytes), 4)
        release = self._memory.page_releaser() if spill else None

        def advance(steps: int) -> None:
            nonlocal done
            if release:
                release()
            tell(done := done + steps, total)

        with reporter(progress) as tell, self._memory.lease(arena, spill) as leases:
            told = None if progress is None and release is None else advance
            for job in jobs:
                own = job.lengthened.arrays(arrays) if job.lengthened else arrays
                for corners in job.corners():
                    stages.run(job.plan, own, corners, leases, told)
            if total == 0:
                tell(1, 1)

    def _targets(
        self, out: Any, traced: "Trace", x: Any, inputs: dict[str, Operand]
    ) -> tuple[list[Any], list[Operand]]:
        """Return each `out`, and what to write its result to, once all are known to suit."""
        outs = list(out) if traced.returns_tuple and isinstance(out, (tuple, list)) else [out]
        shapes = self._plans.output_shapes(traced, x.shape[0])
        if len(outs) != len(shapes):
            raise ValueError(f"out must be a tuple of {len(shapes)} arrays, got {len(outs)}")
        targets = as_targets(outs, inputs | traced.borrowed_arrays())
        for target, shape, tensor in zip(targets, shapes, traced.graph.outputs):
            if target.shape != shape:
                raise ValueError(f"out must have the result's shape {shape}, got {target.shape}")
            check_out(target.dtype, tensor.dtype)
            if target.dtype.kind != "f":
                raise TypeError(f"a network's out must hold real floats, got dtype {target.dtype}")
        return outs, targets
