"""Timing logic, on a clock that only the fake models move."""

import itertools
import math
import sys
from dataclasses import replace

import pytest
import torch
from timed_rounds import rounds_and_latencies

from pytest_alma.errors import ConversionError, Unavailable, UsageError
from pytest_alma.jobs.calls import Call
from pytest_alma.measure import stalls
from pytest_alma.measure.stability import UntilStable, unsteadiness
from pytest_alma.results import Latency, Result, statistics
from pytest_alma.results.cautions import Caution
from pytest_alma.scenarios.generation.token_chunks import TokenChunks
from pytest_alma.search import batch_search
from pytest_alma.settings import Settings
from pytest_alma.system import clock
from pytest_alma.worker.observations import Turn
from pytest_alma.worker.timing import input_cache
from pytest_alma.worker.timing.pacing import Pacer
from pytest_alma.worker.timing.timers import Request, WallTimer


def pacer(model, *, inputs=(1,), unit=1, synchronize=None):
    requests = [Request(model, Call((value,), {})) for value in inputs]
    return Pacer(requests, [4] * len(inputs), WallTimer(synchronize), unit, callers=1)


def side(time, costs, order=None, name=""):
    costs = iter(costs)

    def turn():
        cost = next(costs)
        time.spend(cost)
        if order is not None:
            order.append(name)
        return Turn(10, cost, [cost / 10] * 10)

    return turn


def test_a_turn_reports_the_time_of_its_calls_and_their_samples(time):
    paced = pacer(lambda _: time.spend(0.001))
    paced.make_calls(1)
    turn = paced.turn(0.01, lead_in=True)
    assert (turn.samples, turn.seconds) == (40, pytest.approx(0.01))
    assert turn.latencies == pytest.approx([0.001] * 10)


def test_reading_the_clock_does_not_count_against_a_brief_call(time, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: (time.spend(1e-6), time.now)[1])
    paced = pacer(lambda _: time.spend(10e-6))
    paced.make_calls(1)
    turn = paced.turn(0.01, lead_in=True)
    assert turn.samples / turn.seconds == pytest.approx(4 / 10e-6, rel=0.001)
    assert turn.latencies == pytest.approx([11e-6] * math.ceil(turn.samples / 4 / 3))


def test_queued_device_work_is_waited_for(time):
    queue = []

    def synchronize():
        time.spend(sum(queue))
        queue.clear()

    turn = pacer(lambda _: queue.append(0.5), synchronize=synchronize).turn(0.01, lead_in=False)
    assert (turn.seconds, turn.latencies) == (0.5, [0.5])


def test_a_model_that_writes_its_input_gets_a_fresh_copy_outside_the_timed_region(time, monkeypatch):
    real_clone, seen = Call.clone, []
    monkeypatch.setattr(Call, "clone", lambda call: (time.spend(100), real_clone(call))[1])

    def model(x):
        seen.append(x.add_(1).item())
        time.spend(1)

    seconds, _ = WallTimer(None).time([Request(model, Call((torch.zeros(1),), {}), writes_input=True)], passes=3)
    assert (seconds, seen) == (3, [1, 1, 1])


def test_turns_cover_whole_passes_when_shapes_differ(time):
    turn = pacer(time.spend, inputs=(1, 2, 4), unit=3).turn(0.01, lead_in=False)
    assert (turn.samples, turn.seconds) == (12, 7)


def test_every_caller_gets_a_call_whatever_the_number_of_batches(time):
    requests = [Request(time.spend, Call((1,), {}))] * 3
    assert Pacer(requests, [1] * 3, WallTimer(None), unit=1, callers=4).turn(0.01, lead_in=False).samples == 4


def test_warm_up_lasts_until_the_model_stops_getting_faster(time):
    costs = itertools.chain((0.05 * 0.8**step for step in range(15)), itertools.repeat(0.001))
    paced = pacer(lambda _: time.spend(next(costs)))
    assert paced.warm_up(least=0.01, most=5)
    assert paced.turn(0.01, lead_in=False).latencies[0] == pytest.approx(0.001)


