"""Reports of items that served requests at a rate."""

import csv
import json

from report_samples import paired, serving

from pytest_alma.reports import exports, flat, markdown, recommendation, request_rates, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.search.ranking import rankings

SWEEP = [
    serving(paired("EAGER", 1), 5, 0.2),
    serving(paired("EAGER", 1), 20, None),
    serving(paired("ONNX_CPU", 2.02, machine_at=0.8), 5, 0.08),
    serving(paired("ONNX_CPU", 2, machine_at=1.2), 20, 0.3),
]
TO_SAVE = "To get its file and the lines that run it, add --alma-save=DIR."
SEARCHES = [
    serving(paired("EAGER", 1), 9, 0.45, searched=True, others=[(6, 0.2), (10, 0.7)]),
    serving(paired("ONNX_CPU", 2), 4, 0.49, searched=True),
]


def test_a_sweep_is_ranked_by_capacity_and_quotes_the_highest_rate_that_passed():
    (ranking,) = rankings(SWEEP)
    assert [row.label for row in ranking.rows[:2]] == ["rate5-ONNX_CPU", "rate20-ONNX_CPU"]
    assert "p99 300 ms at 20.0 requests/s" in recommendation.choice(ranking)
    assert recommendation.caveats(ranking, with_throughput=False) == [TO_SAVE]


def test_a_latency_with_queueing_is_never_scaled_to_another_machine_speed():
    (ranking,) = rankings(SWEEP)
    assert all(row.is_rescaled and row.shown.latency == row.result.latency for row in ranking.rows)


def test_a_row_that_bears_more_with_less_capacity_is_named():
    assert recommendation.caveats(rankings(SEARCHES)[0]) == [
        "EAGER has less capacity, but passed under more load: 9.00 requests/s.",
        TO_SAVE,
    ]


def test_each_conversion_gets_one_curve_from_a_sweep_or_a_search():
    def points(results):
        curves = request_rates.curves(rankings(results)[0].timed)
        return [[(point["rate"], point["p99"], point["chosen"]) for point in curve["points"]] for curve in curves]

    assert points(SWEEP) == [[(5, 0.08, False), (20, 0.3, False)], [(5, 0.2, False), (20, None, False)]]
    assert points(SEARCHES) == [[(4, 0.49, True)], [(6, 0.2, False), (9, 0.45, True), (10, 0.7, False)]]


def test_every_format_gives_the_rate():
    assert "1 thread, 5.00 requests/s)" in terminal.render(SWEEP[::2], 120)[0]
    assert terminal.render(SEARCHES, 120)[1].split()[4] == "requests/s"
    assert "| Requests/s |" in markdown.render(Contents(SEARCHES))
    records = csv.DictReader(flat.as_csv(Contents(SEARCHES)).splitlines())
    assert [(row["request_rate"], row["capacity"], row["load"]) for row in records] == [
        ("4", "25.0", "0.16"),
        ("9", "12.5", "0.72"),
    ]
    assert flat.main_figures(SEARCHES[0]).items() >= {"request_rate": 9, "capacity": 12.5, "load": 0.72}.items()
    assert not flat.main_figures(paired("EAGER", 1)).keys() & {"request_rate", "capacity", "load", "scenario"}
    for results, rates in ((SWEEP, {5, 20}), (SEARCHES, {"auto"})):
        (entries,) = json.loads(exports.bencher_v1(results)).values()
        assert {entry["parameters"]["request_rate"] for entry in entries} == rates
