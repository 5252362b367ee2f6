"""What a network does where exact tiles do not fit: it warns, spills to disk, or takes a halo."""

import errno
import gc
import itertools
import os
import pickle
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pytest

import convws
from convws import nn
from models import conv, unet
from onnx_models import make_model
from problems import MIB
from random_models import InFile, assert_close

FREE = (1, 3, None, None)
X = np.random.default_rng(0).standard_normal((2, 3, 200, 264), "f")
WIDEN, MIX, NARROW = conv(3, 16, 3), conv(16, 16, 3), conv(16, 1, 3)


def normalised(x, depth=20):
    """So many passes would repeat too much, so some tensor has to be kept whole."""
    x = WIDEN(x)
    for _ in range(depth):
        x = nn.relu(nn.group_norm(MIX(x), 4))
    return NARROW(x)


def transposing(x):
    y = nn.concat([x] * 8)
    return y.reshape(y.shape[0], *y.shape[:0:-1])[..., :1]


@pytest.mark.parametrize("method", ["__call__", "profile"])
def test_a_plan_far_over_its_budget_warns_once(method):
    x, net = np.ones((1, 3, 1000, 1000), "f"), convws.Network(transposing, FREE, workspace_mb=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        net(x[..., :100])
        assert (net.enlarged, caught) == (True, [])
        getattr(net, method)(x), net(x)
    (warning,) = caught
    assert (warning.category, warning.filename) == (convws.WorkspaceWarning, __file__)
    assert issubclass(convws.WorkspaceWarning, RuntimeWarning)
    for word in (f"{net.arena_bytes / MIB:.1f} MiB", "(reshape)", "spill_pool", "halo"):
        assert word in str(warning.message)


def test_a_printed_plan_opens_with_a_summary():
    plan = convws.Network(normalised, FREE, workspace_mb=16).plan((1, 3, 2000, 2000))
    memory, work, excess = str(plan).partition("\n\n")[0].splitlines()
    assert all(word in memory for word in ("arena", "spilled", "weights"))
    assert f"work {plan.work:.2f}" in work
    assert " pass" in work
    assert excess.startswith("enlarged: ")
    assert "kept whole" in excess
    assert "(group_norm)" in excess
    assert plan.work <= 8


def test_a_few_tensors_are_spilled_to_disk(tmp_path):
    x, disk = X[:1], convws.WorkspacePool.on_disk(tmp_path)
    net = convws.Network(normalised, x.shape, workspace_mb=1, spill_pool=disk)
    assert_close([net(x)], [normalised(x)])
    tensor = 16 * x[0, 0].nbytes
    assert net.arena_bytes <= MIB < tensor <= net.spilled_bytes < 3.1 * tensor
    assert (net.enlarged, disk.stats().peak_bytes) == (False, net.spilled_bytes)
    assert list(tmp_path.iterdir()) == []


def test_a_spill_on_disk_leaves_resident_memory(tmp_path):
    def resident_bytes():
        entries = Path("/proc/self/smaps").read_text().split(f" {tmp_path}/")[1:]
        assert entries
        return sum(1024 * int(entry.split("Rss:")[1].split()[0]) for entry in entries)

    disk, seen = convws.WorkspacePool.on_disk(tmp_path), []
    net = convws.Network(transposing, FREE, workspace_mb=4, spill_pool=disk)
    net(np.ones((1, 3, 1000, 1000), "f"), progress=lambda *_: seen.append(resident_bytes()))
    assert max(seen) < net.spilled_bytes / 10


def test_a_full_disk_is_an_error_before_anything_is_written(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    disk, out = convws.WorkspacePool.on_disk(tmp_path), np.zeros((2, 1, 200, 264), "f")
    with pytest.raises(convws.WorkspaceError, match=f"{tmp_path}: No space left"):
        convws.Network(normalised, FREE, workspace_mb=1, spill_pool=disk)(X, out=out)
    assert not out.any()


def test_a_pool_on_disk_stays_there_when_pickled(tmp_path):
    pool = pickle.loads(pickle.dumps(convws.WorkspacePool.on_disk(tmp_path, limit_mb=2)))
    with pool.lease() as space:
        space.array(MIB, "uint8")[:] = 1
        assert str(tmp_path) in Path("/proc/self/maps").read_text()
        with pytest.raises(convws.WorkspaceError):
            space.array(2 * MIB, "uint8")


@pytest.mark.parametrize(("folder", "error"), [(3, TypeError), ("no such folder", ValueError)])
def test_a_bad_folder_is_named(folder, error):
    with pytest.raises(error, match="folder must be"):
        convws.WorkspacePool.on_disk(folder)


def in_tiles(model, x, tile, halo, scale):
    """The tiling that people write by hand."""
    y = np.empty((len(x), tile[1], *(int(n * scale) for n in x.shape[2:])), "f")
    steps = [int(n / scale) for n in tile[2:]]
    for corner in itertools.product(*(range(0, n, step) for n, step in zip(x.shape[2:], steps))):
        windows = [slice(max(at - h, 0), at + n + h) for at, n, h in zip(corner, steps, halo)]
        own = (
            slice(int((at - window.start) * scale), int((at - window.start + n) * scale))
            for at, n, window in zip(corner, steps, windows)
        )
        place = (slice(int(at * scale), int((at + n) * scale)) for at, n in zip(corner, steps))
        y[..., *place] = model(x[..., *windows])[..., *own]
    return y


@pytest.mark.parametrize("kind", ["memory", "file", "dask"])
@pytest.mark.parametrize("scale", [1, 2, 0.5])
def test_each_tile_with_a_halo_is_an_image_of_its_own(scale, kind):
    def model(x):
        y = normalised(x, 4)
        return nn.upsample(y, 2) if scale == 2 else y if scale == 1 else nn.max_pool(y, 2)

    net = convws.Network(model, FREE, workspace_mb=1, halo=(6, 10))
    plan = net.plan(X)
    if kind == "file":
        given, out = InFile(X), InFile(np.empty(plan.output_shape, "f"))
        found = net(given, out=out)[...]
        assert net.arena_bytes <= MIB
        assert (out.writes == 1).all()
    else:
        found = net(da.from_array(X, 77)).compute() if kind == "dask" else net(X)
    assert plan.arena_bytes <= MIB
    assert 1 < plan.work < 3
    assert_close([found], [in_tiles(model, X, plan.tile_shape, (6, 10), scale)])
    assert abs(found - model(X)).max() > 0.01


def test_a_halo_that_covers_all_a_model_sees_is_exact():
    model, x = unet(), np.resize(X, (1, 3, 512, 520))

    def with_passes(x):  # which would make an exact plan slower
        return model(x) + 0 * normalised(x, 20)

    net = convws.Network(with_passes, FREE, workspace_mb=6, halo=33)  # its stride is 8
    assert_close([net(x)], [model(x)])
    assert "tiles with a halo" in str(net)
    small = convws.Network(with_passes, FREE, workspace_mb=2, halo=33).plan(x)
    assert small.enlarged
    assert small.work <= 8


def test_the_searches_for_tiles_with_a_halo_are_freed_as_they_end():
    net = convws.Network(normalised, FREE, workspace_mb=1, halo=6)
    gc.collect()
    gc.disable()
    try:
        before = len(gc.get_objects())
        net.plan(X)
        made, unreachable = len(gc.get_objects()) - before, gc.collect()
    finally:
        gc.enable()
    assert unreachable < made / 10


def test_an_input_that_fits_is_not_cut():
    net = convws.Network(normalised, FREE, halo=2)
    np.testing.assert_array_equal(net(X), convws.Network(normalised, FREE)(X))
    assert (net.plan(X).tile_shape, net.plan(X).work) == ((1, 1, 200, 264), 1)


def test_a_halo_suits_a_channels_last_file():
    body = """a = Transpose<perm=[0,3,1,2]>(x) b = Conv<pads=[1,1,1,1]>(a, w)
        c = InstanceNormalization(b, g, g) d = Conv<pads=[1,1,1,1]>(c, v)
        e = InstanceNormalization(d, g, g) y = Transpose<perm=[0,2,3,1]>(e)"""
    model = make_model(body, (1, "h", "w", 3), w=(16, 3, 3, 3), v=(16, 16, 3, 3), g=(16,))
    x = X[:1].transpose(0, 2, 3, 1)
    net = pickle.loads(pickle.dumps(convws.Network.from_onnx(model, workspace_mb=1, halo=4)))
    _, height, width, channels = net.plan(x).tile_shape
    alone = convws.Network.from_onnx(model)(x[:, : height + 4, : width + 4])
    assert (height * width < 200 * 264, channels) == (True, 16)
    assert_close([net(x)[:, :height, :width]], [alone[:, :height, :width]])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: nn.global_avg_pool(WIDEN(x)),
        lambda x: WIDEN(x)[..., 9:, :],
        lambda x: WIDEN(x)[..., ::-1],
        transposing,
    ],
)
def test_a_halo_needs_a_result_that_is_a_map(model):
    with pytest.raises(ValueError, match="must be a map of the input"):
        convws.Network(model, X.shape, halo=4)


