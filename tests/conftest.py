"""Settings and fixtures that every test shares."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

# A cache of the suite's own: warm from run to run, and one that the tests can find and copy.
os.environ.setdefault(
    "CONVWS_CACHE_DIR", str(Path(__file__).resolve().parents[1] / ".pytest_cache" / "kernels")
)

import convws
from algorithms import ALGORITHMS

# The GPU tests run wherever a GPU is to be had, so they need only pytest and SciPy.
if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    # No deadline, because the first example pays for compilation.
    settings.register_profile(
        "seeded",
        derandomize=True,
        max_examples=25,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.register_profile(
        "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=2000
    )
    settings.load_profile("seeded")


def pytest_addoption(parser, pluginmanager):
    """Accept the options that pyproject.toml gives to plugins that are not installed."""
    if not pluginmanager.has_plugin("xdist"):
        parser.addoption("--dist")
    if not pluginmanager.has_plugin("benchmark"):
        parser.addoption("--benchmark-skip", action="store_true")


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu` or `-m "gpu and ..."`, import no other tests, nor what those import."""
    marks = config.option.markexpr.strip()
    wants_only_gpu = "gpu" in marks.split(" and ") and " or " not in marks
    is_module = collection_path.suffix == ".py"
    if wants_only_gpu and is_module and b"mark.gpu" not in collection_path.read_bytes():
        return True
    return None


@pytest.fixture(params=ALGORITHMS, scope="session")
def algorithm(request):
    return request.param


@pytest.fixture(params=["float32", "float64"], scope="session")
def dtype(request):
    return request.param


@pytest.fixture(params=["conv", "deconv"], scope="session")
def operation(request):
    return request.param


@pytest.fixture(autouse=True)
def restore_global_settings():
    threads, pool = convws.get_num_threads(), convws.default_pool()
    yield
    convws.set_num_threads(threads)
    convws.set_default_pool(pool)
