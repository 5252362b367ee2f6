"""A network gives what its model gives, in the memory that it declares."""

import numpy as np
import pytest

import convws
from convws import nn

SHAPE = (4, 8, 32, 32)
LAYER = convws.Conv(np.random.default_rng(0).standard_normal((8, 8, 3, 3), "f") / 8, padding=1)
X = np.random.default_rng(1).standard_normal(SHAPE, "f")


def residual(x):
    y = LAYER(nn.relu(x))
    return nn.relu(LAYER(nn.relu(y)) + y) + x


@pytest.mark.parametrize("batch", [0, 1, 5])
@pytest.mark.parametrize("workspace_mb", [0, 1024])
def test_any_batch_and_budget_in_a_pool_of_junk(batch, workspace_mb):
    pool = convws.WorkspacePool(allocator=lambda nbytes: np.full(nbytes, 255, "uint8"))
    net = convws.Network(residual, SHAPE, workspace_mb=workspace_mb, pool=pool)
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
