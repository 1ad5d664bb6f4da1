"""Files from before generation, training and request rates, which have fields that release 0.1.0 lacked."""

from dataclasses import replace

import pytest
from released_project import SAMPLES, entries, only_keys_of

from pytest_alma.gate.baseline.entries import Baseline, mismatches
from pytest_alma.results import results_file

pytestmark = pytest.mark.parametrize("name", ["results-with-metric.json", "baseline-with-metric.json"])


def test_every_stored_value_survives_a_round_trip(name, tmp_path):
    (tmp_path / name).write_text(results_file.dumps(results_file.read(SAMPLES / name)))
    old = entries(SAMPLES / name)
    assert old["test_net[BF16]"]["metric"]
    assert only_keys_of(old, entries(tmp_path / name)) == old


def test_an_entry_without_a_scenario_gates_inference_and_not_training(name):
    stored = results_file.read(SAMPLES / name)
    now = replace(stored[0], scenario="inference", processes=1)
    entry = Baseline(stored).nearest(now)
    assert mismatches(entry, now) == {}
    assert set(mismatches(entry, replace(now, scenario="training"))) == {"scenario"}
