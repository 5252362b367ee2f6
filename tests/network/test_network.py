"""A network gives what its model gives, in the memory that it declares."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convws
from allocation import peak_bytes
from convws import nn
from models import MODELS, conv, step_rows

SHAPE = (4, 8, 32, 32)
LAYER = convws.Conv(np.random.default_rng(0).standard_normal((8, 8, 3, 3), "f") / 8, padding=1)
X = np.random.default_rng(1).standard_normal(SHAPE, "f")


def residual(x):
    y = LAYER(nn.relu(x))
    return nn.relu(LAYER(nn.relu(y)) + y) + x


@pytest.mark.parametrize("batch", [0, 1, 5])
@pytest.mark.parametrize("workspace_mb", [0, 1024])
def test_any_batch_and_budget_in_a_pool_of_junk(batch, workspace_mb):
    net = convws.Network(residual, SHAPE, workspace_mb=workspace_mb, pool=junk_pool())
    assert (net.batch_tile, net.enlarged) == ((4, False) if workspace_mb else (1, True))
    x = np.resize(X, (batch, *SHAPE[1:]))
    expected = residual(x.copy())
    np.testing.assert_allclose(net(x), expected, atol=1e-4)
    np.testing.assert_array_equal(x, np.resize(X, x.shape))


def test_leases_return_after_an_exception_from_progress():
    def fail(done, total):
        raise KeyError

    pool, spill = convws.WorkspacePool(), convws.WorkspacePool()
    net = convws.Network(residual, SHAPE, arena_mb=0.01, pool=pool, spill_pool=spill)
    np.testing.assert_allclose(net(X), residual(X), atol=1e-4)
    assert spill.stats().peak_bytes > 0
    with pytest.raises(KeyError):
        net(X, progress=fail)
    assert pool.stats().in_use_bytes == spill.stats().in_use_bytes == 0


def test_a_shape_mismatch_names_the_step():
    with pytest.raises(ValueError, match=r"step \d+"):
        convws.Network(lambda x: LAYER(x) + x[:, :3], SHAPE)


def junk_pool():
    return convws.WorkspacePool(allocator=lambda nbytes: np.full(nbytes, 255, "uint8"))


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]()


@pytest.mark.parametrize(
    "settings", [{}, {"workspace_mb": 1}, {"workspace_mb": 0}, {"arena_mb": 0.3}]
)
def test_real_shapes_of_network(model, settings):
    x, pool = np.random.default_rng(0).standard_normal((5, 3, 56, 64), "f"), junk_pool()
    net, expected = convws.Network(model, x.shape, pool=pool, **settings), model(x)
    np.testing.assert_allclose(net(x), expected, atol=1e-4 * np.abs(expected).max())
    assert net.enlarged or pool.stats().peak_bytes <= settings.get("workspace_mb", 1024) * 2**20
    assert net.arena_bytes <= settings.get("arena_mb", 1024) * 2**20
    assert (net.spilled_bytes > 0) == ("arena_mb" in settings)


@pytest.mark.parametrize("workspace_mb", [16, 1024])
def test_placement_is_near_the_lower_bound(model, workspace_mb):
    net = convws.Network(model, (8, 3, 224, 224), workspace_mb=workspace_mb)
    assert net.lower_bound_bytes <= net.arena_bytes <= 1.05 * net.lower_bound_bytes
    assert net.arena_bytes <= workspace_mb * 2**20
    assert (net.batch_tile == 8) == (workspace_mb == 1024)


def rebinds(x):
    y = alias = LAYER(x)
    y += 1
    return alias


def pads_and_then_updates(x):
    padded = nn.pad(y := x * 1, 1)
    y += 10
    return LAYER(padded)


SMALL_MODELS = {
    "+= after padding": pads_and_then_updates,
    "the input": lambda x: x,
    "a tuple with a repeat": lambda x: (y := LAYER(x), nn.relu(y), y),
    "views": lambda x: (LAYER(x[..., ::-1, 1:])[:, 2:5, ::2], LAYER(x)[:, 0]),
    "a sum that is read twice": lambda x: nn.relu(total := LAYER(x) + x) + total,
    "a tensor and its mirror": lambda x: LAYER((y := LAYER(x)) + y[..., ::-1]),
    "scalars and constants": lambda x: X[0, :, :1] + (2 + LAYER(x)) + 0.5,
    "broadcasting": lambda x: nn.sigmoid(nn.global_avg_pool(y := LAYER(x)) + y),
    "a wider constant": lambda x: nn.relu(x + np.ones(1)),
    "pooling": lambda x: nn.upsample(nn.avg_pool(x, 3, 2, 1, count_include_pad=False), 2),
    "+=": rebinds,
    "arithmetic": lambda x: (1 - (y := LAYER(x)) * 0.5) / (2 + y * y) - 3 / (1 + nn.relu(x)),
    "constants on both sides": lambda x: X[0, :, :1, :1] * LAYER(x) / (X[0, 0] ** 2 + 1),
    "a scale before a padded layer": lambda x: LAYER(x * X[0, :, :1, :1] + 1),
    "a batch norm to fold": lambda x: nn.batch_norm(LAYER(x), X[0, :, 0, 0], X[0, :, 0, 1] ** 2),
    "a head": lambda x: nn.softmax(
        nn.linear(LAYER(x)[..., :2].reshape(x.shape[0], -1), X[0].reshape(-1, 512) / 99)
    ),
    "nested joins": lambda x: LAYER(
        nn.concat([nn.concat([(y := LAYER(x))[:, :2], x[:, :2]]), y[:, 4:]])
    ),
    "a join of one tensor twice": lambda x: nn.concat([y := LAYER(x), y]),
}


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_model(name):
    small = SMALL_MODELS[name]
    found, expected = convws.Network(small, (3, *SHAPE[1:]), pool=junk_pool())(X), small(X)
    if not isinstance(expected, tuple):
        found, expected = [found], [expected]
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4, strict=True)
        assert not np.shares_memory(result, X)


def test_scales_are_folded_only_while_they_cannot_overflow():
    def model(x):
        return LAYER(x) * 1e10 * 1e10 * 1e10 * 1e10

    found = convws.Network(model, SHAPE)(X * 1e-20)
    np.testing.assert_allclose(found, 1e20 * LAYER(X), atol=1e16)


def test_other_layouts_and_dtypes_of_x_and_out():
    x = np.asfortranarray((40 * np.abs(X)).astype("uint8"))
    out = np.empty((*SHAPE[:3], 64))[..., ::2]
    assert convws.Network(residual, SHAPE)(x, out=out) is out
    np.testing.assert_allclose(out, residual(x.astype("f")), atol=0.02)


def test_warm_calls_on_a_shared_pool_allocate_nothing():
    pool, out = convws.WorkspacePool(), np.empty(SHAPE, "f")
    nets = [convws.Network(each, SHAPE, pool=pool) for each in (residual, LAYER)]
    for net in nets:
        net(X, out=out)
    allocations = pool.stats().allocations
    assert peak_bytes(lambda: [net(X, out=out) for net in nets]) < X[0].nbytes
    assert pool.stats().allocations == allocations
    assert pool.stats().held_bytes == max(net.arena_bytes for net in nets)


def test_threads_share_a_network():
    net, inputs = convws.Network(residual, SHAPE), [X * scale for scale in range(12)]
    with ThreadPoolExecutor(4) as executor:
        for found, x in zip(executor.map(net, inputs), inputs):
            np.testing.assert_array_equal(found, net(x))


def test_print_has_a_row_for_each_step():
    rows = step_rows(convws.Network(residual, SHAPE))
    names = [row[6:].split("  ")[0] for row in rows]
    assert names == ["relu", "conv 3x3", "relu", "conv 3x3+add+relu", "add"]
    assert all(str(SHAPE) in row for row in rows)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda y: y % 0.3,
        lambda y: y.cumsum(),
        lambda y: np.arctan(y),
        lambda y: np.sort(y),
        lambda y: convws.conv2d(np.ones(SHAPE), y),
        lambda y: y @ y,
        lambda y: y[:, [0, 1]],
        lambda y: y if y else None,
        lambda y: 3,
    ],
)
def test_an_unsupported_operation_names_the_step(wrong):
    with pytest.raises(TypeError, match=r"step 1 "):
        convws.Network(lambda x: wrong(LAYER(x)), SHAPE)


@pytest.mark.parametrize(
    "model", [lambda x: nn.concat([x, x], 0), lambda x: x[:1] * 2, lambda x: x - x.mean(0)]
)
def test_a_model_that_mixes_samples_sees_the_whole_batch(model):
    np.testing.assert_allclose(convws.Network(model, (1, *SHAPE[1:]))(X), model(X), atol=1e-6)


def test_a_wrong_input_size_states_the_right_one():
    with pytest.raises(ValueError, match=r"\(N, 8, 32, 32\)"):
        convws.Network(residual, SHAPE)(X[..., 1:])


@pytest.mark.parametrize("x", [np.full((1, 1, 2), 2**62), np.float32([[[2**24, 1]]])])
def test_the_input_is_read_as_the_networks_dtype(x):
    net = convws.Network(lambda x: x[..., :1] + x[..., 1:], x.shape, "float64")
    assert net(x).item() == sum(map(float, x.flat))


def test_same_bits_with_more_threads_than_were_planned():
    convws.set_num_threads(1)
    x = np.random.default_rng(0).standard_normal((8, 16, 56, 56), "f")
    net = convws.Network(conv(16, 64, 3), x.shape, workspace_mb=1)
    expected = net(x)
    convws.set_num_threads(2)
    np.testing.assert_array_equal(net(x), expected)


def test_the_batch_tile_fits_the_spill_pool():
    x, spill = np.ones((16, 1, 256, 256), "f"), convws.WorkspacePool(limit_mb=1.6)
    net = convws.Network(
        lambda x: nn.global_avg_pool(nn.relu(x)), x.shape, arena_mb=1, spill_pool=spill
    )
    assert (net(x) == 1).all()


def test_a_complex_out_is_refused():
    with pytest.raises(TypeError, match="real floats"):
        convws.Network(nn.relu, SHAPE)(X, out=np.empty(SHAPE, "complex64"))


def test_a_complex_x_is_refused():
    with pytest.raises(TypeError, match="x must hold real numbers"):
        convws.Network(nn.relu, SHAPE)(X * 1j)


def test_out_may_not_overlap_borrowed_weights():
    w = np.ones((2, 2, 2), "f")
    net = convws.Network(convws.Conv(w, copy=False), (2, 2, 3))
    with pytest.raises(ValueError, match="overlaps the w of step 0"):
        net(np.ones((2, 2, 3), "f"), out=w)


def test_a_bad_spill_pool_is_named():
    with pytest.raises(TypeError, match="spill_pool must be"):
        convws.Network(nn.relu, SHAPE, spill_pool="spill.bin")


def test_pickling_says_what_to_do_instead():
    with pytest.raises(TypeError, match="pickle its model"):
        pickle.dumps(convws.Network(nn.relu, SHAPE))


def uneven(x):
    """Its intermediates have 1, 4, 1, 2 and 3 channels."""
    for channels in (1, 4, 1, 2, 3):
        x = nn.concat([x[:, :1]] * channels)
    return nn.global_avg_pool(x)


@pytest.mark.parametrize("idle_share", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("role", ["pool", "spill_pool"])
def test_spills_fit_a_pool_that_just_holds_them(role, idle_share):
    x, pool = np.ones((1, 1, 2**16), "f"), convws.WorkspacePool(limit_mb=1.3)
    with pool.lease() as space:
        space.array(int(idle_share * 1.3 * 2**20), "uint8")
    net = convws.Network(uneven, x.shape, arena_mb=0.03, **{role: pool})
    assert (net(x) == 1).all()


def test_free_sizes_are_planned_as_they_come():
    net = convws.Network(residual, (None, 8, None, None))
    with pytest.raises(ValueError, match="no plan yet"):
        net.batch_tile  # noqa: B018
    arenas = []
    for x in (X, X[:1, :, :5, :7], X[:3, :, :20], X):
        np.testing.assert_allclose(net(x), residual(x), atol=1e-4)
        plan = net.plan(x.shape)
        assert (plan.output_shape, plan.tile_shape, plan.batch_tile) == (x.shape, x.shape, len(x))
        assert (str(net), net.arena_bytes) == (str(plan), plan.arena_bytes)
        arenas.append(plan.arena_bytes)
    assert arenas[1] < arenas[2] < arenas[3] == arenas[0]
    with pytest.raises(ValueError, match=r"\(N, 8, any, any\)"):
        net(X[:, :3])


def test_what_is_kept_does_not_grow_with_the_sizes_met():
    layer = conv(64, 64, 3)
    net = convws.Network(lambda x: layer(layer(x)), (1, 64, None, None))
    for size in range(4, 100, 3):
        net.plan((1, 64, size, size + 1))
    assert 1 < net.weight_bytes / (64 * 64 * 9 * 4) < 8 * 8


def test_functions_with_constant_weights_may_be_traced():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype("float32") for shape in ((2, 3, 9, 9), (3, 3, 3, 3)))

    def model(x):
        return convws.deconv2d(convws.conv2d(x, w, np.ones(3, "float32"), stride=2), w, stride=2)

    net, expected = convws.Network(model, x.shape), model(x)
    w[...] = np.nan  # the network has its own copy
    np.testing.assert_allclose(net(x), expected, atol=0.1)
    for misuse in (lambda x: convws.conv2d(x, x), lambda x: convws.conv_backward(x, x, w)):
        with pytest.raises(TypeError, match="constant weights"):
            convws.Network(misuse, x.shape)


def test_a_network_says_where_its_spills_go():
    def build(**settings):
        model = lambda x: nn.softmax(nn.relu(x), -1) + 1  # noqa: E731
        return convws.Network(model, (1, 1, 2**20), arena_mb=1, **settings)

    assert "save no memory" in str(build())
    assert "save no memory" not in str(build(spill_pool=convws.WorkspacePool()))
    with pytest.raises(convws.WorkspaceError, match="without one, spills go to pool"):
        build(pool=convws.WorkspacePool(limit_mb=2))


def test_packed_weights_keep_to_their_bound():
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((12, 128, 128, 3, 3), "f") / 34
    layers = [convws.Conv(w, padding=1) for w in weights]

    def model(x):
        for layer in layers:
            x = nn.batch_norm(layer(x), np.zeros(128), np.linspace(1, 2, 128))
        return x

    free, bound = (1, 128, None, None), 2 * weights.nbytes + (3 + 4) * 2**20
    unlimited = convws.Network(model, free)
    unlimited.plan((1, 128, 40, 40))
    assert unlimited.weight_bytes > bound
    net = convws.Network(model, free, workspace_mb=3)
    for size in (40, 6, 17, 64, 3):
        x = rng.standard_normal((1, 128, size, size), "f")
        np.testing.assert_allclose(net(x), model(x), atol=1e-4)
        assert net.weight_bytes <= bound


@pytest.mark.parametrize(
    ("own", "networks", "is_right"),
    [
        ({}, {}, True),
        ({}, {"precision": "fast"}, False),
        ({"precision": "high"}, {"precision": "fast"}, True),
        ({"precision": "fast"}, {}, False),
    ],
)
def test_a_networks_precision_serves_the_layers_that_set_none(own, networks, is_right):
    x = np.ones((1, 8, 24, 24), "f")
    x[..., 9, 9] = 1e9
    layer = convws.Conv(np.ones((8, 8, 3, 3), "f"), algorithm="winograd", **own)
    y = convws.Network(pickle.loads(pickle.dumps(layer)), x.shape, **networks)(x)
    assert (abs(y[y < 1e6] - 72).max() < 0.1) == is_right


def test_a_bad_precision_is_named():
    with pytest.raises(ValueError, match="precision must be one of"):
        convws.Network(nn.relu, SHAPE, precision="low")
