"""Imports point one way, lazy ones included."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import convws

PACKAGE = Path(convws.__file__).parent
# As in docs/architecture.md. A module may import from its own row and from those below.
LAYERS = [
    "__init__ compat nn arena _network",
    "_api",
    "_routes",
    "_cpu _cuda",
    "_tiler",
    "_args _arrays",
    "_memory",
    "_core _version",
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row.split()}


def module_name(path):
    parts = path.relative_to(PACKAGE).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    """Pairs of a module and the name taken from it, which is empty for the module itself."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("convws"):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}".removeprefix("convws.")
                yield (whole, "") if whole in FILES else tuple(whole.rsplit(".", 1))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "load":
            name = getattr(node.args[0], "value", None)
            if isinstance(name, str) and name.startswith("convws."):
                yield name.removeprefix("convws."), ""


IMPORTS = {name: set(imports_of(path)) for name, path in FILES.items()}


def test_no_import_points_up():
    def depth(module):
        return DEPTH[module.split(".")[0]]

    pairs = [(name, other) for name in IMPORTS for other, _ in IMPORTS[name]]
    assert len(pairs) > 500
    assert [(name, other) for name, other in pairs if depth(other) < depth(name)] == []


@pytest.mark.parametrize("parts", [1, 9], ids=["packages", "modules"])
def test_no_cycle(parts):
    def cut(module):
        return ".".join(module.split(".")[:parts])

    sorter = graphlib.TopologicalSorter()
    for name, found in IMPORTS.items():
        sorter.add(cut(name), *({cut(other) for other, _ in found} - {cut(name)}))
    assert set(sorter.static_order()) == set(map(cut, FILES))


def test_no_module_takes_anothers_private_name():
    taken = {name for found in IMPORTS.values() for _, name in found}
    assert {name for name in taken if name.startswith("_")} == {"__version__"}


def test_no_test_imports_another():
    pattern = re.compile(r"^\s*(from|import) test_", re.MULTILINE)
    assert [
        path for path in Path(__file__).parent.rglob("*.py") if pattern.search(path.read_text())
    ] == []
