"""A network in tiles gives the whole input's result, inside its budget."""

import itertools

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster

import convws
from allocation import peak_bytes
from convws import nn
from convws._cpu.program import Program
from convws._network.building.trace import trace
from convws._network.planning import stage_costs
from convws._network.planning.stage import Stage
from convws._tiler.grid import Grid
from models import conv, step_rows, unet
from problems import MIB
from random_models import assert_close, check, draw_model
from targets import forced_target

UNET, FREE = unet(), (1, 3, None, None)
X = np.random.default_rng(0).integers(0, 9, (1, 3, 264, 328), "uint8")
WIDEN, MIX, NARROW = conv(3, 16, 3), conv(16, 16, 3), conv(16, 1, 3)


def normalised(x):
    y = nn.group_norm(WIDEN(x), 4)
    return NARROW(y * nn.sigmoid(nn.global_avg_pool(MIX(y))))


@pytest.fixture(scope="module")
def expected():
    return UNET(X.astype("f"))


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_random_models_under_random_budgets(first):
    tables = [str(check(seed)) for seed in range(first, first + 20)]
    assert sum("tiles of" in table for table in tables) >= 5


@pytest.mark.parametrize("seed", range(30))
def test_the_variants_found_from_a_few_tiles_are_those_of_all(seed):
    model, x = draw_model(seed)
    stage = Stage(trace(model, [x.shape], [x.dtype], {}).graph)
    for (axis, size), extent in itertools.product(enumerate(stage.largest.shape), (1, 2, 6)):
        edges = range(0, size + extent, extent)
        sampled, walked = (Grid(stage, {axis: each}) for each in (edges, list(edges)))
        assert len(sampled.variants()) == len(walked.variants())


def test_a_unet_has_no_seams_and_keeps_its_budget(expected):
    pool, out = convws.WorkspacePool(), np.empty_like(expected)
    net = convws.Network(UNET, FREE, workspace_mb=6, pool=pool)
    assert_close([net(X, out=out)], [expected])
    plan = net.plan(X)
    assert not plan.enlarged
    assert np.prod(plan.tile_shape) < expected.size / 2
    assert pool.stats().peak_bytes == plan.arena_bytes <= 6 * MIB
    assert peak_bytes(lambda: net(X, out=out)) < 50_000


@pytest.mark.parametrize("sizes", [(4096, 4096), (12_000, 14_000), (8, 2**20)])
def test_any_size_fits(sizes):
    plan = convws.Network(UNET, FREE, workspace_mb=16).plan((1, 3, *sizes))
    assert (plan.enlarged, plan.spilled_bytes) == (False, 0)
    assert plan.arena_bytes <= 16 * MIB


def test_tiles_do_not_shrink_until_they_are_all_halo():
    def deep(x):
        x = WIDEN(x)
        for _ in range(16):
            x = MIX(x)
        return x

    plan = convws.Network(deep, (1, 3, 2000, 2000), workspace_mb=0).plan((1, 3, 2000, 2000))
    assert plan.enlarged
    assert plan.arena_bytes < 4 * MIB
    assert 1 < plan.work <= 8


def test_steps_that_need_the_whole_image_are_exact_and_named():
    net = convws.Network(normalised, FREE, workspace_mb=2)
    assert_close([net(X)], [normalised(X.astype("f"))])
    assert not net.enlarged
    assert "all of the image is needed by step 1 " in str(net)


def test_what_must_be_whole_is_spilled_or_enlarges(tmp_path):
    def model(x):
        y = WIDEN(x)
        return NARROW(y.reshape(1, -1).reshape(1, 16, *y.shape[:1:-1]))

    whole = 16 * X[0, 0].size * 4
    net = convws.Network(model, X.shape, workspace_mb=1)
    assert net.enlarged
    assert net.arena_bytes >= whole
    assert "all of the image is needed by step" in str(net)

    file = convws.WorkspacePool.over(np.memmap(tmp_path / "spill", "uint8", "w+", shape=3 * whole))
    spilling = convws.Network(model, X.shape, workspace_mb=1, spill_pool=file)
    assert not spilling.enlarged
    assert spilling.arena_bytes <= MIB < whole <= spilling.spilled_bytes
    assert_close([net(X), spilling(X)], [model(X.astype("f"))] * 2)


