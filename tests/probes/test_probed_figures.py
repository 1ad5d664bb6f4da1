"""A figure is one probe and a row of the table."""

import csv
import io
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from report_samples import paired

from pytest_alma import LimitExceeded
from pytest_alma.gate.baseline import entries
from pytest_alma.gate.baseline import figures as stored
from pytest_alma.gate.ref.figures import OtherFigures
from pytest_alma.gate.ref.pairs import Pair
from pytest_alma.probes import Probe
from pytest_alma.reports import exports, flat, markdown, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.results import figures, results_file, units
from pytest_alma.results.gated import GATED
from pytest_alma.settings import Settings, checked
from pytest_alma.worker.observations import BuildReport

PROBE = Probe("counting", lambda workers: [one.run(lambda side: 1e3 * len(side.runnable.timed)) for one in workers])
# It borrows a limit, since each is a setting.
ROW = figures.Figure("toy_time", "toy time", units.duration, limit="max_latency", is_probed=True, terms="fraction")


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest_alma.probes.toy_time", SimpleNamespace(PROBE=PROBE))
    monkeypatch.setitem(figures.PROBED, "toy_time", ROW)
    monkeypatch.setitem(GATED, "toy_time", ROW)


def test_it_is_measured_and_held_to_its_limit(measure):
    given = "EAGER", torch.nn.Linear(2, 2), [torch.ones(1, 2)] * 2
    assert measure(*given, isolate=False).toy_time is None
    with pytest.raises(LimitExceeded, match=r"^toy time is .*, above max_latency=1500 ") as missed:
        measure(*given, timed=True, isolate=False, max_latency=1500)
    assert missed.value.result.toy_time == 2000
    assert not hasattr(missed.value.result, "toy_tmie")


def test_it_is_stored_and_reported():
    result = paired("BF16", 2, probed={"toy_time": 0.25, "of_a_later_release": 1.0})
    assert results_file.decode(results_file.encode(result)) == result
    assert "toy time BF16 250 ms" in " ".join(" ".join(terminal.render([result])).split())
    assert "| `BF16` | 250 ms |" in markdown.render(Contents([result]))
    assert next(csv.DictReader(io.StringIO(flat.as_csv(Contents([result])))))["toy_time"] == "0.25"
    assert flat.main_figures(result)["toy_time"] == 0.25
    assert json.loads(exports.bencher([result]))[result.nodeid]["toy-time"] == {"value": 0.25}


def test_it_is_gated_against_a_baseline(tmp_path):
    before, limits = paired("BF16", 2, probed={"toy_time": 1.0}), checked({"gate_on": "toy_time=10%"})["gate_on"]
    entries.update(tmp_path / "base.json", [before])
    (entry,) = results_file.read(tmp_path / "base.json")
    found = [stored.judge(entry, [replace(before, probed={"toy_time": now})], limits, 1) for now in (1.05, 1.2)]
    assert [change.outcome for (change,) in found] == ["within", "worse"]


@pytest.mark.parametrize("noise", ["none", "high"])
@pytest.mark.parametrize(("after", "outcome"), [(1.0, "within"), (2.0, "worse")])
def test_it_is_gated_against_a_ref(monkeypatch, noise, after, outcome):
    monkeypatch.setitem(GATED, "toy_time", replace(ROW, noise=noise))
    settings, conversion = Settings(gate_on={"toy_time": 0.1}), SimpleNamespace(is_eager=False)
    item = SimpleNamespace(
        experiment=SimpleNamespace(settings=settings, conversion=conversion), result=paired("BF16", 2)
    )
    others = OtherFigures(item, None, 1)
    for count in range(1, 17):
        taken = [PROBE] if PROBE in others.probes() else []
        sides = [
            SimpleNamespace(facts=BuildReport(), found=dict.fromkeys(taken, one)) for one in (after + count / 1e3, 1)
        ]
        others.add(Pair(*sides), last=count == 16)
    assert [(one.name, one.outcome) for one in others.conclude()] == [("toy_time", outcome)]
