"""`Network`: checking a call, and running the steps tile by tile in the leased arena."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convws._args.call import logger
from convws._args.dtypes import check_out
from convws._args.operands import Array, Spec, address, as_array, check_writable
from convws._args.out_of_core import unwrap
from convws._args.settings import integers, read_dtype, read_megabytes
from convws._core.plan import ALIGNMENT, MIB, format_bytes
from convws._core.progress import Progress, reporter
from convws._core.threads import get_num_threads
from convws._memory import WorkspaceError
from convws._memory.pool import WorkspacePool, host_pool
from convws._network.blueprint import make_blueprint, schedule_step
from convws._network.graph import Graph, Tensor
from convws._network.operations import Convolve, Run, check_real
from convws._network.report import describe_network
from convws._network.trace import trace


class _Bound(NamedTuple):
    """A step made ready for one size of tile and one layout of the input and the outputs."""

    run: Run
    inputs: list[tuple[int, int]]  # (slot, byte offset)
    result: int
    scratch: int


def _borrowed_weights(graph: Graph) -> dict[str, Array | None]:
    """Those of layers with `copy=False`, which stay the caller's, and which `out` could overlap."""
    return {
        f"the {name} of step {i}": array
        for i, (layer, *_) in enumerate(graph.steps)
        if isinstance(layer, Convolve) and layer.packed is None
        for name, array in (("w", layer.w), ("bias", layer.bias))
    }


