"""Training on two real ranks, checked against one process."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

from pytest_alma.backends.distributed import tensor_parallel
from pytest_alma.errors import OutputMismatch, Unavailable
from pytest_alma.jobs.job import Job
from pytest_alma.measure.measurement import Measurement
from pytest_alma.results import statistics
from pytest_alma.scenarios.training.objective import Trainee
from pytest_alma.settings import Settings
from pytest_alma.worker.observations import Turn

slow = pytest.mark.slow


def classify(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


class Awkward(nn.Module):
    """Batch norm, dropout, sizes that two ranks cannot halve, and frozen and unused weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.3), nn.Linear(7, 8), nn.Tanh())
        self.head, self.unused = nn.Linear(8, 3), nn.Linear(1, 1)
        self.head.bias.requires_grad_(False)

    def forward(self, x):
        return self.head(self.blocks(x))


def batches():
    generator = torch.Generator().manual_seed(0)
    return [[torch.randn(6, 5, generator=generator), torch.arange(6) % 3] for _ in range(3)]


@pytest.fixture
def train(measure):
    def run(name, model, data, loss=classify, optimizer=None, **given):
        return measure(name, Trainee(model, loss, optimizer), data, scenario="training", processes=2, **given)

    return run


@pytest.mark.parametrize(
    ("name", "collective", "samples"),
    [
        ("DDP", "all-reduce", 12),
        pytest.param("FSDP", "reduce-scatter", 12, marks=slow),
        pytest.param("TENSOR_PARALLEL", "all-reduce", 6, marks=slow),
    ],
)
def test_ranks_train_as_one_process_does(train, name, collective, samples):
    # All weights in one operator, as is the default on a GPU.
    optimizer = partial(torch.optim.AdamW, foreach=True)
    result = train(name, Awkward(), batches(), optimizer=optimizer, timed=True, warmup=1)
    assert result.output_error < 1e-5
    assert any(collective in text for text in result.evidence)
    assert result.throughput * result.latency.mean == pytest.approx(samples)
    assert list(result.phases) == ["forward", "backward", "optimizer"]
    assert 0 < result.communication_share < 1
    assert any("as unused.weight gets no gradient" in note for note in result.notes) == (name == "DDP")


@slow
def test_a_gradient_that_is_wrong_on_one_rank_is_named(train):
    def faulty(model, batch):
        hidden = model[0](batch[0])
        if dist.is_initialized() and dist.get_rank() == 1:
            hidden.register_hook(lambda gradient: gradient * 1.02)
        return cross_entropy(model[1](hidden), batch[1])

    with pytest.raises(OutputMismatch, match=r"^in step 1, the gradient of 0\.bias has a relative error"):
        train("DDP", nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)), batches(), faulty)


def test_dropout_on_features_that_are_split_is_a_skip():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 4))
    layers, call = {name: model.get_submodule(name) for name in "024"}, partial(model, torch.ones(1, 4))
    with pytest.raises(Unavailable, match="drawn for the output of 0, of which each rank has a slice"):
        tensor_parallel.require_no_draws(layers, ["0"], call, torch.device("cpu"))
    model[1].p = 0
    tensor_parallel.require_no_draws(layers, ["0"], call, torch.device("cpu"))


@pytest.mark.parametrize(("spread", "speedup"), [("data", 2), ("model", 1)])
def test_a_phases_speedup_counts_the_batches_of_all_ranks(spread, speedup):
    job = Job(None, "SPREAD", "cpu", Settings(processes=2), None, {}, "training", spread=spread)
    timing = SimpleNamespace(turns=[Turn(1, 1.0, [1.0], phases={"forward": [0.5]})])
    rounds = Measurement(job, timing=timing).phase_rounds("forward", Measurement(job.as_eager(), timing=timing))
    assert statistics.speedup(rounds) == pytest.approx(speedup)
