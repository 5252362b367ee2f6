"""`precompile`, `show_config`, and running where Linux's calls are missing."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import convws
import fuzz
import random_models
from convws._core.disk import cache_folder
from convws._cpu import inventory
from convws._cpu.jit.compiler import Kernel
from convws._cpu.launch import Launch
from convws._cpu.program import Program
from convws._network.building.weights import PackedForm
from convws._network.running import stages
from problems import NAMED


def kernels_in(value):
    if isinstance(value, Kernel):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from kernels_in(item)


def test_the_inventory_holds_every_kernel_that_is_planned(monkeypatch):
    planned, construct = set(), Launch.__init__

    def record(launch, task, job, *rest, **others):
        planned.update(kernels_in((task, job)))
        construct(launch, task, job, *rest, **others)

    monkeypatch.setattr(Launch, "__init__", record)
    for seed in range(10**6, 10**6 + 200):
        case = fuzz.draw_case(seed, fuzz.QUICK_DTYPES)
        x, w, _ = case.problem.integers(["float32", "complex64"][seed % 10 == 0])
        x, w = map(fuzz.laid_out, (fuzz.as_given(case, x), w), case.layouts)
        if x.dtype.isnative and w.dtype.isnative:
            with contextlib.suppress(ValueError):  # the algorithm does not cover it
                fuzz.plan_of(case, x, w, backward=case.form == "backward")
    for problem in NAMED.values():
        problem.plan(workspace_mb=3.21)
    x = np.ones((1, 3, 9, 9), np.float32)
    convws.nn.sigmoid(convws.nn.global_avg_pool(convws.nn.max_pool(x, 2)))
    convws.nn.upsample(convws.nn.avg_pool(x, 2, ceil_mode=True), 2)

    assert len(planned) > 80
    missing = planned - inventory.list_kernels(np.dtype(np.float32))
    assert sorted(kernel.name for kernel in missing) == []


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_inventory_holds_every_kernel_that_a_network_loads(monkeypatch, dtype):
    loaded, drawn = set(), list(map(random_models.draw_model, range(12)))
    monkeypatch.setattr(stages, "load_kernels", loaded.update)
    monkeypatch.setattr(PackedForm, "fill", lambda form: None)
    monkeypatch.setattr(Program, "run", lambda *arguments: None)
    for seed, (model, x) in enumerate(drawn):
        convws.Network(model, dtype=dtype, workspace_mb=[0.5, 99][seed % 2])(x.astype(dtype))
    assert len(loaded) > 40
    assert sorted(map(repr, loaded - inventory.every_kernel())) == []


def test_precompile_warns_of_a_cache_that_it_cannot_fill(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CONVWS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(RuntimeWarning, match="CONVWS_CACHE_DIR"):
        convws.precompile()
    convws.show_config()
    assert "(not writable)" in capsys.readouterr().out


def test_show_config(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CONVWS_CACHE_DIR", str(tmp_path / "new" / "cache"))
    convws.set_num_threads(7)
    assert convws.show_config() is None
    facts = {line[:14].strip(): line[15:] for line in capsys.readouterr().out.splitlines()}
    assert (facts["convws"], facts["numpy"]) == (convws.__version__, np.__version__)
    assert (facts["threads"], facts["kernel cache"]) == ("7", str(tmp_path / "new" / "cache"))
    assert not (tmp_path / "new").exists()


def run_python(program):
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    environment["PYTHONPATH"] = str(Path(convws.__file__).parents[1])
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=180)


def test_importing_loads_no_optional_package_and_no_compiler():
    run_python("""
import sys, convws, convws.compat.scipy
assert not {"numba", "scipy", "torch", "dask", "h5py", "zarr", "tqdm"} & sys.modules.keys()
""")


def test_without_affinity_fork_or_proc():
    run_python("""
import os, pathlib, numba, numpy as np
for name in ("sched_getaffinity", "register_at_fork", "fork"):
    vars(os).pop(name, None)
def missing(path, *_, **__):
    raise FileNotFoundError(path)
read_text, pathlib.Path.read_text = pathlib.Path.read_text, missing
import convws
assert convws.get_num_threads() == os.cpu_count()
pathlib.Path.read_text = read_text
x, w = np.ones((4, 8, 64, 64), "float32"), np.ones((8, 8, 3, 3), "float32")
assert (convws.conv(x, w, algorithm="implicit") == 72).all()
""")


@pytest.mark.parametrize(
    ("platform", "variable", "folder"),
    [("darwin", None, "Library/Caches"), ("win32", "LOCALAPPDATA", ""), ("linux", None, ".cache")],
)
def test_each_systems_cache_folder(monkeypatch, tmp_path, platform, variable, folder):
    for name in ("CONVWS_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "home")
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert cache_folder() == tmp_path / "home" / folder / "convws"
