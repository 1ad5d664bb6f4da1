"""Which rounds count, on a clock that only the fake turns move."""

import os
import subprocess
import sys
import time as real_time

import numpy as np
import pytest
from timed_rounds import rounds_and_latencies

from pytest_alma.gate.stopping import MOST_ROUNDS, UntilPrecise
from pytest_alma.jobs.calls import Call
from pytest_alma.measure.measurement import as_rounds
from pytest_alma.measure.rounds import PATIENCE, take_rounds
from pytest_alma.measure.stability import UntilStable
from pytest_alma.results import statistics
from pytest_alma.settings import Settings
from pytest_alma.worker.observations import Turn
from pytest_alma.worker.timing.pacing import Pacer
from pytest_alma.worker.timing.timers import Request, WallTimer


def side(time, cost, is_loaded=lambda: False, seed=0):
    """Load makes a turn two to six times as long."""
    random = np.random.default_rng(seed)

    def turn():
        delay = random.uniform(1, 5) * cost * is_loaded()
        seconds = cost * random.lognormal(0, 0.002) + delay
        time.spend(seconds)
        return Turn(1, seconds, [seconds], waited=delay / seconds)

    return turn


@pytest.mark.parametrize("seed", range(20))
def test_bursts_leave_the_change_alone(time, seed):
    def is_loaded():
        return (time.now + seed / 20) % 1 < 0.7

    sides = [side(time, 0.01 / 0.9, is_loaded, seed), side(time, 0.01, is_loaded, seed + 100)]
    rounds, _ = rounds_and_latencies(sides, UntilPrecise(0.5))
    assert statistics.speedup(rounds) == pytest.approx(0.9, abs=0.005)
    assert max(one.seconds for one in rounds) < 0.012


def test_constant_load_is_waited_for_only_so_long(time):
    sides = [side(time, 0.01, lambda: True, seed) for seed in (0, 1)]
    rounds, _ = rounds_and_latencies(sides, UntilPrecise(5))
    assert PATIENCE <= time.now < PATIENCE + 0.3
    assert sum(one.seconds + one.reference_seconds for one in rounds) == pytest.approx(time.now)


@pytest.mark.parametrize("share", [0.5, 1])
def test_a_side_that_waits_for_its_own_threads_is_slower(time, share):
    random = np.random.default_rng(0)
    sides = [side(time, 0.01, lambda: random.random() < share), side(time, 0.01)]
    rounds, _ = rounds_and_latencies(sides, UntilPrecise(5))
    assert statistics.speedup(rounds) < 0.8


def test_a_steady_pair_ends_early_and_max_time_caps_a_slow_one(time):
    assert len(rounds_and_latencies([side(time, 0.01), side(time, 0.01)], UntilPrecise(5))[0]) == MOST_ROUNDS / 2
    assert len(rounds_and_latencies([side(time, 2), side(time, 2)], UntilPrecise(5))[0]) == 2


@pytest.mark.parametrize("seed", range(10))
def test_a_burst_longer_than_max_time_leaves_the_throughput_alone(time, seed):
    lone = side(time, 0.01, lambda: time.now < 0.5 + seed / 5, seed)
    rounds, latencies = rounds_and_latencies([lone], UntilStable(Settings(max_time=0.5)), lambda: time.now)
    assert statistics.throughput(rounds) == pytest.approx(100, rel=0.01)
    assert max(latencies) < 0.011


def test_waits_count_when_no_other_process_explains_them(time):
    random = np.random.default_rng(0)
    lone = side(time, 0.01, lambda: random.random() < 0.5)
    assert statistics.throughput(rounds_and_latencies([lone], UntilStable(Settings(max_time=2)), lambda: 0.01)[0]) < 60


@pytest.mark.parametrize("n_samples", [None, 500])
def test_constant_load_still_gives_a_throughput(time, n_samples):
    lone, settings = side(time, 0.01, lambda: True), Settings(max_time=1, n_samples=n_samples)
    rounds, _ = rounds_and_latencies([lone], UntilStable(settings), lambda: time.now)
    assert statistics.throughput(rounds) == pytest.approx(25, rel=0.15)
    assert len(rounds) >= n_samples if n_samples else time.now < PATIENCE + 0.5


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's scheduler statistics")
def test_a_turn_sees_a_busy_process_on_its_core():
    def work():
        end = real_time.thread_time() + 0.05
        while real_time.thread_time() < end:
            pass

    pacer = Pacer([Request(work, Call((), {}))], [1], WallTimer(None), 1, callers=1)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    rival = subprocess.Popen([sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE)
    try:
        rival.stdout.readline()
        turn = pacer.turn(0.01, lead_in=False)
    finally:
        os.sched_setaffinity(0, allowed)
        rival.kill()
        rival.communicate()
    assert 0.2 < turn.waited <= 1


def test_any_number_of_sides_take_turns_in_mirrored_order(time):
    order = []

    def named(name, cost):
        turn = side(time, cost)
        return lambda: (order.append(name), turn())[1]

    first, *others = take_rounds([named("A", 0.01), named("B", 0.02), named("C", 0.04)], UntilStable(Settings()))
    assert "".join(order[:9]) == "ABCCBAABC"
    assert [statistics.speedup(as_rounds(first, other)) for other in others] == pytest.approx([2, 4], rel=0.01)


def test_a_reference_that_starts_slowly_does_not_flatter_the_speedup(time):
    slow, usual = side(time, 0.05), side(time, 0.01)
    sides = [side(time, 0.01), lambda: slow() if time.now < 0.7 else usual()]
    rounds, _ = rounds_and_latencies(sides, UntilStable(Settings()))
    assert max(one.reference_seconds for one in rounds) < 0.011
