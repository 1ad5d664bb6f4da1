import subprocess
import sys

SCRIPT = """
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

sys.modules["pytest"] = None  # any import of it fails

import torch

import pytest_alma
from pytest_alma.conversions.selectors import parse
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.scenarios.training.objective import Trainee
from pytest_alma.session.artifacts import Destination
from pytest_alma.session.experiment import Experiment
from pytest_alma.session.session import Session
from pytest_alma.settings import Settings
from transformers import GPT2Config, GPT2LMHeadModel

model, batch = torch.nn.Linear(4, 2).eval(), torch.randn(3, 4)
settings = Settings(device="cpu", max_time=0.1, threads=1)
eager = Experiment(parse("EAGER"), settings, model, [batch])
traced = replace(eager, conversion=parse("JIT_TRACE"))
with closing(Session(destination=Destination.of("models", Path.cwd()))) as session:
    saved = session.benchmark(traced)
    assert saved.throughput > 0 and saved.speedup > 0
    torch.testing.assert_close(pytest_alma.load(saved.artifact)(batch), model(batch))

    checking = replace(session, timed=False, destination=None)
    checked = checking.benchmark(traced)
    assert (checked.throughput, checked.output_error, checked.artifact) == (None, 0, None)

    missed = session.run(replace(eager, settings=replace(settings, min_throughput=1e15)))
    assert isinstance(missed.error, pytest_alma.LimitExceeded) and missed.result.status == "failed"

    timing = replace(session, destination=None)
    trainee = Trainee(model, lambda model, batch: model(batch).square().mean(), None)
    trained = timing.benchmark(replace(eager, model=trainee, scenario="training"))
    assert trained.scenario == "training" and "backward" in trained.phases

    language_model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, eos_token_id=0)).eval()
    prompts = Prompts(None, [[1, 2, 3]], 4)
    generated = timing.benchmark(replace(eager, model=language_model, batches=prompts, scenario="generation"))
    assert generated.time_per_token.p50 > 0
print(*(folder.name for folder in Path("models").iterdir()))
"""


def test_one_session_checks_times_saves_trains_and_generates_without_pytest(tmp_path):
    ended = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    assert "JIT_TRACE" in ended.stdout
    assert "EAGER" not in ended.stdout
