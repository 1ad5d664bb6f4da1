"""The schedule and its statistics, against queueing theory."""

import math
from collections import Counter
from itertools import pairwise
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from pytest_alma.results import queueing, statistics

RATES = st.floats(1e-3, 1e6)
SERVICES = st.lists(st.floats(1e-6, 10), min_size=1, max_size=60)


def erlangs_p99(load):
    """Of the latency in an M/D/1 queue, in calls."""

    def share_within(wait):
        terms = (
            (load * (k - wait)) ** k / math.factorial(k) * math.exp(load * (wait - k)) for k in range(int(wait) + 1)
        )
        return (1 - load) * sum(terms)

    return 1 + optimize.brentq(lambda wait: share_within(wait) - 0.99, 0, 12)


@given(RATES, st.integers(1, 500))
def test_a_schedule_is_repeatable_and_in_order_and_has_exactly_its_rate(rate, count):
    times = queueing.schedule(rate, count)
    assert times == sorted(times) == queueing.schedule(rate, count)
    assert len(times) == count
    assert times[0] > 0
    assert count / times[-1] == pytest.approx(rate)


def test_the_gaps_are_exponential_and_independent():
    gaps = [later - earlier for earlier, later in pairwise(queueing.schedule(50, 20_000))]
    assert stats.kstest(gaps, "expon", args=(0, 1 / 50)).pvalue > 0.05
    assert abs(stats.pearsonr(gaps[:-1], gaps[1:]).statistic) < 0.02


@given(st.integers(1, 9), st.integers(1, 300))
def test_every_input_is_requested_equally_often(kinds, count):
    counts = Counter(queueing.mix(kinds, count))
    assert sorted(counts) == list(range(min(kinds, count)))
    assert max(counts.values()) - min(counts.values()) <= 1


def test_two_requests_in_a_row_can_have_the_same_input():
    assert fmean(one == other for one, other in pairwise(queueing.mix(2, 2000))) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("load", [0.3, 0.5, 0.7, 0.8])
def test_the_seed_gives_the_queues_of_theory_at_any_length_that_supports_a_p99(load):
    for count in (queueing.calls_needed(load) * factor for factor in (1, 2, 4, 10)):
        found = statistics.latency(queueing.latencies(queueing.schedule(load, count), [1.0] * count, 1))
        assert found.mean == pytest.approx(1 + load / (2 * (1 - load)), rel=0.06)
        assert found.p99 == pytest.approx(erlangs_p99(load), rel=0.15)
    assert queueing.long_run_p99([1.0] * 10, load, 1) == pytest.approx(erlangs_p99(load), rel=0.1)


def test_a_latency_that_ends_within_a_call_keeps_the_whole_wait():
    assert queueing.long_run_p99([1.0], 0.5, 1, until=[0.1]) == pytest.approx(erlangs_p99(0.5) - 0.9, rel=0.1)


@given(SERVICES, st.floats(0.01, 100), st.integers(1, 4))
def test_no_request_gains_from_slower_calls_or_fewer_callers(services, rate, callers):
    arrivals = queueing.schedule(rate, len(services))
    found = queueing.latencies(arrivals, services, callers)
    with_more_callers = queueing.latencies(arrivals, services, callers + 1)
    with_slower_calls = queueing.latencies(arrivals, [2 * one for one in services], callers)
    for service, less, latency, more in zip(services, with_more_callers, found, with_slower_calls, strict=True):
        assert service - 1e-9 <= less <= latency <= more
    assert queueing.latencies(arrivals, services, len(services)) == pytest.approx(services, abs=1e-9)


@given(st.floats(0, 5), st.floats(0, 5))
def test_a_higher_load_never_needs_fewer_calls(one, other):
    assert queueing.TAIL_CALLS <= queueing.calls_needed(min(one, other)) <= queueing.calls_needed(max(one, other))
    assert 0.99**queueing.TAIL_CALLS < 0.01 < 0.99 ** (queueing.TAIL_CALLS - 1)