@pytest.mark.parametrize("kind", ["memory map", "hdf5", "zarr"])
def test_from_file_to_file(kind, expected, tmp_path):
    with h5py.File(tmp_path / "file.h5", "w") as file:

        def create(name, like):
            common = {"shape": like.shape, "dtype": like.dtype}
            if kind == "memory map":
                return np.memmap(tmp_path / name, mode="w+", **common)
            make = file.create_dataset if kind == "hdf5" else zarr.create_array
            return make(
                name if kind == "hdf5" else tmp_path / name, chunks=(1, 1, 64, 64), **common
            )

        x, out = create("x", X), create("out", expected)
        x[...] = X
        net = convws.Network(UNET, FREE, workspace_mb=6)
        assert net(x, out=out) is out
        assert net.arena_bytes <= 6 * MIB
        assert_close([np.asarray(out[...])], [expected])


def test_an_interrupt_between_tiles_leaves_the_network_usable(expected):
    def interrupt(done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    pool, out = convws.WorkspacePool(), np.full_like(expected, np.nan)
    net = convws.Network(UNET, X.shape, workspace_mb=6, pool=pool)
    with pytest.raises(KeyboardInterrupt):
        net(X, out=out, progress=interrupt)
    assert np.isnan(out).any()
    assert pool.stats().in_use_bytes == 0
    assert_close([net(X)], [expected])


@pytest.mark.parametrize("seed", range(12))
def test_random_models_on_dask(seed):
    model, x = draw_model(seed)
    chunks = [np.random.default_rng(seed).integers(size // 3 + 1, size + 1) for size in x.shape]
    lazy = convws.Network(model, x.shape, workspace_mb=4)(da.from_array(x, chunks))
    assert_close(da.compute(*lazy), model(x))


def test_a_dask_call_computes_nothing():
    def fail(block):
        raise AssertionError

    x = da.from_array(X, (1, 3, 128, 128)).map_blocks(fail, meta=X[:0])
    y = convws.Network(UNET, FREE)(x)
    assert (y.dtype, y.chunks) == ("float32", ((1,), (1,), (128, 128, 8), (128, 128, 72)))


@pytest.mark.slow
def test_a_cluster_runs_a_model(expected):
    x = da.from_array(X, (1, 2, 100, 200))
    lazy = [convws.Network(model, FREE, workspace_mb=6)(x) for model in (UNET, normalised)]
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster),
    ):
        assert_close(da.compute(*lazy), [expected, normalised(X.astype("f"))])


@pytest.mark.parametrize(("shape", "budget"), [(X.shape, 6), ((164, 3, 24, 22), 64)])
def test_each_tile_may_be_one_threads_task_in_one_native_loop(shape, budget, monkeypatch):
    def model(x):
        return NARROW(nn.relu(MIX(nn.relu(WIDEN(x)))))

    monkeypatch.setattr(stage_costs, "_LAUNCH_CYCLES", 10**7)  # so that sharing a step never pays
    x, results, run = X.reshape(shape), [], Program.run
    with forced_target(nominal_threads=4):
        for threads in (1, 3, 4):
            convws.set_num_threads(threads)
            net, programs = convws.Network(model, x.shape, workspace_mb=budget), []
            net(x)  # which packs the weights
            with monkeypatch.context() as patch:
                patch.setattr(Program, "run", lambda *a, to=programs: to.append(a[0]) or run(*a))
                results.append(net(x))
            ((loop, *_),) = programs[0].schedule.steps
            assert (len(programs), loop.threads, net.enlarged) == (1, threads, False)
    assert_close(results[:1], [model(x.astype("f"))])
    assert all(np.array_equal(each, results[0]) for each in results)


def test_a_chain_of_many_inputs_is_one_step():
    def model(x):
        a, b, c, d, e, f = (nn.max_pool(x, 2 * size + 1, 1, size) for size in range(1, 7))
        return a + b * c - d + e * f

    x = X[..., :20, :30].astype("f")
    net = convws.Network(model, x.shape)
    assert np.array_equal(net(x), model(x))
    assert len(step_rows(net)) == 7


def test_an_empty_output_of_a_model_that_is_over_its_budget():
    x = X[..., :96, :64]
    net = convws.Network(lambda x: nn.softmax(x, 2)[:, :, :0], x.shape, workspace_mb=0.05)
    assert net(x).shape == net(da.from_array(x, 32)).compute().shape == (1, 3, 0, 64)
