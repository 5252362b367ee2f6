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


def test_layers_pickled_in_format_1_open_whole():
    x = np.arange(2 * 4 * 4 * 4, dtype="float32").reshape(2, 4, 4, 4)
    stored = pickle.loads((RELEASED / "layers-format-1.pickle").read_bytes())
    for old, new in zip(stored, layers_of_format_1(), strict=True):
        assert type(old) is type(new)
        assert old.plan(x) == new.plan(x)
        assert old._settings == new._settings
        assert (old._copy, old._context.device) == (new._copy, new._context.device)
        assert (
            repr(old._context.pool).split()[-1] == repr(new._context.pool).split()[-1]
        )  # the limit
        np.testing.assert_array_equal(old(x), new(x), strict=True)


def test_pickles_name_no_private_module():
    callables = [thing for thing in THINGS.values() if getattr(thing, "__module__", "") in MODULES]
    stream = pickle.dumps([layers_of_format_1(), callables])
    texts = [text for _, text, _ in pickletools.genops(stream) if isinstance(text, str)]
    assert {text for text in texts if text.startswith("convws")} == set(MODULES)
