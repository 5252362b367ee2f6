"""The examples, and the Python blocks of the README and the docs, run as printed."""

import runpy
import sys

import pytest

from pages import ROOT, python_blocks

EXAMPLES = sorted(ROOT.glob("docs/examples/*.py"))
PAGES = [
    ROOT / "README.md",
    *(page for page in sorted(ROOT.glob("docs/*.md")) if python_blocks(page)),
]
PAGES.remove(ROOT / "docs/cuda.md")  # cuda/simulated.py runs it, under the simulator


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example(example, monkeypatch, capsys):
    options = ["--random"] if example.name == "resnet18.py" else []  # tests download nothing
    monkeypatch.setattr(sys, "argv", [str(example), *options])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page(page):
    blocks = python_blocks(page)
    assert blocks
    if any("import torch" in block for block in blocks):
        pytest.importorskip("torch")
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)
