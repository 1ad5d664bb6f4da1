"""Rows that ran on several ranks, in each report."""

import csv
import json

import pytest
from report_samples import on_ranks, paired

from pytest_alma.gate.baseline import entries
from pytest_alma.reports import exports, flat, html, markdown, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.results import Latency
from pytest_alma.search import references
from pytest_alma.search.ranking import rankings

RESULTS = [paired("EAGER", 1.0, threads=2, processes=1), on_ranks("DDP", 1.1, machine_at=0.5)]


@pytest.mark.parametrize(
    "render",
    [
        lambda contents: "\n".join(terminal.render(contents.results, brief=True)),
        markdown.render,
        lambda contents: json.dumps(html.page_data(contents)),
        lambda contents: exports.github_action_benchmark(contents.results),
    ],
)
def test_scaling_communication_and_memory_are_shown(render):
    text = render(Contents(RESULTS))
    assert [figure for figure in ("85% (83-87%)", "12%", "30.0 MB, 20.0 MB") if figure not in text] == []


def test_ranks_with_a_share_of_the_threads_are_ranked_with_the_eager_model_that_had_them_all():
    (ranking,) = rankings(RESULTS)
    assert [row.label for row in ranking.rows] == ["ranks2-DDP", "ranks1-EAGER"]
    text = " ".join(terminal.render(RESULTS))
    assert "ranks2-DDP (1 thread each)" in text
    assert "Best: DDP at batch size 8 with 2 ranks" in text


def test_data_files_have_the_figures():
    row = next(csv.DictReader(flat.as_csv(Contents(RESULTS)).splitlines()))
    assert (row["processes"], row["scaling_efficiency"], row["memory_per_rank"]) == ("2", "0.85", "30000000 | 20000000")
    assert flat.main_figures(RESULTS[1])["communication_share"] == 0.12
    (measures, _) = json.loads(exports.bencher(RESULTS)).values()
    assert measures["scaling-efficiency"] == {"value": 0.85, "lower_value": 0.83, "upper_value": 0.87}


def test_a_baseline_from_another_number_of_ranks_is_not_compared(tmp_path):
    entries.update(tmp_path / "baseline.json", [RESULTS[1]])
    (stored,) = entries.results_file.read(tmp_path / "baseline.json")
    assert entries.mismatches(stored, RESULTS[1]) == {}
    assert list(entries.mismatches(stored, on_ranks("DDP", 1.1, processes=4))) == ["processes"]


@pytest.mark.parametrize("batches", [1, 2])
def test_a_fast_stretch_is_taken_out_of_the_latency_whether_or_not_ranks_share_a_batch(batches):
    def taking(seconds):
        return {"latency": Latency(seconds, seconds, seconds, seconds), "threads": 2}

    steady = [paired(name, 1.0, **taking(0.08)) for name in ("EAGER", "JIT_TRACE")]
    lucky = on_ranks("SPREAD", 1.0, machine_at=2, **taking(0.04 * batches))
    *_, reference = references.references([*steady, lucky])
    assert references.at_common_speed(lucky, reference).latency.p50 == pytest.approx(0.08 * batches)
