"""The order, the ties and the recommendation, on a machine whose speed moves."""

import csv
import io
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_samples import MACHINE, REAL_FILE, at_commit, drifted, paired

from pytest_alma import display_all_results
from pytest_alma.reports import flat, outputs, terminal
from pytest_alma.reports.contents import Contents, merge
from pytest_alma.results import Interval, Latency, Round, cautions, results_file, statistics
from pytest_alma.results.cautions import Caution
from pytest_alma.search.ranking import rankings

GPU = {"device": "cuda", "machine": replace(MACHINE, gpu="Some GPU")}
AS_IN_A_BASELINE = {"rounds": None, "speedup_interval": None}

speeds = st.floats(0.2, 5)
groups = st.lists(st.tuples(st.floats(0.05, 20), speeds), min_size=1, max_size=6)


def group(rows, eager_at=None, **fields):
    found = [paired(f"C{index}", speedup, at, **fields) for index, (speedup, at) in enumerate(rows)]
    return found if eager_at is None else [*found, paired("EAGER", 1.0, eager_at, **fields)]


def ranked(results):
    (ranking,) = rankings(results)
    return ranking


def labels(rows):
    return [row.label for row in rows]


def printed(results):
    return " ".join(" ".join(terminal.render(results)).split())


def at_size(size, conversion, speedup, machine_at=1.0, **fields):
    return paired(conversion, speedup, machine_at, prefix=f"bs{size}-", batch_size=size, **fields)


@given(groups, st.none() | speeds)
def test_drift_changes_neither_the_order_nor_the_best_nor_its_ties(rows, eager_at):
    moving = ranked(group(rows, eager_at))
    steady = ranked(group([(speedup, 1.0) for speedup, _ in rows], eager_at and 1.0))
    assert labels(moving.rows) == labels(steady.rows)
    assert labels([moving.best, *moving.ties]) == labels([steady.best, *steady.ties])
    speedups = [row.result.speedup for row in moving.rows]
    assert speedups == sorted(speedups, reverse=True)


@given(groups, speeds, st.sampled_from([{}, AS_IN_A_BASELINE]))
def test_the_shown_figures_stand_in_the_ratio_of_the_speed_up(rows, eager_at, fields):
    table = ranked(group(rows, eager_at, **fields)).rows
    eager = next(row.shown for row in table if row.label == "EAGER")
    for row in table:
        assert row.shown.throughput / eager.throughput == pytest.approx(row.shown.speedup)
        assert eager.latency.p50 / row.shown.latency.p50 == pytest.approx(row.shown.speedup)


@given(st.lists(st.tuples(speeds, speeds, st.floats(1e-4, 1), st.floats(1, 50)), min_size=1, max_size=5))
def test_the_tail_is_never_shown_better_than_it_was_nor_below_the_median(rows):
    results = [
        paired(f"C{index}", speedup, at, latency=Latency(p50, p50, p50, p50 * tail))
        for index, (speedup, at, p50, tail) in enumerate(rows)
    ]
    for row in ranked(results).rows:
        assert row.shown.latency.p99 >= max(row.result.latency.p99, row.shown.latency.p50)


@given(groups, st.randoms(use_true_random=False))
def test_the_report_does_not_depend_on_the_order_of_arrival(rows, dice):
    results = group(rows, 1.0) + group(rows, 1.0, prefix="gpu-", **GPU)
    assert terminal.render(dice.sample(results, len(results))) == terminal.render(results)


@given(groups, st.sampled_from([None, "success", "failed"]), st.floats(0, 3))
def test_a_recommended_row_that_is_slower_than_eager_always_says_so(rows, eager, margin):
    results = group(rows, margin=margin) + ([paired("EAGER", 1.0, status=eager)] if eager else [])
    assert ("slower than eager" in printed(results)) == (ranked(results).best.result.speedup < 1)


@pytest.mark.parametrize("speedup", [0.5, 1.02])
def test_the_original_is_kept_when_nothing_is_faster_unless_it_missed_a_limit(speedup):
    conversion = paired("A", speedup)
    assert "Best: keep the original. The best conversion is A" in printed([conversion])
    beside = printed([conversion, paired("EAGER", 1.0)])
    assert "Best: EAGER" in beside
    assert "Keep the original" in beside
    assert "Best: A" in printed([conversion, paired("EAGER", 1.0, status="failed")])


