"""What a release promises: its names and signatures stay, and its pickles open.

A line of `released/signatures.txt` may gain optional parameters, and never lose or reorder one. The
pickles beside it are never rewritten.
"""

import importlib
import pickle
import pickletools
import re
from pathlib import Path

import numpy as np
import pytest

import convws
from onnx_models import make_model
from public import MODULES, describe, public_things

RELEASED = Path(__file__).parent / "released"
THINGS = public_things()
SIGNATURES = [describe(*item) for item in THINGS.items()]


def test_names_and_signatures():
    pinned = (RELEASED / "signatures.txt").read_text().splitlines()
    if "convws.compat.torch" not in MODULES:
        pinned = [line for line in pinned if not line.startswith("compat.torch.")]
    assert pinned == SIGNATURES


@pytest.mark.parametrize("name", MODULES)
def test_nothing_else_is_public(name):
    module = importlib.import_module(name)
    visible = {name for name in vars(module) if name[0] != "_"} - {"compat"}
    assert visible == set(module.__all__) - {"__version__"}


def test_every_other_module_is_private():
    package = Path(convws.__file__).parent
    paths = (path.relative_to(package).with_suffix("") for path in package.rglob("*.py"))
    found = {path.as_posix() for path in paths if not any(part[0] == "_" for part in path.parts)}
    assert found == {"arena", "nn", "compat/scipy", "compat/ndimage", "compat/torch"}


def test_results_keep_their_attributes():
    plan, stats = convws.plan_conv((1, 1, 9), (1, 1, 3)), convws.WorkspacePool().stats()
    for value, names in [
        (plan.buffers[0], "dtype name nbytes shape"),
        (stats, "allocations held_bytes in_use_bytes largest_free_bytes peak_bytes reuses"),
    ]:
        assert [name for name in dir(value) if name[0] != "_"] == names.split()


def test_the_reference_page_names_everything():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    words = set(re.findall(r"\w+", page))
    names = re.findall(r"\b[a-zA-Z]\w*", " ".join(SIGNATURES))
    assert set(names) - words == set()


def layers_of_format_1():
    """Each setting differs from its default in one of them."""
    w = np.arange(4 * 2 * 3 * 2, dtype="float32").reshape(4, 2, 3, 2) - 20
    bias, pool = np.arange(4, dtype="float32"), convws.WorkspacePool(limit_mb=3)
    common = {"channels_last": True, "dtype": "float64", "algorithm": "im2col", "device": "cpu"}
    return [
        convws.Conv(w, bias, (2, 1), [(1, 0), 2], (1, 2), 2, padding_mode="reflect", **common),
        convws.Conv(w, padding="same", groups=2, workspace_mb=0, pool=pool, copy=False),
        convws.Deconv(w, bias, 2, 1, (1, 0), 2, (2, 1), workspace_mb=2, pool=pool, **common),
        convws.Deconv(w, stride=2, padding="same_lower", output_size=(7, 8)),
    ]


def layers_of_format_2():
    """It added the precision, and a padding mode for each axis."""
    w, modes = np.arange(4 * 4 * 3 * 3, dtype="float32").reshape(4, 4, 3, 3), ("circular", "zeros")
    return [
        *layers_of_format_1(),
        convws.Conv(w, padding=1, padding_mode=modes, precision="fast"),
        convws.Deconv(w, precision="fast"),
    ]


@pytest.mark.parametrize(("number", "layers"), [(1, layers_of_format_1), (2, layers_of_format_2)])
def test_pickled_layers_open_whole(number, layers):
    x = np.arange(2 * 4 * 4 * 4, dtype="float32").reshape(2, 4, 4, 4)
    stored = pickle.loads((RELEASED / f"layers-format-{number}.pickle").read_bytes())
    for old, new in zip(stored, layers(), strict=True):
        assert type(old) is type(new)
        assert old.plan(x) == new.plan(x)
        assert old._settings == new._settings
        assert (old._copy, old._context.device) == (new._copy, new._context.device)
        assert (
            repr(old._context.pool).split()[-1] == repr(new._context.pool).split()[-1]
        )  # the limit
        np.testing.assert_array_equal(old(x), new(x), strict=True)


def network_of_format_1(**later_settings):
    model = make_model(
        "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)",
        ("n", 3, "h", "w"),
        w=np.arange(54.0).reshape(2, 3, 3, 3) - 20,
    )
    pools = {
        "pool": convws.WorkspacePool(limit_mb=9),
        "spill_pool": convws.WorkspacePool(limit_mb=5),
    }
    return convws.Network.from_onnx(
        model, (2, 3, None, 8), "float64", workspace_mb=3, arena_mb=2, **pools, **later_settings
    )


@pytest.mark.parametrize(
    ("number", "settings"), [(1, {}), (2, {"pad": "reflect", "halo": (4, 2), "precision": "fast"})]
)
def test_a_pickled_network_opens_whole(number, settings):
    old = pickle.loads((RELEASED / f"network-format-{number}.pickle").read_bytes())
    new, x = network_of_format_1(**settings), np.arange(2 * 3 * 5 * 8.0).reshape(2, 3, 5, 8) - 99
    np.testing.assert_array_equal(old(x), new(x), strict=True)
    assert (old._declared(), old._memory.limits()) == (new._declared(), new._memory.limits())
    assert (old._halo, old._model.pad) == (new._halo, new._model.pad)
    assert old._model.precision == new._model.precision


def test_pickles_name_no_private_module():
    callables = [thing for thing in THINGS.values() if getattr(thing, "__module__", "") in MODULES]
    stream = pickle.dumps([layers_of_format_2(), network_of_format_1(), callables])
    texts = [text for _, text, _ in pickletools.genops(stream) if isinstance(text, str)]
    assert {text for text in texts if text.startswith("convws")} == set(MODULES)
