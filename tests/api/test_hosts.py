"""Programs that convws must live inside: threaded, forking, exiting, with a broken cache.

Whatever could abort or hang runs in a process of its own, from the scripts folder.
"""

import importlib.util
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import convws
from convws._core.threads import cpu_quotas, memory_limits
from processes import run_python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and process groups")


def cache_files(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*.bin")}


@pytest.fixture(scope="module")
def warm_cache():
    assert run_python("workload.py") == "ok"
    return os.environ["CONVWS_CACHE_DIR"]


@pytest.fixture
def cache_copy(warm_cache, tmp_path):
    folder = Path(shutil.copytree(warm_cache, tmp_path / "cache"))
    assert cache_files(folder)
    return folder


@pytest.mark.slow
@pytest.mark.usefixtures("warm_cache")
@pytest.mark.parametrize(
    "script",
    [
        "concurrent_callers",
        "capped_pool",
        "fork_after_calls",
        "fork_during_calls",
        "spawn_and_joblib",
        "call_at_exit",
        "halted",
        "interrupts",
    ],
)
def test_host(script):
    assert run_python(f"{script}.py") == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["finish", "exit"])
def test_interrupts_from_the_first_import_on(tmp_path, ending):
    assert run_python("interrupted_start.py", ending, CONVWS_CACHE_DIR=str(tmp_path)) == "ok"


@pytest.mark.parametrize("then", ["call", "fork", "exit"])
def test_an_interrupted_import_has_left_pythons_import_lock_held(then):
    assert run_python("leaked_import_lock.py", then) == "ok"


def test_an_import_hook_may_fork_and_call():
    assert run_python("import_hook.py") == "ok"


def test_environment_sets_the_thread_count():
    program = "import convws; print(convws.get_num_threads())"
    assert run_python("-c", program, CONVWS_NUM_THREADS="37") == "37"


def test_thread_count_may_exceed_the_cores():
    count = os.cpu_count() + 3
    convws.set_num_threads(count)
    assert convws.get_num_threads() == count


def test_warm_cache_is_used_as_it_is(cache_copy):
    before = cache_files(cache_copy)
    assert run_python("workload.py", CONVWS_CACHE_DIR=str(cache_copy)) == "ok"
    assert cache_files(cache_copy) == before


@pytest.mark.slow
def test_corrupt_cache_is_rebuilt(cache_copy):
    for index, path in enumerate(sorted(cache_files(cache_copy))):
        content = path.read_bytes()
        head, tail = content[: len(content) // 4], content[len(content) // 4 :]
        overwritten = head + b"\xcc" * len(tail[:512]) + tail[512:]
        path.write_bytes([overwritten, head, b""][index % 3])
    corrupt = cache_files(cache_copy)

    assert run_python("workload.py", CONVWS_CACHE_DIR=str(cache_copy)) == "ok"
    assert cache_files(cache_copy) != corrupt


@pytest.mark.slow
def test_unwritable_cache(tmp_path):
    # Permissions would not stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    assert run_python("workload.py", CONVWS_CACHE_DIR=str(tmp_path / "file" / "cache")) == "ok"


@pytest.mark.slow
def test_processes_fill_one_cache_at_once(cache_copy):
    run = partial(run_python, "workload.py", CONVWS_CACHE_DIR=str(cache_copy))
    for path in cache_files(cache_copy):
        if path.stat().st_size < 3000:  # a few kernels, which all will then write
            path.unlink()
    before = len(cache_files(cache_copy))
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(lambda _: run(), range(2))) == ["ok"] * 2
    filled = cache_files(cache_copy)
    assert len(filled) > before
    assert run() == "ok"
    assert cache_files(cache_copy) == filled


def test_nothing_is_written_into_the_install(warm_cache, tmp_path):
    package = Path(convws.__file__).parent
    shutil.copytree(package, tmp_path / "convws", ignore=shutil.ignore_patterns("__pycache__"))
    before = sorted(tmp_path.rglob("*"))
    program = "import convws, workload; workload.check(); print(convws.__file__)"
    assert run_python("-B", "-c", program, PYTHONPATH=str(tmp_path)).startswith(str(tmp_path))
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
@pytest.mark.usefixtures("warm_cache")
def test_beside_torch():
    assert run_python("beside_torch.py") == "ok"


def test_threadpoolctl_limits_and_restores():
    convws.set_num_threads(3)
    with threadpoolctl.threadpool_limits(1):
        assert convws.get_num_threads() == 1
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        assert convws.get_num_threads() == 3


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "20000 100000"}, [1]),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, [3]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_container_quotas(tmp_path, groups, files, quotas):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpu_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/a", {"a/memory.max": "1024", "memory.max": "max"}),
        ("5:memory:/", {"memory/memory.limit_in_bytes": "1024"}),
    ],
)
def test_container_memory(tmp_path, group, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(memory_limits(tmp_path)) == [1024]


def test_an_allocator_that_fails_midway():
    def allocator(nbytes):
        if is_broken:
            raise MemoryError
        return bytearray(nbytes)

    pool, is_broken = convws.WorkspacePool(allocator=allocator), False
    x, w = np.ones((1, 8, 64, 64), "float32"), np.ones((8, 8, 3, 3), "float32")
    call = partial(convws.conv, x, w, algorithm="implicit", pool=pool)
    out, is_broken = call(workspace_mb=0), True
    out[...] = -1
    with pytest.raises(MemoryError):
        call(out=out)
    assert (out == -1).all()
    assert pool.stats().in_use_bytes == 0
    is_broken = False
    assert (call(out=out) == 72).all()
