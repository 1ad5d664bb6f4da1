"""The stopping rule, on seeded noise that is heavy-tailed, drifts, and has a bias per process."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pytest_alma.gate.ref import verdicts
from pytest_alma.gate.stopping import MOST_ROUNDS as ROUNDS
from pytest_alma.results import Round, statistics

LIMIT, ITEMS = 0.05, 10
# The scales of a process's bias and of one turn's noise, and the chance that a burst of load hits a turn.
MACHINES = {"idle": (0.008, 0.02, 0.01), "loaded": (0.012, 0.05, 0.15)}

changes = st.lists(st.floats(-0.9, 3), min_size=2, max_size=verdicts.MOST_PAIRS)


def pair(random, bias, jitter, bursts):
    """The change that one pair of processes shows for unchanged code."""
    drift = np.cumsum(random.normal(0.002, 0.02, 2 * ROUNDS)).reshape(ROUNDS, 2)
    drift[1::2] = drift[1::2, ::-1]  # AB, BA
    delays = (random.random((ROUNDS, 2)) < bursts) * random.exponential(0.4, (ROUNDS, 2))
    noise = jitter * random.standard_t(3, (ROUNDS, 2)) + bias * random.standard_t(4, 2)
    return statistics.speedup([Round(1, own, 1, other) for own, other in np.exp(drift + delays + noise)]) - 1


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    random = np.random.default_rng(0)
    return request.param, np.array([pair(random, *MACHINES[request.param]) for _ in range(3000)])


def replayed(pairs, count, drop=0.0, limit=LIMIT):
    random, found = np.random.default_rng(1), []
    for _ in range(count):
        drawn = list((1 + random.choice(pairs, verdicts.MOST_PAIRS)) * (1 - drop) - 1)
        looks = (verdicts.decide(drawn[:taken], limit, ITEMS) for taken in range(1, len(drawn) + 1))
        found.append(next(filter(None, looks)))
    return np.array(found)


def test_unchanged_code_passes(machine):
    name, pairs = machine
    runs = replayed(pairs, 500 * ITEMS).reshape(-1, ITEMS)
    assert (runs == "slower").any(axis=1).mean() <= 0.01
    assert (runs == "inconclusive").mean() <= {"idle": 0.05, "loaded": 0.2}[name]


def test_false_alarms_are_bounded_even_without_a_limit(machine):
    runs = replayed(machine[1], 200 * ITEMS, limit=0).reshape(-1, ITEMS)
    assert (runs == "slower").any(axis=1).mean() <= 0.02


def test_drops_are_caught(machine):
    name, pairs = machine
    assert (replayed(pairs, 500, drop=0.1) == "slower").mean() >= {"idle": 0.95, "loaded": 0.9}[name]
    assert (replayed(pairs, 500, drop=0.2) == "slower").mean() >= 0.99


def test_a_drop_well_within_the_limit_passes(machine):
    assert (replayed(machine[1], 500, drop=0.02) == "slower").mean() <= 0.01


def test_a_gain_is_called_faster(machine):
    assert (replayed(machine[1], 200, drop=-0.3) == "faster").mean() >= 0.95


def test_more_items_ask_for_more_evidence():
    seen = [-0.2, -0.21, -0.22, -0.2]
    assert verdicts.decide(seen, LIMIT, 1) == "slower"
    assert verdicts.decide(seen, LIMIT, 1000) is None


def test_two_pairs_clear_only_what_is_far_from_its_limit():
    assert verdicts.decide([0.0, 0.001], LIMIT, ITEMS) == "unchanged"
    assert verdicts.decide([-0.03, -0.03], LIMIT, ITEMS) is None  # agreeing by chance is no precision
    assert verdicts.decide([0.0, 0.001], 0.02, ITEMS) is None
    assert verdicts.decide([0.0, 0.001], LIMIT, ITEMS, scattered=True) is None


def test_too_few_pairs_decide_nothing():
    assert verdicts.decide([-0.5, -0.5], LIMIT, 1) is None
    assert verdicts.decide([-0.5, -0.5], LIMIT, 1, last=True) == "inconclusive"


@pytest.mark.parametrize("seen", [[-0.9, -0.9], [-0.64, -0.67, -0.7]])
def test_a_collapse_in_every_pair_fails_when_time_runs_out(seen):
    assert verdicts.decide(seen, LIMIT, ITEMS) is None
    assert verdicts.decide(seen, LIMIT, ITEMS, last=True) == "slower"
    assert verdicts.decide(seen, 0.95, ITEMS, last=True) != "slower"
    assert verdicts.decide(seen[:1], LIMIT, ITEMS, last=True) == "inconclusive"
    assert verdicts.decide([*seen, 0.0], LIMIT, ITEMS, last=True) == "inconclusive"


@given(changes)
def test_the_estimate_is_the_trimmed_mean(seen):
    logs, cut = np.log1p(seen), len(seen) // 6
    found = verdicts.estimate(seen)
    assert found.mean == pytest.approx(stats.trim_mean(logs, (cut + 0.1) / len(seen)), abs=1e-9)
    assert found.interval.low <= found.change <= found.interval.high
    if not cut and len(seen) > 2:
        assert found.error == pytest.approx(np.std(logs, ddof=1) / math.sqrt(len(seen)), abs=1e-9)


@given(changes, st.floats(0, 0.9), st.integers(1, 1000))
def test_the_last_look_always_decides_and_slower_is_beyond_the_limit(seen, limit, items):
    verdict = verdicts.decide(seen, limit, items, last=True)
    assert verdict is not None
    if verdict == "slower":
        assert verdicts.estimate(seen).change < -limit
        assert verdicts.estimate(seen).interval.high < 0 or max(seen) < -0.5
