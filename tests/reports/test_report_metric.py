"""The user's metric in each format, and what it decides."""

import csv
import io
import json

import pytest
from report_samples import cautioned, classifier, paired, result, scored

from pytest_alma.reports import columns, flat, outputs, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.results import figures
from pytest_alma.search import fitness
from pytest_alma.search.ranking import best_trade_offs, rankings


def printed(results, **options):
    return " ".join(" ".join(terminal.render(results, brief=True, **options)).split())


def written(name, results):
    return outputs.FORMATS[name](Contents(results))


def test_a_limit_on_the_metric_decides_and_the_error_budget_does_not():
    shown = printed(classifier())
    assert "Best: OPENVINO_INT8 at batch size 8: 260 samples/s, 2.60x eager" in shown
    assert "metric 0.9065 (-0.0035), error 0.2 in output.logits" in shown
    assert "Not ONNX_INT8: its metric is below 0.9." in shown


def test_without_a_limit_both_the_error_budget_and_a_hundredth_of_the_metric_decide():
    shown = printed(classifier(limit=None))
    assert "Not ONNX_INT8: it loses over 1% of eager's metric." in shown
    assert "Best: ONNX_CPU" in shown
    assert "Not OPENVINO_INT8: its error in output.logits is above 0.05." in shown


@pytest.mark.parametrize(
    ("reference", "within", "beyond"), [(0.9, 0.891, 0.8909), (-20, -20.2, -20.21), (0, -1e-9, -1e-3)]
)
def test_the_default_loss_is_a_share_of_the_references_size(reference, within, beyond):
    good, bad = (result(metric=one, reference_metric=reference, output_error=0) for one in (within, beyond))
    assert (fitness.objection(good), fitness.objection(bad).remedy) == (None, "max_metric_drop")


@pytest.mark.parametrize(
    ("fields", "best"),
    [
        ({"metric": 0.9}, "X"),
        ({"metric": 0.9, "output_error": None}, "X"),
        ({"metric": 0.9, "fell_back": True}, "EAGER"),
        ({"metric": 0.9, "status": "failed"}, "EAGER"),
        ({"metric": 0.8999}, "EAGER"),
        ({"metric": None}, "EAGER"),
    ],
)
def test_what_qualifies_under_a_limit(fields, best):
    (ranking,) = rankings([scored("EAGER", 1.0, 0.91), paired("X", 2.0, metric_limit=0.9, **fields)])
    assert ranking.best.label == best


def test_a_row_that_missed_the_limit_shows_what_it_would_have_gained_within_80_columns():
    lines = terminal.render(classifier(), brief=True)
    assert lines[1].split()[-3:] == ["error", "metric", "change"]
    assert " ".join(lines[2].split()) == "1 ONNX_INT8 !300 3.00x +-1% 26.7ms 29.3ms 0.04 0.8500 -0.0600"
    assert lines[3].split()[1:3] == ["OPENVINO_INT8", "260"]
    assert max(map(len, lines)) <= 80
    assert "error convert metric change" in printed(classifier(), width=100)


def test_a_miss_that_was_not_timed_shows_its_figures_too():
    missed = result("X", None, status="failed", reason="too low", metric=0.5, reference_metric=0.91, metric_limit=0.9)
    assert "X 0 1.50s 0.5000 -0.4100 Failed: X: too low" in printed([missed])


@pytest.mark.parametrize(
    ("metric", "reference", "text"),
    [
        (90.6, 91.06, "90.60 (-0.46)"),
        (0.91, 0.91, "0.9100 (unchanged)"),
        (-31.5, -30.0, "-31.50 (-1.50)"),
        (0.25, 0.0, "0.2500 (+0.2500)"),
        (0.0, 0.0, "0.000 (unchanged)"),
        (2e-9, 3e-9, "2e-09 (-1e-09)"),
        (0.5, None, "0.5000"),
    ],
)
def test_the_change_is_in_the_metrics_own_units(metric, reference, text):
    assert columns.metric_text(result("X", metric=metric, reference_metric=reference)) == text


def test_the_best_trade_offs_in_the_metric_leave_out_what_failed():
    (ranking,) = rankings(classifier())
    assert [row.label for row in best_trade_offs(ranking, figures.METRIC)] == ["OPENVINO_INT8", "ONNX_CPU"]


def test_markdown_has_the_metric_and_does_not_fold_away_a_doubt_about_the_best():
    text = written("md", [*classifier(), scored("TUNED", 2.9, 0.901, **cautioned(optimistic="it chose the layers"))])
    assert (
        "| `ONNX_INT8` (failed) | 300 | 3.00x (2.97-3.03) | 26.7 ms | 29.3 ms | 0.04 | 1.50 s | 0.8500 (-0.0600) |"
        in text
    )
    assert "metric 0.9010 (-0.0090), error 0; it chose the layers" in text.partition("<details")[0]
    assert "Metric" not in written("md", [result()])


def test_csv_and_junit_gain_the_metric_at_the_end():
    values = {"metric": 0.9065, "reference_metric": 0.91, "metric_change": -0.0035, "metric_limit": 0.9}
    row = list(csv.DictReader(io.StringIO(written("csv", classifier()))))[1]
    assert list(row)[list(row).index("ranked_throughput") + 1 :][:4] == list(values)
    assert {name: float(row[name]) for name in values} == pytest.approx(values)
    assert row["worst_output"] == "output.logits"
    assert dict(list(flat.main_figures(classifier()[2]).items())[-4:]) == pytest.approx(values)
    assert not set(values) & set(flat.main_figures(result()))


def test_the_tracking_formats_have_the_metric():
    results = classifier()[2:3]
    (measures,) = json.loads(written("bencher", results)).values()
    ((entry,),) = json.loads(written("bencher-v1", results)).values()
    for found in (measures, entry["measures"]):
        assert (found["metric"]["value"], found["metric-change"]["value"]) == pytest.approx((0.9065, -0.0035))
    assert "metric 0.9065 (-0.0035)" in json.loads(written("github-action-benchmark", results))[0]["extra"]
