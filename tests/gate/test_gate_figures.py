"""The figures that gate_on names, against stored values, and the limits themselves."""

import random
from itertools import cycle
from types import SimpleNamespace

import pytest
from gate_helpers import measured

from pytest_alma import cli
from pytest_alma.gate import faults, metric
from pytest_alma.gate.baseline import entries, figures
from pytest_alma.gate.commits import arguments
from pytest_alma.gate.outcome import Acceptance, Outcome, from_messages
from pytest_alma.gate.ref import comparing, limits, renames
from pytest_alma.gate.ref.figures import OtherFigures
from pytest_alma.gate.ref.pairs import Pair
from pytest_alma.probes.memory import MEMORY, Memory
from pytest_alma.processes.deadline import Deadline
from pytest_alma.results import Comparison, FigureChange, Latency, Phase, results_file
from pytest_alma.settings import Settings, checked, from_text, resolve
from pytest_alma.worker.observations import BuildReport


def outcomes(entry, runs, **given):
    return {one.name: one.outcome for one in figures.judge(entry, runs, given, 10)}


def with_tails(*seconds, **fields):
    return [measured(latency=Latency(0.01, 0.01, 0.01, p99), **fields) for p99 in seconds]


@pytest.mark.parametrize(
    ("name", "before", "within", "worse", "limit"),
    [
        ("model_size", 1000, 1100, 1101, 0.1),
        ("graph_breaks", 1, 1, 2, 0),
        ("recompiles", 0, 2, 3, 2),
        ("metric", 0.91, 0.9, 0.89, 0.01),
        ("peak_memory", 100e6, 110e6, 120e6, 0.1),
        ("peak_memory", 1e5, 1.5e6, 9e6, 0.1),
    ],
)
def test_a_figure_may_reach_its_limit_and_not_pass_it(name, before, within, worse, limit):
    found = [
        outcomes(measured(**{name: before}), [measured(**{name: now})], **{name: limit}) for now in (within, worse)
    ]
    assert found == [{name: "within"}, {name: "worse"}]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (with_tails(0.04, 0.041, 0.039, 0.04), "worse"),
        (with_tails(0.04, 0.04, 0.021), "within"),
        (with_tails(0.025, 0.05, 0.03, 0.1), "inconclusive"),
        (with_tails(0.04), "inconclusive"),
        (with_tails(0.04, 0.04, 0.04, 0.04, warnings=("other processes used 2 CPUs",)), "inconclusive"),
    ],
)
def test_the_tail_is_worse_only_if_fresh_workers_agree(runs, expected):
    assert outcomes(*with_tails(0.02), runs, p99=0.1) == {"p99": expected}


def in_pairs(name, values):
    """The figure after as many of these (after, before) pairs as it takes to decide."""
    experiment = SimpleNamespace(settings=Settings(gate_on={name: 0.1}), conversion=SimpleNamespace(is_eager=False))
    others = OtherFigures(SimpleNamespace(experiment=experiment, result=measured()), None, 1)
    for count, pair in enumerate(values, 1):
        sides = [
            SimpleNamespace(facts=BuildReport(conversion_time=one), found={MEMORY: Memory(one, None)}) for one in pair
        ]
        others.add(Pair(*sides), last=count == len(values))
        if count > 1 and not others.undecided:
            break
    return next(one for one in others.conclude() if one.name == name)


def test_memory_that_grows_from_next_to_nothing_is_worse_and_a_small_figure_is_true():
    grown = in_pairs("peak_memory", [(100e6 + step, 4096) for step in range(16)])
    assert (grown.outcome, grown.after) == ("worse", pytest.approx(100e6))
    steady = in_pairs("peak_memory", [(510e3, 500e3)] * 16)
    assert (steady.outcome, steady.after) == ("within", pytest.approx(510e3))
    assert 0 < steady.change < 0.021


@pytest.mark.parametrize(
    ("decoding", "outcomes_of_phases", "pairs"),
    [(1.3, ["inconclusive", "worse"], 3), (1.0, ["inconclusive", "within"], 16)],
)
def test_pairs_end_once_a_phase_has_failed_the_item(monkeypatch, decoding, outcomes_of_phases, pairs):
    """Throughput and the prompt stay too near their limits to be decided."""
    noise = cycle([1, -1])

    def take(*_, **__):
        sign, side = next(noise), SimpleNamespace(facts=BuildReport(), found={}, timing=None)
        seconds = {"prompt": (1.04 + sign / 10, 1), "decoding": (decoding, 1)}
        methods = {"change": lambda **_: sign / 10 - 0.04, "seconds_of": lambda name: seconds[name], "cold_bias": int}
        return type("Given", (Pair,), {name: staticmethod(one) for name, one in methods.items()})(side, side)

    monkeypatch.setattr(comparing, "Pairs", lambda *_: SimpleNamespace(take=take))
    item = SimpleNamespace(
        experiment=SimpleNamespace(settings=Settings(), conversion=SimpleNamespace(is_eager=False)),
        result=measured(phases=dict.fromkeys(("prompt", "decoding"), Phase(Latency(*[0.004] * 4)))),
        trial=SimpleNamespace(candidate=SimpleNamespace(timing=None)),
        bench=SimpleNamespace(deadline=Deadline(600)),
    )
    found, comparison = comparing.PairedComparison(item, None, None, 1).run(Comparison("main", 0.05))
    assert [one.outcome for one in comparison.figures] == outcomes_of_phases
    assert (found, len(comparison.pairs)) == ("inconclusive", pairs)


