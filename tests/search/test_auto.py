"""AUTO from end to end. test_contest.py has its policy."""

from contextlib import closing

import pytest
import torch
import zoo
from torch import nn

import pytest_alma
from pytest_alma.conversions.selectors import parse
from pytest_alma.saved import manifest
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.search import candidates
from pytest_alma.search.candidates import Candidate
from pytest_alma.session.artifacts import Destination
from pytest_alma.session.experiment import Experiment, Finding, LastCheck
from pytest_alma.session.session import Session
from pytest_alma.settings import Settings

OWN_STEPS = """
import os, time, pytest, pytest_alma, torch
from pytest_alma.search import candidates, contest

candidates._ON_A_CPU = ()
contest._SLICE = 4 / 300

class Slow(torch.nn.Module):
    def __init__(self, seconds=0.004, wrong_for=None):
        super().__init__()
        self.seconds, self.wrong_for = seconds, wrong_for

    def forward(self, x):
        time.sleep(self.seconds)
        return x * (1.2 if x[0, 0] == self.wrong_for else 1)

pytest_alma.register_step("A_CRASHES", lambda model, context: os.abort())
pytest_alma.register_step("B_FAST", lambda model, context: Slow(0.002))
# The second timed batch is one that the screening holds back.
pytest_alma.register_step("C_OVERFITS", lambda model, context: Slow(0.0005, wrong_for=2), precision="int8")
pytest_alma.register_step("D_HANGS", lambda model, context: time.sleep(999))
pytest_alma.register_step("E_SLOW", lambda model, context: Slow(0.008))

@pytest.mark.conversions("AUTO", "EAGER", threads=1, device="cpu")
def test_it(alma):
    batches = [torch.full((2, 4), value) for value in (1.0, 2.0, 3.0, 4.0)]
    alma.run(Slow(), batches, calibration=[torch.zeros(2, 4)])
"""


def test_auto_survives_bad_candidates_checks_on_unseen_batches_and_is_not_gated(pytester, run_pytest):
    pytester.makepyfile(test_search=OWN_STEPS)
    ran = run_pytest("--alma-select=AUTO")
    ran.assert_outcomes(passed=1)
    result = ran.results["test_it[AUTO]"]
    trials = {one["conversion"]: one for one in result["trials"]}
    assert (result["conversion"], result["chosen"]) == ("AUTO", "B_FAST"), trials
    assert "SIGABRT" in trials["A_CRASHES"]["reason"]
    assert "search_time" in trials["D_HANGS"]["reason"]
    assert trials["C_OVERFITS"]["reason"].startswith("measured afresh, its error is above 0.05")
    assert trials["B_FAST"]["speedup"] == result["speedup"]
    ran.stdout.fnmatch_lines(
        ["*AUTO chose B_FAST*", '*To pin it: @pytest.mark.conversions("B_FAST", device="cpu", threads=1)']
    )

    gated = run_pytest("--alma-baseline=baseline.json", "--alma-update-baseline", "--alma-strict", "-rs")
    gated.assert_outcomes(passed=1, skipped=1)
    assert gated.ret == 0
    assert "pin its winner" in gated.results["test_it[AUTO]"]["reason"]


