"""Settings and fixtures that every test shares."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# A cache of the suite's own: warm from run to run, and one that the tests can find and copy.
os.environ.setdefault(
    "CONVWS_CACHE_DIR", str(Path(__file__).resolve().parents[1] / ".pytest_cache" / "kernels")
)

import convws
from algorithms import ALGORITHMS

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