def test_a_tie_goes_to_the_lossless_conversion():
    rounded, exact = paired("INT8", 2.02, output_error=0.01), paired("FP32", 2.0, output_error=1e-6)
    shown = printed([rounded, exact, paired("EAGER", 1.0)])
    assert "Best: FP32" in shown
    assert "Not INT8: it changes the outputs, and is not clearly faster." in shown
    assert "Best: INT8" in printed([paired("INT8", 2.5, output_error=0.01), exact])


def test_the_table_is_at_one_machine_speed_and_gives_what_was_measured_where_that_is_far_off():
    shown = printed(drifted())
    assert "1 FAST 150 1.50x +-1% 53.3ms 117ms" in shown
    assert "2 FAIR 120 1.20x +-1% 66.7ms 73.3ms" in shown
    assert "3 EAGER 100 1.00x 80.0ms 88.0ms" in shown
    assert "FAST: as measured: 75.0 samples/s, p50 107 ms, p99 117 ms" in shown
    assert "FAIR:" not in shown
    assert "shown at one machine speed" in shown
    assert "Best: FAST at batch size 8: 150 samples/s, 1.50x eager, p99 117 ms, error 0 As measured: 75.0" in shown


def test_markdown_and_the_scripts_table_agree_with_the_terminal():
    comment = outputs.FORMATS["md"](Contents(drifted()))
    assert "| 1 | `FAST` | 150 | 1.50x (1.49-1.52) | 53.3 ms | 117 ms |" in comment
    assert "shown at one machine speed" in comment.partition("<details")[0]
    lines = []
    display_all_results({r.conversion: json.loads(results_file.encode(r)) for r in drifted()}, lines.append)
    assert lines == terminal.render(drifted())


def test_data_files_and_the_gates_table_stay_as_measured():
    results = drifted(verdict="new")
    written = {name: render(Contents(results)) for name, render in outputs.FORMATS.items()}
    assert json.loads(written["json"])["results"][0]["throughput"] == 75
    assert next(csv.DictReader(io.StringIO(written["csv"])))["throughput"] == "75.0"
    assert json.loads(written["bencher"])[results[0].nodeid]["throughput"]["value"] == 75
    assert flat.main_figures(results[0])["throughput"] == 75
    assert ["FAST", "-", "75.0"] in [line.split()[:3] for line in terminal.render_comparison(results)]


def test_csv_is_in_the_tables_order_and_ranks_each_commit_apart():
    results = [*at_commit(1, *reversed(drifted())), *at_commit(2, paired("FAIR", 0.8, 2.0), paired("EAGER", 1.0, 0.5))]
    records = list(csv.DictReader(io.StringIO(outputs.FORMATS["csv"](merge(results)))))
    assert [record["rank"] + record["conversion"] for record in records] == [
        "1FAST",
        "2FAIR",
        "3EAGER",
        "1EAGER",
        "2FAIR",
    ]
    assert [float(record["ranked_throughput"]) for record in records] == pytest.approx([150, 120, 100, 125, 100])
    assert [float(record["throughput"]) for record in records] == pytest.approx([75, 120, 130, 50, 160])


@pytest.mark.parametrize(("stall", "said"), [(20, True), (2, False)])
def test_a_best_row_whose_stalls_make_it_slower_than_eager_says_so(stall, said):
    rounds = (*[Round(100, 0.5, 100, 1)] * 9, Round(100, stall, 100, 1))
    stalling = paired("A", statistics.speedup(rounds), rounds=rounds)
    shown = printed([replace(stalling, throughput=statistics.throughput(rounds)), paired("EAGER", 1.0)])
    assert ("Not A: it is slower than eager once its slowest calls are counted." in shown) == said
    assert ("Best: EAGER" in shown) == said


