"""Generations and phases in every format."""

import csv
import io
import json

from report_samples import result

from pytest_alma.gate import causes
from pytest_alma.reports import exports, flat, markdown, page_data, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.reports.ranking import rankings
from pytest_alma.results import Latency, Phase


def generated(conversion, throughput, agreement, **fields):
    first, later = Latency(*[0.25] * 4), Latency(*[1 / throughput] * 4)
    return result(
        conversion,
        throughput,
        scenario="generation",
        phases={"prompt": Phase(first, 0.5), "decoding": Phase(later, throughput / 100)},
        time_to_first_token=first,
        time_per_token=later,
        token_agreement=agreement,
        kl_divergence=0.0123,
        output_error=0.2,
        **fields,
    )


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
    (test,) = page_data.build(contents)["tests"]
    assert (test["counted"], test["phases"]["rows"][1][:3]) == ("tokens", ["CLOSE", "250 ms", "0.500x"])
    record = list(csv.DictReader(io.StringIO(flat.as_csv(contents))))[1]
    assert [record[name] for name in ("time_to_first_token_p99", "decoding_speedup")] == ["0.25", "2.0"]
    assert flat.main_figures(ROWS[1])["token_agreement"] == 0.97
    assert json.loads(exports.bencher(ROWS))[ROWS[1].nodeid]["latency-prompt"] == {"value": 0.25e9}


def test_the_phase_that_slowed_is_named():
    assert causes.by_phase({"forward": (1, 1.01), "backward": (2, 3)}, 0.05) == [
        "by phase, backward went from 2.00 s to 3.00 s (+50%), against forward +1%"
    ]
