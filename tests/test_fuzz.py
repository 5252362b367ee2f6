"""A fixed sample of the fuzzer's cases. `python tests/fuzz.py` runs as many as you like."""

import pytest

import fuzz


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_calls_match_scipy(first):
    covered = 0
    for seed in range(first, first + 50):
        case = fuzz.draw_case(seed, fuzz.QUICK_DTYPES)
        try:
            covered += fuzz.check(case)
        except Exception as error:
            error.add_note(str(case))
            raise
    assert covered > 25
