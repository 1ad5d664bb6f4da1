"""Baselines: the file, the verdicts, the compare command and the flags."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from gate_helpers import MACHINE, NETWORK, measured
from hypothesis import given
from hypothesis import strategies as st

from pytest_alma import cli
from pytest_alma.gate.baseline import entries, verdicts
from pytest_alma.results import Comparison, Latency, results_file

SAMPLE = Path(__file__).parents[1] / "samples/baseline-v1.json"
OTHER_CPU = replace(MACHINE, cpu="Other CPU")


def judged(*runs, entry=None):
    return verdicts.judge(entry or measured(), runs, Comparison("base.json", 0.05), items=10)


def steady(throughput, **fields):
    return [measured(throughput * factor, **fields) for factor in (1, 1.004, 0.997, 1.001)]


class TestVerdicts:
    def test_a_confirmed_drop_on_a_steady_machine_is_slower(self):
        verdict, comparison = judged(*steady(850))
        assert verdict == "slower"
        assert comparison.interval.low < comparison.change == pytest.approx(-0.15, abs=0.002)

    def test_one_good_measurement_clears_a_suspicion(self):
        first = judged(measured(800))
        assert verdicts.needs_another(*first, [measured(800)])
        assert judged(measured(800), measured(990))[0] == "unchanged"

    @pytest.mark.parametrize(
        ("runs", "cause"),
        [
            (steady(750, machine_speed=4000.0), "the machine itself is 20.0% slower"),
            (steady(750, warnings=("other processes used 1.5 of the 2 CPUs",)), "other processes"),
            (steady(750, spread=0.1), "unsteady"),
            ([measured(value) for value in (600, 900, 700, 850)], "fresh workers differ"),
        ],
    )
    def test_a_drop_that_the_machine_may_explain_is_inconclusive(self, runs, cause):
        verdict, comparison = judged(*runs)
        assert verdict == "inconclusive"
        assert cause in comparison.reason
        assert "--alma-against" in comparison.reason

    @given(st.floats(1, 490), st.floats(1, 1e5), st.floats(0, 0.9))
    def test_less_than_half_fails_regardless(self, throughput, speed, spread):
        assert judged(*steady(throughput, machine_speed=speed, spread=spread, warnings=("busy",)))[0] == "slower"

    def test_a_faster_machine_does_not_hide_a_threefold_slowdown(self):
        assert judged(*steady(1000 / 3 * 1.6, machine_speed=5000 * 1.6))[0] == "slower"

    def test_a_calibration_that_was_unlucky_when_stored_fails_nothing(self):
        assert judged(*steady(900, machine_speed=11000.0))[0] == "inconclusive"

    def test_stalls_fail_unless_other_load_explains_them(self):
        stalling = Latency(mean=0.02, p50=0.008, p90=0.05, p99=0.1)
        assert judged(*steady(400, latency=stalling, spread=0.3))[0] == "slower"
        assert judged(*steady(400, latency=stalling, warnings=("other processes",)))[0] == "inconclusive"
        once = measured(400, latency=stalling, warnings=("other processes",))
        assert judged(once, *steady(400, latency=stalling, warnings=("unstable: still getting faster",)))[0] == "slower"

    def test_a_baseline_stored_under_load_does_not_hide_a_threefold_slowdown(self):
        entry = measured(500, spread=0.3, latency=Latency(mean=0.016, p50=0.008, p90=0.05, p99=0.1))
        assert judged(*steady(333), entry=entry)[0] == "slower"

    def test_stalls_in_every_fresh_worker_are_the_models(self):
        stalling = steady(700, spread=0.2, latency=Latency(8 / 700, 8 / 1000, 8 / 1000, 0.3))
        assert judged(*stalling)[0] == "slower"

    @pytest.mark.parametrize("stored", [{"warnings": ("other processes used 2 CPUs",)}, {"machine_speed": 1700}])
    def test_an_entry_from_a_loaded_machine_clears_nothing(self, stored):
        verdict, comparison = judged(measured(500), entry=measured(333, **stored))
        assert (verdict, "could hide a slowdown" in comparison.reason) == ("inconclusive", True)

    def test_a_wide_interval_clears_nothing(self):
        assert judged(measured(1000, spread=0.7))[0] == "inconclusive"

    @pytest.mark.parametrize("stored", [{"status": "failed"}, {"arguments": ("steps=5",)}])
    def test_a_failed_entry_or_other_arguments_are_incomparable(self, stored):
        now = measured(arguments=("steps=50",))
        entry = entries.Baseline([replace(measured(), **stored)]).nearest(now)
        assert judged(now, entry=entry)[0] == "incomparable"

    def test_versions_are_shown_and_leave_the_gate_on(self):
        verdict, comparison = judged(*steady(400, versions={"torch": "2.10.0"}))
        assert (verdict, comparison.notes) == ("slower", ("torch: 2.9.0 -> 2.10.0",))

    @pytest.mark.parametrize(
        ("change", "field"),
        [
            ({"machine": OTHER_CPU}, "cpu is Other CPU, and was Example CPU"),
            ({"machine": replace(MACHINE, gpu="H100")}, "gpu"),
            ({"threads": 2}, "threads"),
            ({"inputs": ("9x128",)}, "input shapes"),
        ],
    )
    def test_other_conditions_are_incomparable(self, change, field):
        verdict, comparison = judged(measured(100, **change))
        assert verdict == "incomparable"
        assert field in comparison.reason

    def test_the_hosts_name_does_not_matter(self):
        assert judged(measured(machine=replace(MACHINE, host="runner-2")))[0] == "unchanged"

    def test_a_stale_baseline_is_pointed_out(self):
        verdict, comparison = judged(measured(2000))
        assert verdict == "faster"
        assert "would hide a drop of 52%" in comparison.notes[0]


class TestFile:
    def test_an_update_merges(self, tmp_path):
        path = tmp_path / "base.json"
        entries.update(
            path, [measured(1, "c"), measured(2, "b"), measured(3, "a"), measured(4, "a", machine=OTHER_CPU)]
        )
        assert entries.update(path, [measured(5, "a"), measured(6, "b", status="error")]) == 1
        assert [(r.nodeid, r.throughput) for r in results_file.read(path)] == [("a", 5), ("a", 4), ("b", 2), ("c", 1)]
        assert entries.Baseline(results_file.read(path)).nearest(measured(1, "a", machine=OTHER_CPU)).throughput == 4

    def test_only_a_search_replaces_the_entries_for_other_input_shapes(self, tmp_path):
        path = tmp_path / "base.json"
        entries.update(path, [measured(1), measured(2, machine=OTHER_CPU), measured(3, threads=2)])
        entries.update(path, [measured(4, inputs=("16x128",), batch_size=16)])
        assert sorted(result.throughput for result in results_file.read(path)) == [1, 2, 3, 4]
        entries.update(path, [measured(5, inputs=("32x128",), batch_size=32, notes=("chose batch size 32: best",))])
        assert sorted(result.throughput for result in results_file.read(path)) == [2, 3, 5]

    def test_an_update_that_is_killed_leaves_the_file_whole(self, tmp_path):
        path = tmp_path / "base.json"
        path.write_bytes(SAMPLE.read_bytes())
        script = (
            "import os, sys, pathlib, gate_helpers, pytest_alma.gate.baseline.entries as baseline\n"
            "os.fsync = lambda _: os._exit(9)\n"
            "baseline.update(pathlib.Path(sys.argv[1]), [gate_helpers.measured()])"
        )
        assert subprocess.run([sys.executable, "-c", script, path], cwd=Path(__file__).parents[1]).returncode == 9
        assert path.read_bytes() == SAMPLE.read_bytes()

    def test_the_sample_is_written_back_as_it_is(self, tmp_path):
        entries.update(tmp_path / "base.json", reversed(results_file.read(SAMPLE)))
        assert (tmp_path / "base.json").read_text() == SAMPLE.read_text()

    def test_an_update_changes_only_the_lines_of_its_own_figures(self, tmp_path):
        path, before = tmp_path / "base.json", SAMPLE.read_text().replace('"verdict"', '"from_a_later_release"', 1)
        path.write_text(before)
        entries.update(path, [replace(results_file.read(SAMPLE)[-1], throughput=7.0)])
        changed = [new for old, new in zip(before.split("\n"), path.read_text().split("\n"), strict=True) if old != new]
        assert changed == ['    "throughput": 7.0,']

    @given(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]), st.integers(0, 8))
    def test_it_reads_the_same_after_an_editor(self, tmp_path_factory, encoding, newline, indent):
        path = tmp_path_factory.mktemp("edited") / "base.json"
        text = json.dumps(json.loads(SAMPLE.read_text()), indent=indent, sort_keys=True, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline=newline)
        assert results_file.read(path) == results_file.read(SAMPLE)

    @pytest.mark.parametrize("updating", [[], ["--alma-update-baseline"]])
    @pytest.mark.parametrize(
        ("damage", "cause"),
        [
            (lambda text: text.replace("  {\n", "<<<<<<< HEAD\n  {\n", 1), "conflict marker"),
            (lambda text: text[:300], "truncated"),
            (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
            (lambda _: '{"benchmarks": [], "version": "5.1"}', "not a pytest-alma file"),
        ],
    )
    def test_damage_stops_the_run_and_is_left_alone(self, pytester, monkeypatch, damage, cause, updating):
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        path, text = pytester.path / "base.json", damage(SAMPLE.read_text())
        path.write_text(text)
        outcome = pytester.runpytest_inprocess("-p", "alma", "--alma-baseline=base.json", *updating)
        assert outcome.ret == pytest.ExitCode.USAGE_ERROR
        outcome.stderr.fnmatch_lines([f"*base.json*{cause}*"])
        assert path.read_text() == text


class TestCompare:
    @pytest.mark.parametrize(
        ("new", "flags", "status", "text"),
        [
            ([measured(990, "a"), measured(1000, "b")], ["--strict"], 0, "unchanged"),
            ([measured(800, "a"), measured(1000, "b")], [], 1, "-20.0%"),
            ([measured(800, "a"), measured(1000, "b")], ["--max-regression=0.3"], 0, "unchanged"),
            ([measured(1000, "a")], [], 0, "has b, which is missing now"),
            ([measured(1000, "a"), measured(1, "b", status="skipped")], ["--strict"], 1, "has b, which was not"),
            ([measured(1000, "renamed")], [], 1, "nothing was compared"),
            ([measured(1000, "a", machine=OTHER_CPU)], [], 1, "cpu is Other CPU"),
            ([], [], 1, "nothing was compared"),
        ],
    )
    def test_status_and_text(self, tmp_path, capsys, new, flags, status, text):
        entries.update(tmp_path / "old.json", [measured(1000, "a"), measured(1000, "b")])
        (tmp_path / "new.json").write_text(results_file.dumps(new))
        assert cli.main(["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json"), *flags]) == status
        assert text in capsys.readouterr().out

    def test_it_imports_no_torch(self, tmp_path):
        (tmp_path / "torch.py").write_text("raise SystemExit(7)")
        (tmp_path / "new.json").write_bytes(SAMPLE.read_bytes())
        command = [sys.executable, "-m", "pytest_alma", "compare", SAMPLE, tmp_path / "new.json"]
        assert subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path)}).returncode == 0


SUITE = """
    import pytest, torch
    from net import Net

    pytestmark = pytest.mark.conversions("EAGER", threads=1, device="cpu")

    def test_net(alma):
        alma(Net(), torch.ones(64, 128))

    def test_{name}(alma):
        alma.run(Net(2), [torch.ones(64, 128)], max_regression={{"EAGER": 0.95}})
