"""Requests that arrive on their own, with real workers. The models sleep, so that other load hardly slows them."""

import time
from dataclasses import replace

import pytest
import torch
import zoo

from pytest_alma import LimitExceeded
from pytest_alma.conversions.selectors import parse
from pytest_alma.errors import UsageError
from pytest_alma.results import cautions, figures
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.session.experiment import Experiment
from pytest_alma.settings import Settings, checked, from_text

X = [torch.ones(4, 2)]


def ten_ms(x):
    time.sleep(0.01)
    return x


def test_one_run_of_pytest_with_a_sweep_a_flag_and_an_overload(pytester, run_pytest):
    pytester.makepyfile(
        """
        import time, pytest, torch

        def ten_ms(x):
            time.sleep(0.01)
            return x

        @pytest.mark.conversions("EAGER", request_rate=[50, 1e9], max_time=1, max_latency=1000, threads=1)
        def test_swept(alma):
            alma(ten_ms, torch.ones(4, 2))

        def test_flag(alma):
            alma.run(ten_ms, [torch.ones(4, 2)], callers=2, threads=1)
        """
    )
    outcome = run_pytest("--alma-request-rate=40.5", "--alma-device=cpu")
    outcome.assert_outcomes(passed=2, failed=1)
    served, overloaded, flagged = outcome.results.values()
    assert list(outcome.results)[:2] == ["test_swept[rate50-EAGER]", "test_swept[rate1e+09-EAGER]"]
    assert [entry["request_rate"] for entry in (served, overloaded, flagged)] == [50, 1e9, 40.5]
    # The capacity, where the requests that were served would give 200.
    assert 260 < served["throughput"] < 400
    assert served["arrivals"]["capacity"] == pytest.approx(served["throughput"] / 4)
    assert served["latency"]["p90"] > 1.5 * served["arrivals"]["time_per_call"]["p50"]
    assert (overloaded["status"], overloaded["latency"]) == ("failed", None)
    assert "beyond the capacity of about" in overloaded["reason"]
    assert overloaded["total_elapsed_time"] < 30
    outcome.stdout.fnmatch_lines(["*50 calls are too few for a 99th percentile*"])


@pytest.mark.slow
def test_the_search_does_not_trust_a_run_that_is_too_short_for_a_queue(measure):
    result = measure("EAGER", ten_ms, X, timed=True, request_rate="auto", max_latency=0.075, max_time=0.3)
    # Theory allows a load of 0.7, and twenty calls would pass at any load.
    assert 0.2 < figures.load(result) < 0.8
    assert result.latency.p99 <= 0.075
    assert len(result.arrivals.runs) >= 3
    assert any(note.startswith("chose") for note in result.notes)


@pytest.mark.slow
def test_a_short_run_does_not_pass_a_limit_that_a_long_one_would_miss(measure):
    def tenth_of_a_second(x):
        time.sleep(0.1)
        return x

    # At 80% load, theory gives a p99 of 11 calls, and a run of ten cannot show that.
    with pytest.raises(LimitExceeded, match=r"would reach about .* above max_memory") as raised:
        measure("EAGER", tenth_of_a_second, X, timed=True, request_rate=8, max_latency=0.9, warmup=0, max_memory=1)
    assert raised.value.result.latency.p99 < 0.9 < raised.value.result.arrivals.expected["p99"]


def test_a_limit_below_the_time_of_one_call_fails_after_one_rate(measure):
    with pytest.raises(LimitExceeded, match="above max_latency") as raised:
        measure("EAGER", ten_ms, X, timed=True, request_rate="auto", max_latency=0.005)
    assert len(raised.value.result.arrivals.runs) == 1
    assert any("a call alone takes" in note for note in raised.value.result.notes)


def test_n_samples_gives_enough_calls_for_a_p99(measure):
    result = measure("EAGER", torch.nn.Identity(), X, timed=True, request_rate=1000, n_samples=2000)
    assert result.arrivals.runs[0].calls == 500
    assert not cautions.of_kind(result.cautions, cautions.QUESTIONABLE)


@pytest.mark.slow
def test_the_first_token_waits_in_the_queue_too(measure):
    def generate(**settings):
        prompts = Prompts(None, [[5, 6, 7]], 16)
        return measure("EAGER", zoo.llama(), prompts, timed=True, scenario="generation", max_time=0.4, **settings)

    result = generate(request_rate="auto", max_time_to_first_token=5)
    alone = result.phases["prompt"].latency
    assert result.arrivals.capacity == pytest.approx(result.throughput / 16)
    assert result.time_to_first_token.mean > 2 * alone.p50
    assert result.latency.mean == pytest.approx(
        result.time_to_first_token.mean + 15 * result.time_per_token.mean, rel=0.1
    )
    with pytest.raises(LimitExceeded, match="beyond the capacity") as raised:
        generate(request_rate=1e6, max_time_to_first_token=5)
    assert raised.value.result.time_to_first_token is None


def test_what_cannot_work_is_refused_with_the_fix(measure, pool):
    with pytest.raises(UsageError, match="Set that limit too"):
        measure("EAGER", ten_ms, X, timed=True, request_rate="auto")
    with pytest.raises(UsageError, match="more than timeout leaves"):
        measure("EAGER", ten_ms, X, timed=True, request_rate=0.001)
    training = replace(Experiment(parse("EAGER"), Settings(request_rate=5), ten_ms, X), scenario="training")
    with pytest.raises(UsageError, match="training steps do not arrive"), training.packed(pool):
        pass
    for wrong in (0, -1, True, "fast", float("inf"), float("nan")):
        with pytest.raises(UsageError, match="auto or a number of calls per second"):
            checked({"request_rate": wrong})
    assert [from_text("request_rate", text) for text in ("Auto", "2.5")] == ["auto", 2.5]


@pytest.mark.gpu
def test_a_request_on_a_gpu_lasts_until_its_kernels_have_run(measure):
    def square(x):
        return x @ x

    x = [torch.randn(4096, 4096)]
    alone = measure("EAGER", square, x, timed=True, device="cuda").latency.p50
    result = measure("EAGER", square, x, timed=True, device="cuda", request_rate=0.6 / alone, max_time=2)
    assert result.latency.quantiles[0] > 0.7 * alone
    assert 1.3 < result.latency.mean / alone < 3.5  # 1.75 in theory
    with pytest.raises(LimitExceeded, match="beyond the capacity"):
        measure("EAGER", square, x, timed=True, device="cuda", request_rate=2 / alone)
