"""The gates under arriving requests, whose own rate must not hide a slower model."""

from dataclasses import replace

import pytest
from gate_helpers import WIDE_INI, Project, measured
from report_samples import serving

from pytest_alma.gate import figures as gate_figures
from pytest_alma.gate.baseline import entries, figures, verdicts
from pytest_alma.results import Comparison, results_file

STORED = serving(measured(), 50, 0.03)


def tail(*runs, entry=STORED):
    (found,) = figures.judge(entry, runs, {"p99": 0.1}, 2)
    return found.outcome


def test_a_baseline_keeps_the_rate_and_judges_capacity_at_any_rate(tmp_path):
    entries.update(tmp_path / "baseline.json", [STORED])
    (entry,) = results_file.read(tmp_path / "baseline.json")
    assert (entry.request_rate, entry.arrivals.runs[0].load) == (50, 0.4)
    slower = [serving(measured(700), 10, 0.02)] * 4
    assert verdicts.judge(entry, slower, Comparison("baseline", 0.05), 1)[0] == "slower"
    assert tail(*slower, entry=entry) == tail(measured(), entry=entry) == "incomparable"


def test_an_overload_at_the_stored_rate_is_worse_unless_the_machine_explains_it():
    overloaded = serving(measured(380), 50, None)
    assert tail(overloaded, overloaded) == "worse"
    assert tail(replace(overloaded, machine_speed=2500.0)) == "inconclusive"
    assert tail(overloaded, STORED) == "within"


def test_a_queue_multiplies_what_a_slower_machine_adds():
    def at(rate):
        runs = [serving(measured(machine_speed=4750.0), rate, 0.04)] * 4
        return tail(*runs, entry=serving(measured(), rate, 0.03))

    assert (at(5), at(100)) == ("worse", "inconclusive")


@pytest.mark.parametrize(
    ("pairs", "outcome"),
    [
        ([(True, False)] * 2, None),
        ([(True, False)] * 3, "worse"),
        ([(False, True)] * 3, "within"),
        ([(True, True)] * 3, "incomparable"),
        ([(False, False)] * 5 + [(True, False)] * 3, None),
        ([(True, False), (False, True)] * 3, "inconclusive"),
    ],
)
def test_pairs_with_an_overload_decide_only_if_they_agree(pairs, outcome):
    found = gate_figures.from_overloads(pairs, 50, 0.1, last=False)
    assert (found and found.outcome) == outcome


MODEL = """
    import time

    def model(x):
        time.sleep({})
        return x
"""
TESTS = """
    import pytest, torch
    from shop import model

    @pytest.mark.conversions("EAGER", request_rate=20)
    def test_light(alma):
        alma(model, torch.ones(2))

    # No drop in throughput fails these two.
    @pytest.mark.conversions("EAGER", request_rate=100, max_regression=0.99, gate_on={"p99": 3}, max_time=0.4)
    def test_queue(alma):
        alma(model, torch.ones(2))

    @pytest.mark.conversions("EAGER", request_rate="auto", max_latency=0.2, max_regression=0.99, gate_on={"p99": 1})
    def test_searched(alma):
        alma(model, torch.ones(2))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gate", "selected"), [("--alma-against=HEAD", "queue"), ("--alma-baseline=b.json", "searched")]
)
def test_a_slower_commit_fails_although_it_keeps_up(pytester, run_pytest, gate, selected):
    project, items = Project(pytester.path), ["-k", f"light or {selected}"]
    project.commit({"pytest.ini": WIDE_INI, "shop.py": MODEL.format(0.001), "test_shop.py": TESTS})
    if "baseline" in gate:
        run_pytest(gate, "--alma-update-baseline", *items).assert_outcomes(passed=2)
    project.write({"shop.py": MODEL.format(0.008)})
    outcome = run_pytest(gate, *items)
    outcome.assert_outcomes(failed=2)
    light, tailed = outcome.results.values()
    assert light["verdict"] == "slower"
    assert light["latency"]
    (p99,) = (figure for figure in tailed["comparison"]["figures"] if figure["name"] == "p99")
    assert p99["outcome"] == "worse"
    if selected == "queue":
        assert p99["after"] > 0.02  # a call alone takes 8 ms
    else:
        assert "no longer keep up" in p99["reason"]
        assert tailed["request_rate"] < 125