"""


@pytest.mark.parametrize("parallel", [(), pytest.param(("-n", "1"), marks=pytest.mark.slow)], ids=["serial", "xdist"])
def test_create_then_gate(pytester, run_pytest, parallel):
    """On a busy machine, a baseline fails only what is down to less than half. TestVerdicts has the margins."""
    pytester.makepyfile(net=NETWORK.format(repeats=2), test_speed=SUITE.format(name="old"))
    created = run_pytest("--alma-baseline=base.json", "--alma-update-baseline", "--alma-strict", *parallel)
    assert created.ret == 0
    created.stdout.fnmatch_lines(["*first run: created the baseline base.json*2 of 2*"])
    before = (pytester.path / "base.json").read_bytes()

    pytester.makepyfile(net=NETWORK.format(repeats=5), test_speed=SUITE.format(name="renamed"))
    gated = run_pytest("--alma-baseline=base.json", *parallel)
    gated.assert_outcomes(failed=1, passed=1)
    assert {name: entry["verdict"] for name, entry in gated.results.items()} == {
        "test_net[EAGER]": "slower",
        "test_renamed[EAGER]": "new",
    }
    assert gated.results["test_renamed[EAGER]"]["comparison"]["max_regression"] == 0.95
    gated.stdout.fnmatch_lines(["*confirmed in 2 fresh workers*", "*lost: base.json has *test_old*"])
    assert (pytester.path / "base.json").read_bytes() == before


ENDINGS = """
    import pytest, torch
    from net import Net
    from pytest_alma import ThroughputRegression

    pytestmark = pytest.mark.conversions("EAGER", threads=1, device="cpu")
    X = torch.ones(64, 128)

    @pytest.mark.xfail
    def test_xfailed(alma):
        alma.run(Net(), [X], min_throughput=1e15)

    def test_skipped(alma):
        try:
            alma(Net(), X)
        except ThroughputRegression:
            pytest.skip("later")

    def test_caught(alma):
        try:
            alma(Net(), X)
        except ThroughputRegression:
            pass

    def test_own_assertion(alma):
        assert alma(Net(), X).throughput < 0
