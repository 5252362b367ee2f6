"""Programs that convws must live inside: threaded, forking, exiting, with a broken cache.

Whatever could abort or hang runs in a process of its own, from the scripts folder.
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import convws

SCRIPTS = Path(__file__).parent / "scripts"
# Only there to turn a hang into a failure, so far above any cold start.
HANG_SECONDS = 180

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and process groups")


def run_python(*arguments, **environment):
    """What the process printed. It must exit cleanly."""
    defaults = {"PYTHONPATH": str(Path(convws.__file__).parents[1]), "CONVWS_NUM_THREADS": "3"}
    with subprocess.Popen(
        [sys.executable, "-X", "faulthandler", *arguments],
        cwd=SCRIPTS,
        env=os.environ | defaults | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=HANG_SECONDS)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # forked children too
            raise
    assert process.returncode == 0, errors
    assert "Traceback" not in errors, errors
    return output.strip()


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


@pytest.mark.usefixtures("warm_cache")
@pytest.mark.parametrize(
    "script",
    ["concurrent_callers", "fork_after_calls", "fork_during_calls", "call_at_exit", "interrupts"],
)
def test_host(script):
    assert run_python(f"{script}.py") == "ok"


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


def test_corrupt_cache_is_rebuilt(cache_copy):
    for index, path in enumerate(sorted(cache_files(cache_copy))):
        content = path.read_bytes()
        head, tail = content[: len(content) // 4], content[len(content) // 4 :]
        overwritten = head + b"\xcc" * len(tail[:512]) + tail[512:]
        path.write_bytes([overwritten, head, b""][index % 3])
    corrupt = cache_files(cache_copy)

    assert run_python("workload.py", CONVWS_CACHE_DIR=str(cache_copy)) == "ok"
    assert cache_files(cache_copy) != corrupt


def test_unwritable_cache(tmp_path):
    # Permissions would not stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    assert run_python("workload.py", CONVWS_CACHE_DIR=str(tmp_path / "file" / "cache")) == "ok"