class Network:
    """A model traced once, whose tensors and scratch all have fixed places in one arena.

    Parameters
    ----------
    model
        A function from one array to an array or a tuple of them. It may use convolutions, as
        functions or layers, `+`, basic slices and `convws.nn`.
    input_shape, dtype
        `(N, C, *spatial)` and the dtype that the input is read as. Any batch size runs.
    workspace_mb
        The ceiling on intermediates and scratch together, in MiB, kept by tiling the batch. One
        that is too small for a batch of one is enlarged.
    arena_mb
        A hard size for the arena. What does not fit is leased from `spill_pool` while it lives.
        Without a `spill_pool` that is `pool` itself, so no memory is saved.
    pool, spill_pool
        Where the arena and the spilled tensors come from; by default, `default_pool()` and `pool`.

    Examples
    --------
    >>> layer = convws.Conv(np.ones((8, 3, 3, 3), np.float32), padding=1)
    >>> net = convws.Network(lambda x: convws.nn.max_pool(layer(x), 2), (4, 3, 16, 16))
    >>> net(np.ones((5, 3, 16, 16), np.float32)).shape, net.batch_tile
    ((5, 8, 8, 8), 4)
    """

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
        pool, spill_pool = self._pools()
        limit, spill_limit = pool._limit_bytes, spill_pool._limit_bytes
        self._budget, capacity = read_megabytes("workspace_mb", workspace_mb) * MIB, math.inf
        if arena_mb is not None:
            capacity = min(read_megabytes("arena_mb", arena_mb) * MIB, limit)
        if arena_mb is not None and spill_pool is not pool:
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
                f"limit of {format_bytes(int(limit))}; raise limit_mb, or pass arena_mb with a "
                "spill_pool of its own, such as one over a file (without one, spills go to pool)"
            )
        self._borrowed = _borrowed_weights(self._graph)
        self._bind = functools.lru_cache(maxsize=16)(self._bind_steps)

    @property
    def batch_tile(self) -> int:
        """How many samples go through the network at a time.

        >>> model = lambda x: convws.nn.global_avg_pool(convws.nn.relu(x))
        >>> convws.Network(model, (8, 1, 512, 512), workspace_mb=4).batch_tile
        3
        """
        return self._blueprint.samples

    @property
    def enlarged(self) -> bool:
        """Whether a batch of one needs more than the budget.

        >>> model = lambda x: convws.nn.global_avg_pool(convws.nn.relu(x))
        >>> convws.Network(model, (8, 1, 512, 512), workspace_mb=0.5).enlarged
        True
        """
        return self._blueprint.total_bytes > self._budget

    @property
    def arena_bytes(self) -> int:
        """What each call leases from `pool` for its whole length.

        >>> model = lambda x: convws.nn.global_avg_pool(convws.nn.relu(x))
        >>> convws.Network(model, (8, 1, 512, 512), workspace_mb=4).arena_bytes <= 4 * 2**20
        True
        """
        return self._blueprint.arena.size

    @property
    def lower_bound_bytes(self) -> int:
        """The most bytes that are live at once, which no placement can beat.

        >>> net = convws.Network(convws.nn.relu, (8, 1, 512, 512))
        >>> net.lower_bound_bytes <= net.arena_bytes
        True
        """
        return self._blueprint.arena.lower_bound

    @property
    def spilled_bytes(self) -> int:
        """The total size of the tensors and scratch that did not fit `arena_mb`.

        >>> model = lambda x: convws.nn.global_avg_pool(convws.nn.relu(x))
        >>> convws.Network(model, (8, 1, 512, 512), arena_mb=1).spilled_bytes // 2**20
        8
        """
        return sum(nbytes for nbytes, *_ in self._blueprint.spilled)

    def __str__(self) -> str:
        pool, spill_pool = self._pools()
        return describe_network(self._graph, self._blueprint, self.enlarged, spill_pool is pool)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Network cannot be pickled or copied, as it is planned for this process; "
            "pickle its model or layers, and make a Network of them where it is to run"
        )

    def __call__(self, x: ArrayLike, out: Any = None, progress: Progress = None) -> Any:
        """Return `model(x)`. `out` is an array, or a tuple of them if the model returns one.

        `progress` is as for `conv`, and counts the steps of every batch tile.

        >>> net = convws.Network(lambda x: convws.nn.relu(x + 1), (1, 1, 2))
        >>> net([[[-3.0, 2.0]]])
        array([[[0., 3.]]], dtype=float32)
        """
        x, source = as_array("x", x), self._graph.source
        if x.shape[1:] != source.shape:
            raise ValueError(
                f"step 0 (input): x must have shape (N, {str(source.shape)[1:]}, as the network "
                f"was built for; got {x.shape}"
            )
        check_real("x", x.dtype)
        results = self._results(x, out)
        if self.enlarged:
            needed = format_bytes(self._blueprint.total_bytes)
            logger.info("workspace enlarged to %s, what the network needs at batch size 1", needed)

        arrays, (pool, spill_pool) = (x, *results), self._pools()
        layouts = tuple((array.dtype, array.strides) for array in arrays)
        starts, threads = range(0, len(x), self.batch_tile), get_num_threads()
        sizes = {min(self.batch_tile, len(x) - first) for first in (*starts[:1], *starts[-1:])}
        steps = {samples: self._bind(samples, layouts, threads) for samples in sizes}
        done, total = itertools.count(1), len(starts) * len(self._graph.steps)
        if spill_pool is pool and self._blueprint.peak_spill:
            # Or the arena could take an idle block whose rest is too small for the spills.
            pool._reserve(self._blueprint.total_bytes)
        with reporter(progress) as report, pool._workspace(self.arena_bytes) as arena:
            slots = [arena.address + (offset or 0) for offset in self._blueprint.arena.offsets]
            for first in starts:
                ends = [address(array) + first * array.strides[0] for array in arrays]
                tile = steps[min(self.batch_tile, len(x) - first)]
                places = [*slots, *ends, 0]
                self._run_tile(tile, places, spill_pool, lambda: report(next(done), total))
            if total == 0:
                report(1, 1)
        if out is not None:
            results = list(out) if isinstance(out, (tuple, list)) else [out]
        return tuple(results) if self._graph.returns_tuple else results[0]

    def _pools(self) -> tuple[WorkspacePool, WorkspacePool]:
        pool = host_pool(self._pool)
        if self._spill_pool is None:
            return pool, pool
        return pool, host_pool(self._spill_pool, name="spill_pool")

    def _results(self, x: Array, out: Any) -> list[Array]:
        specs = [tensor.spec(len(x)) for tensor in self._graph.outputs]
        if out is None:
            return [np.empty(shape, dtype) for shape, dtype, _ in specs]
        results = (
            list(out) if self._graph.returns_tuple and isinstance(out, (tuple, list)) else [out]
        )
        if len(results) != len(specs):
            raise ValueError(f"out must be a tuple of {len(specs)} arrays, got {len(results)}")
        results = list(map(unwrap, results))
        for i, (result, (shape, dtype, _)) in enumerate(zip(results, specs, strict=True)):
            earlier = {f"out[{j}]": results[j] for j in range(i)}
            check_writable(result, x=x, **earlier, **self._borrowed)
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
            t: Spec(t.spec(samples)[0], dtype, strides)
            for t, (dtype, strides) in zip(ends, layouts)
        }
        slot_of = blueprint.slot_of | {t: i for i, t in enumerate(ends, len(blueprint.slots))}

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
            bound.append(_Bound(scheduled.run, inputs, slot_of[step.result], scratch))
        return bound

    def _run_tile(
        self,
        steps: list[_Bound],
        places: list[int],
        spill_pool: WorkspacePool,
        after_step: Callable[[], object],
    ) -> None:
        """`places` has each slot's address; those of spilled slots are filled in here."""
        for stretch in self._blueprint.stretches:
            with spill_pool._workspace(stretch.nbytes) as spill:
                for slot, offset in stretch.offsets.items():
                    places[slot] = spill.address + offset
                for i in stretch.steps:
                    run, inputs, result, scratch = steps[i]
                    addresses = [places[slot] + offset for slot, offset in inputs]
                    run(addresses, places[result], places[scratch])
                    after_step()