def test_one_hiccup_at_the_ref_clears_no_noisy_figure():
    values = [(2.0, 2.1), *((2 + step / 100, 1.0) for step in range(15))]
    assert in_pairs("conversion_time", values).outcome == "worse"


@pytest.mark.parametrize(
    ("new", "code", "is_renamed"),
    [
        ("t.py::test_speed[vit-8-EAGER]", "def test_speed(alma): m = Net('b'); alma(m, ones(4))", True),
        ("u.py::TestA::test_net[vit-8-EAGER]", "class TestA:\n def test_net(s, alma): alma(Net('b'), ones(9))", True),
        ("t.py::test_net[vit-16-bs4-EAGER]", "", True),
        ("t.py::test_net[bert-8-EAGER]", "", False),
        ("t.py::test_net2[vit-8-EAGER]", "def test_net2(alma): alma(Decoder('b'), ones(4))", False),
        ("u.py::test_net[vit-8-EAGER]", "def test_net(alma): alma(Net('large'), ones(4))", False),
    ],
)
def test_only_a_test_of_the_same_things_takes_the_place_of_a_removed_one(new, code, is_renamed):
    old, before = "t.py::test_net[vit-8-EAGER]", "def test_net(alma): 'Why.'; net = Net('b'); alma(net, ones(4))"
    found = renames.matched({new: "EAGER"}, {old: "EAGER"}, lambda _: code, lambda _: before)
    assert found == ({new: old} if is_renamed else {})


def test_a_new_benchmark_does_not_take_the_place_of_a_renamed_one():
    added = dict.fromkeys(["t.py::test_decoder", "t.py::test_resnet_speed"], "EAGER")
    sources = [lambda nodeid: f"def {nodeid.partition('::')[2]}(alma): alma(Net())"] * 2
    found = renames.matched(added, {"t.py::test_resnet": "EAGER"}, *sources)
    assert found == {"t.py::test_resnet_speed": "t.py::test_resnet"}


@pytest.mark.parametrize(
    ("before", "after", "limits_of_sides", "again", "outcome"),
    [
        (1.0, 0.995, [{}], None, "within"),
        (-2.0, -2.01, [{}], None, "within"),
        (1.0, 0.98, [{}], [1.0], "worse"),
        (1.0, 0.98, [{}], [], "worse"),
        (1.0, 0.98, [{"max_metric_drop": 0.05}], None, "within"),
        (1.0, 0.5, [{}, {"max_metric_drop": 0.9}], [1.0], "worse"),
        (1.0, 0.5, [{"max_metric_drop": 0.1}, {"gate_on": {"metric": 0.9}}], [1.0], "worse"),
        (0.9, 0.5, [{}], [0.91, 0.89, 0.9, 0.92, 0.89, 0.9], "worse"),
        (0.9, 0.8, [{}], [0.79], "changed"),
        (0.9, 0.8, [{}], [0.9, 0.85, 0.93, 0.88, 0.86, 0.91], "changed"),
        (0.9, 0.8, [{"gate_on": {"metric": 0}}], [0.79], "inconclusive"),
    ],
)
def test_a_metric_is_worse_beyond_the_stricter_limit_and_its_own_noise(before, after, limits_of_sides, again, outcome):
    settings = [Settings(**one) for one in limits_of_sides]
    assert metric.judged(before, after, settings, again, 1, of_earlier=True).outcome == outcome


def test_a_metric_that_is_mere_chance_seldom_fails():
    draw = random.Random(0).gauss
    runs = [[draw(0.5, 0.1) for _ in range(metric.MOST_RUNS + 1)] for _ in range(1000)]
    found = [metric.judged(one[0], one[1], [Settings()], one[2:], 1, of_earlier=True).outcome for one in runs]
    assert found.count("worse") <= 10