def test_a_warm_up_that_never_settles_ends_and_says_so(time):
    paced = pacer(lambda _: time.spend(0.02 / (1 + 100 * time.now) ** 2 + 1e-4 / (1 + 50 * time.now)))
    assert not paced.warm_up(least=0.01, most=0.1)
    assert time.now < 0.3


def test_no_tracer_runs_in_the_timed_region(time):
    seen, earlier = [], sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        pacer(lambda _: seen.append(sys.gettrace())).make_calls(1)
        restored = sys.gettrace()
    finally:
        sys.settrace(earlier)
    assert seen == [None]
    assert restored is not None


def test_sides_take_turns_and_stop_once_stable(time):
    order = []
    sides = [side(time, itertools.repeat(0.01), order, "A"), side(time, itertools.repeat(0.03), order, "B")]
    rounds, _ = rounds_and_latencies(sides, UntilStable(Settings()))
    assert "".join(order[:8]) == "ABBAABBA"
    assert statistics.speedup(rounds) == pytest.approx(3)
    assert time.now < 2
    assert unsteadiness([Turn(r.samples, r.seconds, []) for r in rounds]) == []


def test_an_unsteady_figure_uses_the_budget_and_is_marked(time):
    costs = (0.01 if step // 25 % 2 == 0 else 0.03 for step in itertools.count())
    rounds, _ = rounds_and_latencies([side(time, costs)], UntilStable(Settings(max_time=3)))
    assert 3 <= time.now < 3.5
    assert unsteadiness([Turn(r.samples, r.seconds, []) for r in rounds])


def test_a_spread_too_wide_for_a_percentage_is_given_as_a_factor():
    [wild] = unsteadiness([Turn(1, seconds, []) for seconds in (1, 9, 9, 1)])
    assert wild.text == "noisy: throughput is known to within a factor of 7.53"


def test_drift_is_called_unstable():
    assert unsteadiness([Turn(1, 1, [])] * 8 + [Turn(1, 2, [])] * 8) == [
        Caution("unstable", "unstable: throughput moved by -50% during timing")
    ]


def test_n_samples_outranks_max_time(time):
    rounds, _ = rounds_and_latencies(
        [side(time, itertools.repeat(1))], UntilStable(Settings(max_time=1, n_samples=500))
    )
    assert sum(r.samples for r in rounds) >= 500


def test_a_slow_start_that_outlasted_the_warm_up_is_left_out(time):
    costs = itertools.chain([0.05] * 6, itertools.repeat(0.01))
    rounds, latencies = rounds_and_latencies([side(time, costs)], UntilStable(Settings()))
    assert statistics.throughput(rounds) == pytest.approx(1000)
    assert max(latencies) == pytest.approx(0.001)


def probe_of(throughputs, tried):
    def probe(size):
        tried.append(size)
        if size not in throughputs:
            raise ConversionError("OutOfMemoryError: CUDA out of memory")
        seconds = size / throughputs[size]
        latency = Latency(seconds, seconds, seconds, seconds)
        return Result(
            "", "EAGER", "success", device="cpu", throughput=throughputs[size], latency=latency, peak_memory=size
        )

    return probe


@pytest.mark.parametrize(
    ("limits", "best", "last"),
    [({}, 8, 32), ({"max_latency": 0.015}, 4, 8), ({"max_memory": 3}, 2, 4), ({"max_latency": 1e-9}, 1, 1)],
)
def test_the_batch_search_stops_at_a_plateau_or_a_limit(limits, best, last):
    tried = []
    throughputs = {1: 100, 2: 190, 4: 300, 8: 400, 16: 402, 32: 380, 64: 300}
    assert batch_search.search(probe_of(throughputs, tried), Settings(**limits))[0] == best
    assert max(tried) == last


def test_the_batch_search_outlasts_a_slow_spell_of_the_machine():
    tried = []
    steady = probe_of({1: 100, 2: 190, 4: 300, 8: 400, 16: 500, 32: 500, 64: 450}, tried)

    def probe(size):
        result = steady(size)
        return replace(result, throughput=result.throughput / 3) if len(tried) in (3, 4) else result

    assert batch_search.search(probe, Settings()) == (16, "sizes up to 64 were no faster")


def test_the_batch_search_starts_at_two_for_a_model_that_refuses_one_sample():
    from_two = probe_of({2: 2, 4: 1}, [])

    def probe(size):
        if size == 1:
            raise UsageError("Expected more than 1 value per channel when training")
        return from_two(size)

    assert batch_search.search(probe, Settings(), trains=True) == (2, "8 ran out of memory")
    with pytest.raises(UsageError, match="per channel"):
        batch_search.search(probe, Settings())


def test_the_batch_search_ends_at_the_largest_size_that_a_runtime_takes():
    def probe(size, most=2):
        if size > most:
            raise Unavailable(f"it takes at most {most}")
        return probe_of({1: 1, 2: 2}, [])(size)

    assert batch_search.search(probe, Settings()) == (2, "it takes at most 2")
    with pytest.raises(Unavailable):
        batch_search.search(lambda size: probe(size, most=0), Settings())


def test_the_batch_search_survives_running_out_of_memory():
    assert batch_search.search(probe_of({1: 1, 2: 2}, []), Settings()) == (2, "4 ran out of memory")
    fitting = {1: 100, 2: 100, 4: 101}

    def fits_once(size):
        result = probe_of(fitting, [])(size)
        if size == 4:
            del fitting[4]
        return result

    assert batch_search.search(fits_once, Settings()) == (1, "sizes up to 4 were no faster")


@pytest.mark.parametrize(("repeats", "is_cache"), [([0.001] + [0.5] * 11, False), ([0.001] * 11 + [0.5], True)])
def test_one_lucky_call_on_a_busy_machine_is_no_cache(time, repeats, is_cache):
    costs = (cost for repeat in repeats for cost in (0.5, repeat))
    request = Request(lambda _: time.spend(next(costs)), Call((torch.ones(4),), {}))
    assert bool(input_cache.found(request, WallTimer(None))) is is_cache


def test_a_short_budget_still_outlasts_a_plateau_of_slow_calls(time):
    costs = itertools.chain([0.04] * 24, itertools.repeat(0.001))
    paced = pacer(lambda _: time.spend(next(costs)))
    paced.warm_up(least=0.1, most=0.1, for_calls=2)
    assert max(paced.turn(0.01, lead_in=False).latencies) == pytest.approx(0.001)


@pytest.mark.parametrize("period", [20, 24, 25, 50, 500])
def test_a_regular_stall_is_found_whatever_its_period(time, period):
    calls = itertools.count(1)
    paced = pacer(lambda _: time.spend(0.001 * (1 + period / 4 * (next(calls) % period == 0))))
    paced.make_calls(1)
    turns = [paced.turn(0.01, lead_in=True) for _ in range(200)]
    assert stalls.found_in(turns).share > 0.1
    assert stalls.overall_pace(turns) == pytest.approx(0.00125, rel=0.05)


def test_chunks_leave_out_the_other_sides_time_and_keep_the_prompt_apart(time):
    handed = []
    chunks = TokenChunks(lambda progress: (handed.append(progress.steps), time.spend(100)))

    def generate():
        for seconds in (1, 0.03, 0.03, 0.03):
            time.spend(seconds)
            chunks.step()

    for _ in range(2):
        chunks.time(generate)
    done = chunks.finished()
    assert handed == [1, 3, 5, 7]
    assert (done.steps, done.seconds, done.decoding_seconds) == pytest.approx((8, 2.18, 0.18))
