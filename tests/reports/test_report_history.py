import json
import math
import random
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_samples import MACHINE, REAL_FILE, at_commit, cautioned, result

from pytest_alma import cli
from pytest_alma.gate import trends
from pytest_alma.gate.trends import Step, steps
from pytest_alma.reports import terminal
from pytest_alma.reports.contents import merge
from pytest_alma.results import Interval, Round, Source, results_file


def test_shards_of_one_commit_become_one_report():
    gpu = replace(MACHINE, gpu="Some GPU")
    skipped, measured = result("CUDA", None, status="skipped"), result("CUDA", device="cuda", machine=gpu)
    on_both = [result(), result(device="cuda", machine=gpu)]
    contents = merge([measured, skipped, *on_both])
    assert contents.results == [measured, *on_both]
    assert not contents.trends


def test_the_later_of_two_measurements_is_kept_with_a_notice():
    later = result(throughput=90.0, source=Source("2026-01-01T00:30:00Z", "a" * 40))
    earlier = result(source=Source("2026-01-01T02:00:00+02:00", "a" * 40))
    contents = merge([later, earlier])
    assert contents.results == [later]
    assert "1 result" in contents.notices[0]


def test_commits_become_a_trend_in_the_order_of_time():
    history = [at_commit(n, result(throughput=speed))[0] for n, speed in enumerate([100.0, 101.0, 99.0, 70.0, 71.0])]
    contents = merge(history[::-1] + at_commit(0, result("REMOVED")))
    (trend,) = contents.trends
    assert list(trend.points) == history
    assert trend.steps == (Step(3, pytest.approx(-0.3, abs=0.01)),)
    assert contents.results == history[-1:]


@pytest.mark.parametrize(
    "change", [{"machine": replace(MACHINE, cpu="Other")}, {"inputs": ("f32[2]",)}, {"threads": 4}]
)
def test_other_hardware_or_inputs_make_no_step(change):
    assert not merge(at_commit(0, result()) + at_commit(1, result(throughput=50.0, **change))).trends


def test_a_baseline_with_entries_from_several_commits_is_reported_whole():
    assert len(merge(at_commit(0, result()) + at_commit(1, result("EXPORT"))).results) == 2


@given(st.integers(1, 30), st.integers(1, 30), st.floats(0.1, 0.8) | st.floats(1.25, 10), st.floats(1e-3, 1e9))
def test_a_clean_step_is_found_where_it_is(before, after, factor, level):
    assert steps([level] * before + [level * factor] * after) == (Step(before, pytest.approx(factor - 1)),)


def test_one_bad_run_is_no_step_but_a_drop_and_its_repair_are_two():
    assert steps([100, 101, 99, 50, 100, 101, 99]) == ()
    assert [step.index for step in steps([100] * 8 + [70] * 5 + [100] * 8)] == [8, 13]


@pytest.mark.parametrize("noise", [0.01, 0.05])
def test_noise_is_rarely_a_step_and_a_step_is_found_in_noise(noise):
    draw = random.Random(0).lognormvariate
    series = [[draw(0, noise) for _ in range(30)] for _ in range(200)]
    assert sum(bool(steps(values)) for values in series) <= 10
    dropped = [values[:15] + [value * 0.75 for value in values[15:]] for values in series]
    assert sum(any(abs(step.index - 15) <= 1 for step in steps(values)) for values in dropped) >= 190


@pytest.mark.parametrize("speeds", [[100, 110, 60], [100, 130, 25], [100, 130, 90, 120, 25]])
def test_a_few_uneven_runs_hide_no_large_drop(speeds):
    assert [(step.index, step.change < -0.39) for step in steps(speeds)] == [(len(speeds) - 1, True)]


@pytest.mark.parametrize("length", [3, 5, 8])
def test_noise_in_a_short_series_is_seldom_a_step(length):
    draw = random.Random(0).lognormvariate
    assert sum(bool(steps([draw(0, 0.04) for _ in range(length)])) for _ in range(400)) <= 20


def trend_of(*results):
    (trend,) = merge(at_commit(number, each)[0] for number, each in enumerate(results)).trends
    return trend


def within(reach, throughput):
    """As a run reports it, with a caution if the interval is wide."""
    fields = {"rounds": (Round(1, 1),) * 8, **(cautioned(noisy="noisy") if reach > 0.05 else {})}
    interval = Interval(throughput / (1 + reach), throughput * (1 + reach))
    return result(throughput=throughput, throughput_interval=interval, **fields)


