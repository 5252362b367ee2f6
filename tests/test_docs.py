"""The examples, and the Python blocks of the README and the docs, run as printed."""

import re
import runpy
import sys

import onnx
import pytest

import job_files
from onnx_models import make_model
from pages import ROOT, python_blocks

EXAMPLES = sorted(ROOT.glob("docs/examples/*.py"))
PAGES = [
    ROOT / "README.md",
    *(page for page in sorted(ROOT.glob("docs/*.md")) if python_blocks(page)),
]
PAGES.remove(ROOT / "docs/cuda.md")  # cuda/simulated.py runs it, under the simulator


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    """It holds the file that the pages ask their reader for."""
    monkeypatch.chdir(tmp_path)
    body = "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)"
    onnx.save(make_model(body, ("n", 3, "h", "w"), w=(2, 3, 3, 3)), "model.onnx")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example(example, monkeypatch, capsys):
    options = ["model.onnx"] if example.name == "resnet.py" else []
    monkeypatch.setattr(sys, "argv", [str(example), *options])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page(page):
    blocks = python_blocks(page)
    assert blocks
    if any("import torch" in block for block in blocks):
        pytest.importorskip("torch")
    if page.name in ("README.md", "jobs.md"):
        job_files.make()
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)
    if page.name == "jobs.md":
        job_files.check(namespace)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
