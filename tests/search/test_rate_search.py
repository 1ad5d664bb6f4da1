"""The search for the highest request rate, on made-up models."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_alma.search.rate_search import search


def always(_):
    return True


def above(highest, runs=None):
    def miss(rate, in_full):
        if runs is not None:
            runs.append((rate, in_full))
        return "too slow" if rate > highest else None

    return miss


@given(st.floats(0.1, 1e5), st.floats(0.02, 2))
def test_the_rate_is_just_below_the_highest_and_was_run_in_full(capacity, share):
    runs = []
    rate, reason = search(above(share * capacity, runs), capacity, always)
    assert 0.94 * min(share, 0.95) <= rate / capacity <= min(share, 0.95)
    assert runs[-1] == (rate, True)
    assert len(runs) <= 13
    assert reason.startswith("chose")


@given(st.integers(0, 5))
def test_one_hiccup_does_not_decide(unlucky):
    runs = []
    honest = above(700, runs)
    rate, _ = search(lambda *run: honest(*run) or ("hiccup" if len(runs) == unlucky + 1 else None), 1000, always)
    assert 600 <= rate <= 700


def test_the_rate_falls_when_only_a_full_run_misses():
    rate, reason = search(lambda rate, in_full: "a stall" if in_full and rate > 700 else None, 1000, always)
    assert 0.8 * 700 < rate <= 700
    assert reason.endswith("a stall")


def test_without_a_rate_that_passes_the_lowest_one_is_reported():
    rate, reason = search(above(0), 1000, always)
    assert 10 <= rate <= 20
    assert reason.startswith("no request rate that was tried")


def test_rates_whose_requests_would_outlast_the_timeout_are_not_tried():
    runs = []
    search(above(0, runs), 1000, lambda rate: rate > 100)
    assert min(runs)[0] > 100


def test_a_search_that_the_timeout_ends_does_not_claim_to_have_reached_capacity():
    assert search(above(900), 1000, lambda _: False) == (
        475,
        "chose 475 requests/s: timeout left no time to try a higher one",
    )