def test_cautions_are_told_apart_by_their_kind_and_not_by_their_words():
    found = [
        Caution(cautions.DISTURBED, "unstable neighbours took the CPU"),
        Caution(cautions.NOISY, "few rounds"),
        Caution(cautions.QUESTIONABLE, "the inputs hold denormals"),
        Caution(cautions.NOTE, "noisy layers were folded"),
    ]
    table, _, advice = printed([paired("A", 2.0, cautions=found)]).partition("Recommendation")
    assert "A: noisy: unstable neighbours took the CPU; few rounds; the inputs hold denormals; noisy layers" in table
    assert "Note: the inputs hold denormals" in advice
    assert "folded" not in advice
    assert "~" not in printed([paired("A", 2.0, cautions=found[2:])])


def test_a_row_alone_is_shown_as_measured():
    (row,) = ranked([replace(paired("A", 2.0), throughput=170.0)]).rows
    assert row.shown == row.result
    assert "machine speed" not in printed([row.result])


def test_eagers_own_turns_set_the_level_and_a_conversions_stalls_do_not():
    stalling = replace(paired("A", 2.0), throughput=120.0)
    assert [row.throughput for row in ranked([stalling, paired("EAGER", 1.0)]).rows] == [200, 100]
    assert "As measured: 120 samples/s" in printed([stalling, paired("EAGER", 1.0)])


def test_a_burst_that_missed_the_median_call_does_not_flatter_it():
    calm = paired("A", 2.0)
    hit = paired("A", 2.0, 0.5, latency=calm.latency)
    assert ranked([hit, paired("B", 1.5), paired("EAGER", 1.0)]).best.shown.latency.p50 == calm.latency.p50


def test_a_latency_that_differs_on_a_steady_machine_is_kept():
    pipelined = paired("A", 2.0, latency=Latency(0.5, 0.5, 0.5, 0.5))
    assert ranked([pipelined, paired("B", 1.5), paired("EAGER", 1.0)]).best.shown.latency.p50 == 0.5


def test_a_row_that_missed_a_limit_gives_the_figure_that_was_judged():
    missed = paired("A", 2.0, 0.96, status="failed", reason="throughput is 192 samples/s, below min_throughput=195")
    shown = printed([missed, paired("B", 1.5), paired("EAGER", 1.0)])
    assert "1 A !200" in shown
    assert "A: as measured: 192 samples/s" in shown
    assert "Limits judge the figures as measured." in shown


def test_memory_is_relative_to_the_eager_row_that_is_shown():
    own = paired("A", 2.0, peak_memory=236_000_000, eager_peak_memory=90_000_000)
    assert "236 MB (2.36x eager)" in printed([own, paired("EAGER", 1.0, peak_memory=100_000_000)])
    twin = paired("B", 1.5, peak_memory=236_000_000, eager_peak_memory=110_000_000)
    assert printed([own, twin]).count("236 MB (2.36x eager)") == 2


def test_an_interval_too_wide_for_a_percentage_is_given_by_its_bounds():
    shown = printed([paired("A", 2.0, speedup_interval=Interval(0.3, 13.4))])
    assert "2.00x +-? " in shown
    assert "speed-up between 0.300x and 13.4x" in shown
    assert "%" not in shown
    assert "2.00x eager (between 0.300x and 13.4x)" in shown


@pytest.mark.parametrize(
    ("speedup", "margin", "tied"),
    [(1.96, 0.0001, True), (1.82, 0.01, False), (1.82, 0.04, True), (1.5, 0.04, False), (0.7, 2, False)],
)
def test_a_tie_allows_for_the_intervals_and_the_bias_of_a_process(speedup, margin, tied):
    assert bool(ranked([paired("A", 2.0, 0.5, margin=margin), paired("B", speedup, margin=margin)]).ties) == tied


@pytest.mark.parametrize(
    ("speedup", "words"),
    [
        (0.8, "0.800x eager (slower than eager),"),
        (0.99, "0.990x eager (slower than eager, but within the noise),"),
        (1.02, "1.02x eager (tied with eager),"),
        (1.1, "1.10x eager,"),
    ],
)
@pytest.mark.parametrize("others", [[], [paired("EAGER", 1.0, status="failed")]], ids=["no eager", "eager failed"])
def test_the_recommendation_says_how_it_stands_to_eager(speedup, words, others):
    results = [paired("A", speedup), *others]
    assert words in printed(results)
    assert words in outputs.FORMATS["md"](Contents(results)).partition("<details")[0]


