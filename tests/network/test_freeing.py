"""Memory comes back as soon as it is dropped, and does not wait for the collector of cycles."""

import gc

import numpy as np
import pytest

from convws import Network, nn
from models import conv, unet
from onnx_models import make_model

FREE = (1, 3, None, None)
X = np.ones((1, 3, 96, 128), np.float32)


def left_in_cycles(action):
    """Return the types of its garbage. The first run may import and compile."""
    action()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        action()
        gc.collect()
        return {type(each) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def normalised():
    first, second = conv(3, 16, 3), conv(16, 16, 3)
    return lambda x: nn.group_norm(second(nn.group_norm(first(x), 4)), 4)


def deep():
    first, mix = conv(3, 16, 3), conv(16, 16, 3)
    return lambda x: mix(mix(mix(mix(mix(first(x))))))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (unet, {}),
        (unet, {"workspace_mb": 0.5, "pad": "reflect"}),
        (normalised, {"workspace_mb": 0.5}),
        (deep, {"workspace_mb": 0.1, "halo": 2}),
    ],
)
def test_a_dropped_network_and_its_search(model, options):
    kinds = left_in_cycles(lambda: Network(model(), FREE, **options)(X))
    assert not {kind for kind in kinds if kind.__module__.startswith("convws")}


def test_a_parsed_file():
    """Each node keeps all of it alive, weights included."""
    nodes = "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)"
    data = make_model(nodes, (1, 3, "h", "w"), w=(4, 3, 3, 3)).SerializeToString()
    kinds = left_in_cycles(lambda: Network.from_onnx(data)(X))
    assert "NodeProto" not in {kind.__name__ for kind in kinds}
