"""Every asv benchmark runs. `asv run --quick` would load Numba anew for each case."""

import math

import pytest

from pages import ROOT

BENCHMARKS = ROOT / "asv_bench" / "benchmarks"
SUITES = [path.stem for path in sorted(BENCHMARKS.glob("*.py")) if "def time" in path.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
def test_benchmarks_run(suite, monkeypatch):
    discovery = pytest.importorskip("asv_runner.discovery")
    monkeypatch.syspath_prepend(BENCHMARKS.parent)
    found = [b for b in discovery.disc_benchmarks(str(BENCHMARKS)) if b.name.startswith(suite)]
    assert found
    for benchmark in found:
        for index in range(math.prod(map(len, benchmark.params))):
            benchmark.set_param_idx(index)
            assert not benchmark.do_setup(), f"{benchmark.name} skips itself"
            benchmark.func(*benchmark._current_params)
            benchmark.do_teardown()