def test_a_cpu_only_row_in_a_gpu_test_is_ranked_by_throughput_and_named_as_such():
    on_cpu, on_gpu = paired("ONNX_CPU", 3.0), paired("EAGER", 1.0, eager=1000.0, **GPU)
    assert labels(ranked([on_cpu, on_gpu]).rows) == ["EAGER", "ONNX_CPU (cpu)"]
    for rival in (replace(on_gpu, status="failed"), paired("INT4", 1.5, eager=1000.0, output_error=0.3, **GPU)):
        assert "on cpu: 300 samples/s, 3.00x eager (slower than eager on cuda)" in printed([on_cpu, rival])


@pytest.mark.parametrize(
    "fields", [{"batch_size": 1}, {"inputs": ("f32[9]",)}, {"callers": 2}, {"threads": 2}, {"device": "cuda"}]
)
def test_speed_ups_over_different_eager_models_are_not_compared(fields):
    results = [paired("A", 3.0, **fields), paired("B", 1.2, eager=1000.0)]
    assert [row.throughput for row in ranked(results).rows] == [1200, 300]


@pytest.mark.parametrize(("one", "other"), [("cuda:0", "cuda:1"), ("xla", "cpu")])
def test_like_gpus_share_an_eager_model_and_so_do_xla_and_the_cpu(one, other):
    assert ranked([paired("A", 1.5, 0.5, device=one), paired("B", 1.2, device=other)]).best.result.conversion == "A"


@pytest.mark.parametrize(("eager_at", "machine_speed", "tied"), [(1.0, 1.0, False), (0.7, 1.0, True), (1.0, 0.7, True)])
def test_across_batch_sizes_a_gap_that_the_machine_may_have_caused_is_a_tie(eager_at, machine_speed, tied):
    large = [at_size(64, name, speedup, eager=120.0, machine_speed=1.0) for name, speedup in [("A", 2), ("EAGER", 1)]]
    small = [at_size(8, name, speedup, machine_speed=machine_speed) for name, speedup in [("A", 2), ("B", 0.5)]]
    ranking = ranked([*large, *small, at_size(8, "EAGER", 1.0, eager_at, machine_speed=machine_speed)])
    assert labels(ranking.rows)[:2] == ["bs64-A", "bs8-A"]
    assert labels(ranking.ties) == (["bs8-A"] if tied else [])


@pytest.mark.parametrize(("eager", "tied"), [(112.0, True), (125.0, False)])
def test_rows_that_are_alone_in_their_groups_need_a_wider_gap(eager, tied):
    assert bool(ranked([at_size(8, "EAGER", 1.0), at_size(64, "EAGER", 1.0, eager=eager)]).ties) == tied


def test_a_baseline_is_ranked_by_its_speed_ups_without_rounds_or_intervals():
    ranking = ranked(drifted(**AS_IN_A_BASELINE))
    assert (labels(ranking.rows), ranking.ties) == (["FAST", "FAIR", "EAGER"], ())


def test_rows_without_a_speed_up_are_ranked_as_measured():
    assert labels(ranked([replace(row, speedup=None) for row in drifted()]).rows) == ["EAGER", "FAIR", "FAST"]


@pytest.mark.parametrize("name", ["results-v1.json", "baseline-v1.json"])
def test_released_files_are_ranked_by_speed_up(name):
    for ranking in rankings(results_file.read(REAL_FILE.with_name(name))):
        for size in {row.result.batch_size for row in ranking.timed}:
            speedups = [row.result.speedup for row in ranking.timed if row.result.batch_size == size]
            assert speedups == sorted(speedups, reverse=True)


def test_merged_files_pool_like_hardware_and_keep_other_hardware_apart():
    shard = replace(MACHINE, host="another runner")
    fast = {"machine": replace(MACHINE, host="big", cpu="Fast CPU"), "eager": 1000.0, "machine_speed": 20.0}
    results = [paired("A", 1.5, 0.6, machine=shard), paired("B", 1.2), paired("EAGER", 1.0, machine_speed=1.0)]
    results += [paired("A", 1.1, **fast), paired("EAGER", 1.0, **fast)]
    ranking = ranked(merge(results).results)
    assert [row.throughput for row in ranking.rows] == pytest.approx([1100, 1000, 150, 120, 100])
    assert ranking.ties == ()