"""


@pytest.mark.slow
def test_what_a_test_does_around_the_call(pytester, run_pytest):
    pytester.makepyfile(net=NETWORK.format(repeats=2), test_speed=ENDINGS)
    created = run_pytest("--alma-baseline=base.json", "--alma-update-baseline")
    created.stdout.fnmatch_lines(["*not stored: *test_own_assertion*", "*3 of 4 results stored"])
    assert "test_own_assertion" not in (pytester.path / "base.json").read_text()

    pytester.makepyfile(net=NETWORK.format(repeats=5))
    muted = run_pytest("--alma-baseline=base.json", "-k", "xfailed or skipped")
    assert muted.ret == 1
    muted.stdout.fnmatch_lines(
        ["*lost:*slower, but was skipped", "*lost:*slower, but was xfailed", "*nothing was compared*"]
    )

    for flags, status in (([], 0), (["--alma-strict", "-n", "1"], 1)):
        caught = run_pytest("--alma-baseline=base.json", "-k", "caught", *flags)
        assert caught.ret == status
        caught.stdout.fnmatch_lines(["*caught: *test_caught* is slower, but its test did not fail"])


class TestRunsWithoutAComparison:
    """Nothing is measured here, so pytest runs in this process."""

    @pytest.fixture
    def run(self, pytester, monkeypatch):
        from pytest_alma.system import machine

        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        pytester.makepyfile(test_speed="def test_plain(): pass", test_other="def test_plain(): pass")
        entries.update(pytester.path / "base.json", [measured(machine=machine.describe())])
        return lambda *arguments: pytester.runpytest_inprocess("-p", "alma", "--alma-baseline=base.json", *arguments)

    def test_the_run_fails_and_lists_what_is_gone(self, run):
        outcome = run()
        assert outcome.ret == 1
        outcome.stdout.fnmatch_lines(["*lost:*test_net*", "*FAILED: 1 of the benchmarks*", "*nothing was compared*"])

    @pytest.mark.parametrize(
        "narrowing",
        [
            "-kplain",
            "test_other.py",
            "test_speed.py::test_plain",
            "--ignore=test_speed.py",
            "--deselect=test_speed.py::test_net",
            "--alma-select=ONNX_CPU",
        ],
    )
    def test_deselecting_is_no_loss(self, run, narrowing):
        outcome = run(narrowing)
        assert outcome.ret == 1
        outcome.stdout.no_fnmatch_line("*lost*")

    def test_a_missing_file(self, run):
        run("--alma-baseline=typo.json").stderr.fnmatch_lines(["*typo.json does not exist*--alma-update-baseline*"])
