"""`Network`: checking a call, and running the steps tile by tile in the leased arena."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convws._dtypes import check_cast, check_out
from convws._execute import logger
from convws._memory import Workspace, WorkspaceError
from convws._network.blueprint import make_blueprint, schedule_step
from convws._network.graph import Tensor
from convws._network.operations import Run
from convws._network.report import describe_network
from convws._network.trace import trace
from convws._operands import Array, Spec, address, as_array, check_writable
from convws._plan import ALIGNMENT, MIB, format_bytes
from convws._pool import WorkspacePool, host_pool
from convws._progress import Progress, reporter
from convws._settings import integers, read_dtype, read_megabytes
from convws._threads import get_num_threads


class _Bound(NamedTuple):
    """A step made ready for one size of tile and one layout of the input and the outputs."""

    run: Run
    inputs: list[tuple[int, int]]  # (slot, byte offset)
    result: int
    scratch: int
    leased: list[int]  # spilled slots that begin here
    returned: list[int]


class Network:
    """A model traced once, whose tensors and scratch all have fixed places in one arena.

    Parameters
    ----------
    model
        A function from one array to an array or a tuple of them. It may use `Conv` and `Deconv`
        layers, `+`, basic slices and `convws.nn`.
    input_shape, dtype
        `(N, C, *spatial)` and the dtype that the input is read as. Any batch size runs.
    workspace_mb
        The ceiling on intermediates and scratch together, in MiB, kept by tiling the batch. One
        that is too small for a batch of one is enlarged.
    arena_mb
        A hard size for the arena. What does not fit is leased from `spill_pool` while it lives.
    pool, spill_pool
        Where the arena and the spilled tensors come from; by default, `default_pool()` and `pool`.

    Examples
    --------
    >>> layer = convws.Conv(np.ones((8, 3, 3, 3), np.float32), padding=1)
    >>> net = convws.Network(lambda x: convws.nn.max_pool(layer(x), 2), (4, 3, 16, 16))
    >>> net(np.ones((5, 3, 16, 16), np.float32)).shape, net.batch_tile
    ((5, 8, 8, 8), 4)
    """

    __module__ = "convws"

    def __init__(
        self,
        model: Callable[[Any], Any],
        input_shape: Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        workspace_mb: float = 1024,
        arena_mb: float | None = None,
        pool: WorkspacePool | None = None,
        spill_pool: WorkspacePool | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a function of one array, got {type(model).__name__}")
        shape: Any = integers("input_shape", input_shape)
        is_flat = isinstance(shape, tuple) and all(isinstance(size, int) for size in shape)
        if not is_flat or len(shape) < 3 or shape[0] < 0 or min(shape[1:]) < 1:
            raise ValueError(f"input_shape must be (N, C, *spatial), got {input_shape!r}")
        if (dtype := read_dtype(dtype)) not in (np.float16, np.float32, np.float64):
            raise TypeError(f"dtype must be float16, float32 or float64, got {dtype}")
        self._pool, self._spill_pool = pool, spill_pool
        limit, spill_limit = (each._limit_bytes for each in self._pools())
        self._budget, capacity = read_megabytes("workspace_mb", workspace_mb) * MIB, math.inf
        if arena_mb is not None:
            capacity = min(read_megabytes("arena_mb", arena_mb) * MIB, limit)
        if arena_mb is not None and spill_pool not in (None, pool):
            limit = capacity + spill_limit
        self._budget = min(self._budget, limit)

        batch = max(shape[0], 1)
        self._graph = trace(model, (batch, *shape[1:]), dtype)
        room = None if capacity == math.inf else int(capacity) // ALIGNMENT * ALIGNMENT
        self._threads = get_num_threads()
        self._blueprint = make_blueprint(
            self._graph, batch, self._budget, room, spill_limit, self._threads
        )
        needed = self._blueprint.total_bytes
        if self._blueprint.peak_spill > spill_limit:
            needed, limit = self._blueprint.peak_spill, spill_limit
        if needed > limit:
            raise WorkspaceError(
                f"this network needs {format_bytes(needed)} at batch size 1, above the pools' "
                f"limit of {format_bytes(int(limit))}; raise limit_mb, or spill with arena_mb"
            )
        self._bind = functools.lru_cache(maxsize=16)(self._bind_steps)

    @property
    def batch_tile(self) -> int:
        """How many samples go through the network at a time."""
        return self._blueprint.samples

    @property
    def enlarged(self) -> bool:
        """Whether a batch of one needs more than the budget."""
        return self._blueprint.total_bytes > self._budget

    @property
    def arena_bytes(self) -> int:
        """What each call leases from `pool` for its whole length."""
        return self._blueprint.arena_bytes

    @property
    def lower_bound_bytes(self) -> int:
        """The most bytes that are live at once, which no placement can beat."""
        return self._blueprint.lower_bound_bytes

    @property
    def spilled_bytes(self) -> int:
        """The total size of the tensors and scratch that did not fit `arena_mb`."""
        return sum(nbytes for nbytes, *_ in self._blueprint.spilled)

    def __str__(self) -> str:
        return describe_network(self._graph, self._blueprint, self.enlarged)

    def __call__(self, x: ArrayLike, out: Any = None, progress: Progress = None) -> Any:
        """Return `model(x)`. `out` is an array, or a tuple of them if the model returns one."""
        x, source = as_array("x", x), self._graph.source
        if x.shape[1:] != source.shape:
            raise ValueError(
                f"step 0 (input): x must have shape (N, {str(source.shape)[1:]}, as the network "
                f"was built for; got {x.shape}"
            )
        check_cast("x", x.dtype, source.dtype)
        results = self._results(x, out)
        if self.enlarged:
            needed = format_bytes(self._blueprint.total_bytes)
            logger.info("workspace enlarged to %s, what the network needs at batch size 1", needed)

        arrays, (pool, spill_pool) = (x, *results), self._pools()
        layouts = tuple((array.dtype, array.strides) for array in arrays)
        starts, threads = range(0, len(x), self.batch_tile), get_num_threads()
        sizes = {min(self.batch_tile, len(x) - first) for first in (*starts[:1], *starts[-1:])}
        steps = {samples: self._bind(samples, layouts, threads) for samples in sizes}
        done, total = 0, len(starts) * len(self._graph.steps)
        with reporter(progress) as report, pool._workspace(self.arena_bytes) as arena:
            slots = [arena.address + (offset or 0) for offset in self._blueprint.offsets]
            for first in starts:
                places = (
                    slots + [address(array) + first * array.strides[0] for array in arrays] + [0]
                )
                tile = steps[min(self.batch_tile, len(x) - first)]
                done = self._run_tile(tile, places, spill_pool, report, done, total)
            if total == 0:
                report(1, 1)
        return tuple(results) if self._graph.returns_tuple else results[0]

    def _pools(self) -> tuple[WorkspacePool, WorkspacePool]:
        pool = host_pool(self._pool)
        return pool, pool if self._spill_pool is None else host_pool(self._spill_pool)

    def _results(self, x: Array, out: Any) -> list[Array]:
        specs = [tensor.spec(len(x)) for tensor in self._graph.outputs]
        if out is None:
            return [np.empty(shape, dtype) for shape, dtype, _ in specs]
        results = (
            list(out) if self._graph.returns_tuple and isinstance(out, (tuple, list)) else [out]
        )
        if len(results) != len(specs):
            raise ValueError(f"out must be a tuple of {len(specs)} arrays, got {len(results)}")
        for i, (result, (shape, dtype, _)) in enumerate(zip(results, specs, strict=True)):
            check_writable(result, x=x, **{f"out[{j}]": results[j] for j in range(i)})
            if result.shape != shape:
                raise ValueError(f"out must have the result's shape {shape}, got {result.shape}")
            check_out(result.dtype, dtype)
            if result.dtype.kind != "f":
                raise TypeError(f"a network's out must hold real floats, got dtype {result.dtype}")
        return results

    def _bind_steps(self, samples: int, layouts: tuple[Any, ...], threads: int) -> list[_Bound]:
        """The slots are the blueprint's, then the input, the outputs, and one at address 0."""
        graph, blueprint = self._graph, self._blueprint
        ends = (graph.source, *graph.outputs)
        given: dict[Tensor, Spec] = {
            t: (t.spec(samples)[0], dtype, strides) for t, (dtype, strides) in zip(ends, layouts)
        }
        slot_of = blueprint.slot_of | {t: i for i, t in enumerate(ends, len(blueprint.slots))}
        spilled = [slot for slot, offset in enumerate(blueprint.offsets) if offset is None]

        bound = []
        for i, step in enumerate(graph.steps):
            scratch = blueprint.scratch_slot(i)
            room = blueprint.slots[scratch][0]
            # The budget decides the algorithm and the bits, so threads give way before it does.
            counts = dict.fromkeys((threads, min(threads, self._threads), 1, self._threads))
            for budget, count in (*((blueprint.budgets[i], n) for n in counts), (room, threads)):
                scheduled, offsets = schedule_step(step, samples, budget, count, given)
                if scheduled.nbytes <= room:
                    break
            else:
                raise WorkspaceError(
                    f"step {i} ({step.operation.name}) needs more scratch for these arrays than "
                    "the network planned; pass C-contiguous ones of its own dtypes"
                )
            inputs = [
                (slot_of[tensor], offset)
                if tensor.constant is None
                else (-1, address(tensor.constant))
                for (tensor, _), offset in zip(step.inputs, offsets, strict=True)
            ]
            leased = [slot for slot in spilled if blueprint.slots[slot][1] == i]
            returned = [slot for slot in spilled if blueprint.slots[slot][2] == i + 1]
            bound.append(
                _Bound(scheduled.run, inputs, slot_of[step.result], scratch, leased, returned)
            )
        return bound

    def _run_tile(
        self,
        steps: list[_Bound],
        places: list[int],
        spill_pool: WorkspacePool,
        report: Callable[[int, int], object],
        done: int,
        total: int,
    ) -> int:
        spills: dict[int, Workspace] = {}
        try:
            for run, inputs, result, scratch, leased, returned in steps:
                for slot in leased:
                    spills[slot] = spill_pool._workspace(self._blueprint.slots[slot][0])
                    places[slot] = spills[slot].__enter__().address
                run(
                    [places[slot] + offset for slot, offset in inputs],
                    places[result],
                    places[scratch],
                )
                for slot in returned:
                    spills.pop(slot).__exit__(None, None, None)
                done += 1
                report(done, total)
        finally:
            for workspace in spills.values():
                workspace.__exit__(None, None, None)
        return done