def test_the_stricter_limits_apply_and_a_baseline_stores_only_the_projects():
    before = Settings(gate_on={"p99": 0.1, "model_size": 0}, max_metric_drop=0.02)
    after = Settings(max_regression=0.6, gate_on={"p99": 0.2, "time_per_token": 0.9}, max_metric_drop=0.5)
    held = limits.strictest(limits.from_stored(limits.as_stored(before, ()), after, ()), after)
    assert (held.max_regression, held.gate_on) == (0.05, {"p99": 0.1, "model_size": 0, "time_per_token": 0.05})
    assert "max_metric_drop 0.02 -> 0.5" in limits.loosened(before, after, 1.0)
    given = arguments.limits_in(["-o", "alma_max_regression=0.6", "--alma-gate-on", "p99=1"])
    assert limits.as_stored(before, given) == {"max_metric_drop": 0.02}
    assert limits.from_stored(limits.as_stored(before, ()), after, given).max_regression == 0.6


def test_what_a_baseline_cannot_hold_is_not_taken_for_compared():
    entry, now = measured(conversion_time=1.0), measured(conversion_time=1.0, cold_cache=True, model_size=5)
    found = outcomes(entry, [now], outputs=0, conversion_time=0.1, model_size=0, recompiles=0)
    assert found == {
        **dict.fromkeys(("outputs", "conversion_time", "model_size"), "incomparable"),
        "recompiles": "inapplicable",
    }


def test_a_limit_that_no_item_had_a_figure_for_fails_a_strict_run():
    comparison = Comparison("main", 0.05, figures=(FigureChange("graph_breaks", "inapplicable", 0),))
    found = Outcome(strict=True)
    found.add_blind_spots([measured(comparison=comparison)], {})
    assert "graph_breaks was applied to no item" in found.failures[0]


def test_compare_gates_a_stored_figure_and_shows_it_otherwise(tmp_path, capsys):
    entries.update(tmp_path / "old.json", [measured(model_size=1_000_000)])
    (tmp_path / "new.json").write_text(results_file.dumps([measured(model_size=2_000_000)]))
    command = ["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json")]
    assert (cli.main(command), cli.main([*command, "--gate-on=model_size=10%"])) == (0, 1)
    assert "model size: 1.00 MB -> 2.00 MB (+100.0%), beyond gate_on's 10%" in capsys.readouterr().out


def test_layers_of_gate_on_add_up_and_none_lifts_one():
    marker = checked({"gate_on": {"p99": 0.5, "model_size": None}})
    flag = {"gate_on": from_text("gate_on", "p99=0.1, model_size=0,graph_breaks=0")}
    assert resolve("EAGER", [marker], flag, {}).gate_on == {"p99": 0.5, "graph_breaks": 0}


def test_a_raised_or_dropped_limit_is_loosened_and_fails_only_when_strict():
    before = Settings(gate_on={"p99": 0.1, "model_size": 0, "recompiles": 2})
    found = limits.loosened(before, Settings(max_regression=0.6, gate_on={"p99": 0.2, "recompiles": 1}))
    assert found == ("max_regression 0.05 -> 0.6", "gate_on p99 0.1 -> 0.2", "gate_on model_size 0 -> none")
    assert faults.fault("unchanged", Comparison("main", 0.6, loosened=found), ()) is None
    strict = faults.fault("unchanged", Comparison("main", 0.6, loosened=found), ["incomparable"])
    assert "loosens its own limit (max_regression 0.05 -> 0.6" in str(strict)
    assert faults.fault("unchanged", Comparison("main", 0.6, loosened=found, accepted="flag"), ["incomparable"]) is None


@pytest.mark.parametrize(
    ("pattern", "covers"),
    [("*", True), ("*[EAGER]", True), ("*[[]EAGER]", True), ("t.py::test_a", True), ("*[ONNX]*", False), ("a", False)],
)
def test_brackets_in_a_pattern_stand_for_themselves(pattern, covers):
    assert Acceptance(pattern, "").covers("t.py::test_a[EAGER]") is covers


def test_a_trailer_counts_on_a_line_of_its_own_only():
    message = "Explain Alma-Accept: *\n\nalma-accept: '*big*'\r\n\n* Another commit\nAlma-Accept:\nmore"
    assert [one.pattern for one in from_messages({"abc": message})] == ["*big*"]


def test_a_baseline_keeps_a_generation_and_gates_its_prompt(tmp_path):
    def generated(seconds):
        return measured(scenario="generation", time_to_first_token=Latency(*[seconds] * 4))

    entries.update(tmp_path / "baseline.json", [generated(0.1)])
    (entry,) = results_file.read(tmp_path / "baseline.json")
    assert outcomes(entry, [generated(0.2)] * 3, time_to_first_token=0.1) == {"time_to_first_token": "worse"}
    assert entries.mismatches(entry, measured()) == {"scenario": "scenario is inference, and was generation"}


def test_a_limit_on_the_prompt_above_the_usual_one_counts_as_loosened():
    assert limits.loosened(Settings(), Settings(gate_on={"time_to_first_token": 0.5})) == (
        "gate_on time_to_first_token 0.05 -> 0.5",
    )
