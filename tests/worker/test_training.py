"""alma.train: what is timed, what the check lets pass, and what it catches."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from pytest_alma.errors import Unavailable
from pytest_alma.jobs.objective import Trainee


def classify(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


class Awkward(nn.Module):
    """A bias before batch norm, dropout, a call counter, and tied, frozen and unused weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3))
        self.first, self.tied, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.calls = 0

    def forward(self, images):
        self.calls += 1
        return self.frozen(self.tied(self.first(self.features(images).mean((2, 3))).tanh())) * (1 + self.calls % 5)


def images():
    generator = torch.Generator().manual_seed(0)
    return [[torch.randn(4, 3, 6, 6, generator=generator), torch.arange(4)] for _ in range(2)]


@pytest.fixture
def train(measure):
    def run(name, model, batches, loss=classify, optimizer=None, **given):
        return measure(
            name, Trainee(model, loss, optimizer), batches, scenario="training", **{"isolate": False} | given
        )

    return run


def test_a_step_has_three_parts_and_leaves_the_users_model_alone(train):
    model = Awkward().eval()
    before = copy.deepcopy(model.state_dict())
    result = train("EAGER", model, images(), timed=True)
    assert list(result.phases) == ["forward", "backward", "optimizer"]
    assert 0.8 < sum(phase.latency.mean for phase in result.phases.values()) / result.latency.mean <= 1
    assert result.batch_size == 4
    assert not [note for note in result.notes if "samples" in note]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("name", "most"), [("CHANNELS_LAST", 1e-4), ("AUTOCAST_BF16", 0.2), ("AUTOCAST_FP16", 0.05)])
def test_sound_conversions_of_an_awkward_model_pass(train, name, most):
    result = train(name, Awkward(), images())
    assert 0 < result.output_error < most
    assert any("GradScaler" in note for note in result.notes) == (name == "AUTOCAST_FP16")


@pytest.mark.parametrize("name", ["ONNX_CPU", "COMPILE_INDUCTOR_FREEZING", "EXPORT+EAGER", "BF16"])
def test_other_conversions_skip(train, name):
    with pytest.raises(Unavailable, match="cannot train"):
        train(name, Awkward(), images())