@pytest.mark.parametrize("reach", [0.01, 0.06])
@pytest.mark.parametrize("speeds", [[100, 61, 37], [100, 72, 52, 37], [100, 101, 72, 52, 37, 38]])
def test_a_drop_over_several_commits_is_marked_in_full(speeds, reach):
    found = trend_of(*(within(reach, speed) for speed in speeds)).steps
    assert math.prod(1 + step.change for step in found) == pytest.approx(0.37, abs=0.01)


@pytest.mark.parametrize(
    "doubtful",
    [
        result(throughput=23.75, **cautioned(disturbed="other processes used 1.9 of the 2 CPUs")),
        result(throughput=23.75, **cautioned(unstable="unstable: throughput moved by +80% during timing")),
        result(throughput=23.75, **cautioned(noisy="noisy: only 2 rounds fit into max_time")),
        result(throughput=23.75, throughput_interval=None),
        within(0.5, 23.75),
    ],
)
def test_a_doubtful_run_makes_no_step_and_hides_none(doubtful):
    trend = trend_of(doubtful, result(), result(), doubtful)
    assert (trend.steps, trend.doubtful) == ((), (0, 3))
    assert "2 runs too noisy to count" in " ".join(terminal.render_trends([trend], 200))
    assert trend_of(doubtful, doubtful).steps == ()
    assert trend_of(result(), doubtful, result(throughput=37.0)).steps == (Step(2, pytest.approx(-0.63)),)


def test_each_run_is_weighed_by_its_own_interval():
    steady = [within(0.01, 100)] * 5
    assert trend_of(*steady, within(0.2, 75)).steps == ()
    assert trend_of(*steady, within(0.01, 75)).steps == (Step(5, pytest.approx(-0.25)),)


def busy(throughput):
    return result(throughput=throughput, **cautioned(disturbed="busy"))


@pytest.mark.parametrize(
    ("runs", "headline", "explanation"),
    [
        ([100, 110, 60], "throughput fell by 40% from 02020202; 1 passed", ""),
        ([100, 50, 25], "throughput fell by 75% from 01010101; 1 passed", ""),
        ([100, 100, 50, 50, 100, 100], "1 passed", ""),
        ([100, 30, 100], "1 passed", "One odd run between two ordinary ones"),
        ([100, 100, busy(30)], "an unconfirmed drop of 70%; 1 passed", "70% below those before it, but noise may"),
        ([100, 100, within(0.2, 75)], "an unconfirmed drop of 25%; 1 passed", "within the noise of these runs"),
        ([busy(100), busy(100)], "no run was quiet enough to judge the trend; 1 passed", "No run was quiet enough"),
        ([busy(100), 100], "too few runs were quiet enough to judge the trend; 1 passed", "Only one run"),
        ([100, result(throughput=50.0, status="failed")], "1 failed; throughput fell by 50% from 01010101", ""),
    ],
)
def test_the_headline_leads_with_a_drop_or_with_why_none_is_marked(runs, headline, explanation):
    results = [result(throughput=float(run)) if isinstance(run, int) else run for run in runs]
    contents = merge(at_commit(number, each)[0] for number, each in enumerate(results))
    assert contents.headline == headline
    assert contents.is_red == ("fell" in headline)
    said = trends.explanation(contents.trends[0])
    assert explanation in said if explanation else not said


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, speed in enumerate([100.0, 50.0]):
        (tmp_path / f"{number}.json").write_text(results_file.dumps(at_commit(number, result(throughput=speed))))
    return ["0.json", "1.json"]


def test_the_command_prints_trends_and_the_last_table(files, capsys):
    assert cli.main(["report", *files]) == 0
    printed = capsys.readouterr().out
    assert "steps: -50.0% from 01010101" in printed
    assert "Best: EAGER at batch size 8: 50.0 samples/s" in printed


def test_a_merged_file_keeps_the_history(files, tmp_path):
    assert cli.main(["report", *files, "--output=all.json"]) == 0
    assert cli.main(["report", "all.json", "--output=out/r.md"]) == 0
    assert "| `01010101` | -50.0% |" in (tmp_path / "out/r.md").read_text()


def test_the_command_never_overwrites_its_input(files, tmp_path, capsys):
    assert cli.main(["report", *files, "--output=1.json"]) == 2
    assert "it is also an input" in capsys.readouterr().err
    assert len(json.loads((tmp_path / "1.json").read_text())["results"]) == 1


def test_the_command_imports_neither_torch_nor_pytest(tmp_path):
    code = "import sys, pytest_alma.cli as c; print(c.main(sys.argv[1:]), {'torch', 'pytest'} & set(sys.modules))"
    command = [sys.executable, "-c", code, "report", REAL_FILE, f"--output={tmp_path / 'r.html'}"]
    assert subprocess.check_output(command, text=True).strip() == "0 set()"