class Dawdling(nn.Module):
    """Tracing leaves its Python behind, so an export is far faster on any machine."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        sum(range(100_000))
        return self.layer(x)


class AgainstTheFirst(LastCheck):
    def __init__(self, log):
        self.log, self.seconds = log, 0

    def finding(self, folder, original, seconds_left):
        is_first = not self.log.exists()
        with self.log.open("a") as stream:
            print(manifest.read(folder).conversion, file=stream)
        return Finding(1, objection="it is the first" if is_first else None)


def test_the_winners_folder_passes_the_last_check_and_is_saved(pool, tmp_path, monkeypatch):
    names = ("ONNX_CPU", "ONNX_INT8_DYNAMIC", "COMPILE_INDUCTOR_DEFAULT")
    monkeypatch.setattr(candidates, "_ON_A_CPU", [Candidate(name, export="model.onnx") for name in names])
    model, inputs = Dawdling().eval(), list(torch.randn(8, 4, 32))
    right = model(inputs[0]).detach()

    def closeness(converted):
        return 1 - float((converted(inputs[0]) - right).abs().max())

    settings = Settings(device="cpu", threads=1, max_time=0.1, metric=closeness, max_metric_drop=0.5)
    experiment = Experiment(parse("AUTO"), settings, model, inputs, last_check=AgainstTheFirst(tmp_path / "checked"))
    phases = []
    with closing(Destination.of("models", tmp_path)) as destination:
        session = Session(pool=pool, destination=destination)
        result = session.benchmark(experiment, progress=lambda phase, _: phases.append(phase))
    trials = {one.conversion: one for one in result.trials}
    checked = (tmp_path / "checked").read_text().split()
    assert (sorted(checked), result.chosen) == (list(names[:2]), checked[1])
    assert trials[checked[0]].reason == "measured afresh, it is the first"
    assert result.metric == pytest.approx(1, abs=0.5)
    assert trials["ONNX_CPU"].output_error < 1e-4 < trials["ONNX_INT8_DYNAMIC"].output_error
    assert trials["COMPILE_INDUCTOR_DEFAULT"].reason == "it has no file to save"
    assert result.load_time > 0
    assert any("best so far ONNX_CPU" in phase for phase in phases)
    torch.testing.assert_close(pytest_alma.load(result.artifact)(inputs[0]), right, atol=0.1, rtol=0)


class AgainstRounding(LastCheck):
    seconds = 0

    def __init__(self, inputs, right):
        self.inputs, self.right = inputs, right

    def early_objection(self, converted, device):
        return None if torch.allclose(converted(self.inputs), self.right, atol=1e-5) else "it rounds"

    def finding(self, folder, original, seconds_left):
        return Finding(1)


def test_a_lossy_leader_that_fails_on_unseen_data_is_not_timed_again(pool, monkeypatch):
    monkeypatch.setattr(candidates, "_ON_A_CPU", [Candidate("ONNX_INT8_DYNAMIC")])
    model, inputs = Dawdling().eval(), list(torch.randn(2, 4, 32))
    settings = Settings(device="cpu", threads=1, max_time=0.1, metric=lambda converted: len(converted(inputs[0])))
    check, phases = AgainstRounding(inputs[1], model(inputs[1]).detach()), []
    experiment = Experiment(parse("AUTO"), settings, model, inputs, last_check=check)
    result = Session(pool=pool).benchmark(experiment, progress=lambda phase, _: phases.append(phase))
    assert [one.reason for one in result.trials] == [None, "measured afresh, it rounds"]
    assert not any("confirming ONNX_INT8_DYNAMIC, timing" in phase for phase in phases)


def test_with_too_few_prompts_only_lossless_conversions_generate(measure, monkeypatch):
    monkeypatch.setattr(candidates, "_GENERATING_ON_A_CPU", [Candidate("STATIC_CACHE"), Candidate("FP16+EAGER")])
    prompts = Prompts(None, [[1, 2, 3], [4, 5], [6]], 4)
    result = measure("AUTO", zoo.llama(), prompts, scenario="generation", timed=True)
    trials = {one.conversion: one for one in result.trials}
    assert result.time_per_token.p50 > 0
    assert trials["STATIC_CACHE"].token_agreement == 1
    assert trials["FP16+EAGER"].reason == "lossy conversions need a metric, or 4 different prompts, and this has 3"
    assert trials["FP16+EAGER"].reason in result.notes


def test_with_no_time_to_try_anything_eager_meets_a_limit_on_agreement(measure):
    prompts, limits = Prompts(None, [[1, 2, 3]], 2), {"search_time": 0.01, "min_token_agreement": 0.95}
    assert measure("AUTO", zoo.llama(), prompts, scenario="generation", timed=True, **limits).chosen == "EAGER"


class Picky(nn.Module):
    def forward(self, x, key):
        if key.endswith("short"):
            raise ValueError(f"unknown key {key}")
        return x + 1


def test_a_text_that_a_later_batchs_error_quotes_is_masked(measure):
    batches = [{"x": torch.ones(2, 4), "key": f"hunter2-{which}"} for which in ("the one that is surveyed", "short")]
    with pytest.raises(pytest_alma.UsageError, match="unknown key") as failure:
        measure("AUTO", Picky(), batches, timed=True)
    assert "hunter2" not in repr(failure.value.result)