@pytest.mark.parametrize(
    ("halo", "error"), [(-1, ValueError), ((1, 2, 3), ValueError), (1.5, TypeError)]
)
def test_a_bad_halo_is_named(halo, error):
    with pytest.raises(error, match="halo must be"):
        convws.Network(WIDEN, FREE, halo=halo)


@pytest.mark.parametrize(
    "ending",
    [
        lambda x, y: nn.pixel_shuffle(conv(1, 12, 3)(y), 2) + nn.upsample(x, 2),
        lambda x, y: x * nn.sigmoid(y),
        lambda x, y: WIDEN(nn.pad(x * y, 1, "reflect")[..., ::-1])[..., 1:-1, -2:0:-1],
    ],
)
def test_a_halo_suits_skips_from_the_input_and_a_flip_that_is_undone(ending):
    def model(x):
        return ending(x, normalised(x, 8))

    net = convws.Network(model, FREE, workspace_mb=1, halo=6)
    found, (height, width) = net(X), net.plan(X).tile_shape[2:]
    scale = found.shape[2] // X.shape[2]
    alone = model(X[..., : height // scale + 6, : width // scale + 6])
    assert height * width < found[0, 0].size
    assert_close([found[..., :height, :width]], [alone[..., :height, :width]])


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("Resize(n,,,s)", "must be a map of the input"),
        ("Add(n, p)", "with halo, the model must run on a tile"),
    ],
)
def test_a_model_that_is_not_the_same_on_a_tile_is_refused(ending, message):
    norms = "a = Conv<pads=[1,1,1,1]>(x, w) n = InstanceNormalization(a, g, g)"
    constants = {"w": (3, 3, 3, 3), "g": (3,), "p": (200, 264), "s": np.array([1, 3, 400, 528])}
    model = make_model(f"{norms} y = {ending}", (1, 3, "h", "w"), **constants)
    with pytest.raises(ValueError, match=message):
        convws.Network.from_onnx(model, workspace_mb=0.05, halo=4)(X[:1])


def test_a_halo_keeps_together_the_samples_that_a_model_mixes():
    layer = convws.Conv(np.ones((3, 3, 3, 3), "f"), padding=1)

    def model(x):
        return nn.concat([layer(x), layer(x - x.mean(0))], 0)

    x = np.concatenate([X[:1], -X[:1, ::-1]])
    assert_close([convws.Network(model, workspace_mb=0, halo=1)(x)], [model(x)])
