"""Generations and phases in every format."""

import csv
import io
import json

import pytest
from report_samples import generated, paired, serving, trained

from pytest_alma.gate import causes
from pytest_alma.reports import exports, flat, html, markdown, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.results import Latency, Phase
from pytest_alma.search.ranking import rankings

ROWS = [generated("ROUGH", 400.0, 0.7), generated("CLOSE", 200.0, 0.97)]


def test_the_agreement_decides_what_is_recommended():
    assert rankings(ROWS)[0].best.label == "CLOSE"
    assert rankings([generated("ROUGH", 400.0, 0.7, agreement_limit=0.6), ROWS[1]])[0].best.label == "ROUGH"


def test_every_format_counts_tokens_and_shows_the_phases_apart():
    contents = Contents(ROWS)
    text = " ".join(" ".join(terminal.render(ROWS)).split())
    assert "CLOSE 250ms 0.500x 5.00ms 2.00x 97.0% 0.012" in text
    assert "Not ROUGH: its token agreement is below 0.95." in text
    comment = markdown.render(contents)
    assert "| `CLOSE` | 250 ms | 0.500x | 5.00 ms | 2.00x | 97.0% | 0.012 |" in comment
    tracked = exports.github_action_benchmark(ROWS)
    for shown in (text, comment, tracked):
        assert "tokens/s" in shown
        assert "samples" not in shown.lower()
    (test,) = html.page_data(contents)["tests"]
    assert (test["counted"], test["tables"][0]["rows"][1][:3]) == ("tokens", ["CLOSE", "250 ms", "0.500x"])
    record = list(csv.DictReader(io.StringIO(flat.as_csv(contents))))[1]
    assert [record[name] for name in ("time_to_first_token_p99", "decoding_speedup")] == ["0.25", "2.0"]
    assert flat.main_figures(ROWS[1])["token_agreement"] == 0.97
    assert json.loads(exports.bencher(ROWS))[ROWS[1].nodeid]["latency-prompt"] == {"value": 0.25e9}


def test_the_parts_of_a_training_step_are_in_the_comment_the_csv_and_junit():
    step = trained("COMPILE", 2.0)
    comment = markdown.render(Contents([step]))
    assert "| `COMPILE` | 10.0 ms | 3.00x | 20.0 ms | 2.00x | 5.00 ms | 1.00x |" in comment
    assert "that part's own speed-up" in comment
    expected = {"scenario": "training", "backward_p50": 0.02, "forward_speedup": 3.0}
    (record,) = csv.DictReader(io.StringIO(flat.as_csv(Contents([step]))))
    assert {name: record[name] for name in expected} == {name: str(value) for name, value in expected.items()}
    assert flat.main_figures(step).items() >= expected.items()


@pytest.mark.parametrize("rate", [None, 5])
def test_a_phases_times_stand_in_the_ratio_of_its_speed_up(rate):
    def row(name, machine_at, seconds, speedup):
        first = Latency(*[seconds] * 4)
        made = paired(name, 1.0, machine_at, phases={"prompt": Phase(first, speedup)}, time_to_first_token=first)
        return serving(made, rate, 0.4) if rate else made

    rows = rankings([row("EAGER", 1, 745e-6, 1.0), row("A", 1, 746e-6, 0.278), row("B", 0.5, 745e-6, 2.0)])[0].rows
    shown = {row.result.conversion: row.shown for row in rows}
    times = [shown[name].phases["prompt"].latency.p50 for name in ("EAGER", "A", "B")]
    assert times == pytest.approx([745e-6, 745e-6 / 0.278, 745e-6 / 2])
    assert shown["A"].time_to_first_token.p50 == (746e-6 if rate else times[1])


def test_a_generation_under_requests_says_which_first_token_has_waited():
    comment = markdown.render(Contents([serving(ROWS[1], 5, 0.4)]))
    assert "first token after 250 ms at 5.00 requests/s" in comment
    assert "No phase includes the wait in the queue." in comment
    assert "queue" not in markdown.render(Contents(ROWS))


def test_the_phase_that_slowed_is_named():
    assert causes.by_phase({"forward": (1, 1.01), "backward": (2, 3)}, 0.05) == [
        "by phase, backward went from 2.00 s to 3.00 s (+50%), against forward +1%"
    ]
