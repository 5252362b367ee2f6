"""A fixed sample of each fuzzer's cases. As scripts, they run as many as you like."""

import pytest

import fuzz
import fuzz_plans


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


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_random_plans_keep_their_promises(first):
    planned = 0
    for seed in range(first, first + 500):
        case = fuzz_plans.draw_case(seed)
        try:
            planned += fuzz_plans.check(case) is not None
        except Exception as error:
            error.add_note(str(case))
            raise
    assert planned > 300
