"""Rates, from looks at progress that is reported only now and then."""

import random

import pytest

from weightwire.coordinator.web.rates import STALLED_SECONDS, WINDOW_SECONDS, Rates

REPORT_SECONDS = 2


@pytest.mark.parametrize("seed", range(20))
def test_a_steady_rate_is_found_whatever_the_rhythm_of_the_looks(seed):
    chance, rates, now = random.Random(seed), Rates(), 1000.0
    rate, offset = 10 ** chance.uniform(3, 11), chance.uniform(0, REPORT_SECONDS)
    for look in range(60):
        now += chance.uniform(0.5, 1.5)
        reported = int(rate * ((now + offset) // REPORT_SECONDS * REPORT_SECONDS))
        (found,) = rates.look(now, {"reader": reported}).values()
        if look > 2 * WINDOW_SECONDS:
            assert found == pytest.approx(rate, rel=0.15)


def after_a_steady_start():
    rates = Rates()
    found = [rates.look(now, {"a": 100 * now})["a"] for now in range(100, 104)]
    assert found == [None, None, 100, 100]
    return rates


def test_a_reader_that_stands_still_has_stalled_until_it_moves():
    rates = after_a_steady_start()
    assert rates.look(102 + STALLED_SECONDS, {"a": 10300}) == {"a": 100}
    assert rates.look(103 + STALLED_SECONDS, {"a": 10300}) == {"a": 0}
    assert 0 < rates.look(104 + STALLED_SECONDS, {"a": 10400})["a"] < 100


def test_it_measures_anew_when_progress_goes_back_or_nobody_has_looked():
    assert after_a_steady_start().look(104, {"a": 5}) == {"a": None}
    assert after_a_steady_start().look(1000, {"a": 10300}) == {"a": None}


def test_readers_that_have_left_are_forgotten():
    assert after_a_steady_start().look(104, {"b": 0}) == {"b": None}
