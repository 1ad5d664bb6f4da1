"""Serving a schedule: with one caller on a made-up clock, and with several on the real one."""

import threading
import time as real_time
from contextlib import closing
from itertools import chain, count, cycle, repeat
from statistics import fmean, median

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_alma.jobs.calls import Call
from pytest_alma.measure.arrivals import serving
from pytest_alma.results import queueing
from pytest_alma.system import clock
from pytest_alma.worker.timing.open_loop import OpenLoop
from pytest_alma.worker.timing.pacing import Phases
from pytest_alma.worker.timing.timers import Callers, Request

NOTHING = Call((), {})


def served(services, rate, calls, *, oversleeps=(0,), preparing=0.0, device=0.0):
    """On a clock that only the calls, the naps and each reading move."""
    services, oversleeps, now = iter(services), cycle(oversleeps), 0.0

    def spend(seconds):
        nonlocal now
        now += seconds
        return now

    class Prepared(Request):
        def ready(self):
            spend(preparing)
            return super().ready()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "now", lambda: spend(1e-7))
        patch.setattr(clock, "sleep", lambda seconds: spend(seconds + next(oversleeps)))
        request = Prepared(lambda: spend(next(services)), NOTHING)
        return OpenLoop([request], rate, calls, None, lambda: spend(device), Phases()).run()


@given(
    st.lists(st.floats(0.001, 0.01), min_size=2, max_size=40),
    st.floats(5, 90),
    st.lists(st.floats(0, 0.5), min_size=1, max_size=3),
    st.floats(0, 0.02),
)
def test_latency_counts_from_the_schedule_whatever_our_own_delays(services, rate, oversleeps, preparing):
    run = served(services, rate, len(services), oversleeps=[*repeat(0, 9), *oversleeps], preparing=preparing)
    arrivals = queueing.schedule(rate, len(services))
    assert run.latencies == pytest.approx(queueing.latencies(arrivals, services, 1), abs=1e-5)
    assert run.load == pytest.approx(rate * fmean(services), rel=1e-3)
    # What is left out of the latencies is accounted for.
    assert run.seconds - run.stood_still == pytest.approx(arrivals[-1] + run.latencies[-1], abs=1e-5)


def test_our_own_delays_are_said_when_they_are_large():
    def remarks(**delays):
        return [caution.text for caution in serving.doubts(served(repeat(0.002), 100, 500, **delays), None)]

    assert remarks() == remarks(oversleeps=[100e-6]) == []
    (said,) = remarks(oversleeps=[0.005])
    assert said.startswith("latency leaves out 3.")


def test_the_wait_for_the_device_is_part_of_a_call():
    assert min(served(repeat(0.001), 10, 20, device=0.004).latencies) == pytest.approx(0.005, abs=1e-5)


@pytest.mark.parametrize(("load", "calls"), [(1.05, 100_000), (3, 100_000), (1.05, 10)])
def test_a_rate_beyond_capacity_ends_soon_and_has_no_latency(load, calls):
    run = served(repeat(0.01), 100 * load, calls)
    assert run.latencies == []
    assert run.load == pytest.approx(load, rel=1e-3)
    assert run.seconds < 3


def test_a_model_that_slows_down_late_is_overloaded_although_its_mean_is_not():
    run = served(chain(repeat(0.001, 1000), repeat(0.015)), 100, 1200)
    assert (run.latencies, run.load) == ([], pytest.approx(1.5, rel=1e-3))


def test_one_long_stall_is_no_overload_and_delays_all_the_requests_behind_it():
    run = served((2 if call == 20 else 0.005 for call in count()), 100, 1000)
    assert run.calls == len(run.latencies) == 1000
    assert sum(latency > 1 for latency in run.latencies) > 150


def test_long_queues_below_capacity_are_served_to_the_end():
    assert len(served(cycle([0.01, 0.01, 0.01, 0.33]), 10, 3000).latencies) == 3000


def with_callers(model, callers, rate, calls, phases=None):
    with closing(Callers(callers, torch.device("cpu"), None)) as threads:
        return OpenLoop([Request(model, NOTHING)], rate, calls, threads, None, phases or Phases()).run()


def test_several_callers_share_one_queue():
    threads = set()

    def model():
        threads.add(threading.get_ident())
        real_time.sleep(0.05)

    run = with_callers(model, 4, 30, 20)  # half as much again as one caller could serve
    assert len(threads) == 4
    assert len(run.latencies) == 20
    assert min(run.latencies) >= 0.05
    assert median(run.latencies) < 0.15


def test_each_call_keeps_its_own_phases_when_calls_overtake_each_other():
    phases, lengths = Phases(), cycle([0.06, 0.001, 0.001])

    def model():
        phases.record(prompt=(length := next(lengths)))
        real_time.sleep(length)

    run = with_callers(model, 3, 60, 15, phases)
    assert sorted(run.phases["prompt"]) == [0.001] * 10 + [0.06] * 5
    assert all(part <= whole for part, whole in zip(run.phases["prompt"], run.services, strict=True))


def test_callers_that_hold_the_gil_do_not_pass_for_parallel_ones():
    def model():
        end = real_time.thread_time() + 0.002
        while real_time.thread_time() < end:
            pass

    assert with_callers(model, 2, 750, 150).latencies == []


def test_an_error_in_one_caller_ends_them_all():
    calls = count()
    with pytest.raises(ZeroDivisionError):
        with_callers(lambda: 1 / (next(calls) - 3), 2, 100, 100_000)
    assert next(calls) < 100
