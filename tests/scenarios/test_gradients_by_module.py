"""Where rounding grows through a network, its gradients are checked with each module on its recorded inputs."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from pytest_alma import OutputMismatch, register_step
from pytest_alma.conversions import registry
from pytest_alma.scenarios.training import first_steps
from pytest_alma.scenarios.training.objective import Trainee

BY_MODULE = "checked module by module"


class Residual(nn.Module):
    """One activation serves twice and writes to its input, and another is no module."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return (self.relu(self.second(self.relu(self.first(x)))) - 0.3 + x).relu()


@pytest.fixture
def train(measure, monkeypatch):
    """The step OWN applies `change` to the model."""
    monkeypatch.setattr(registry, "_registered", {})

    def run(name, change=None, depth=4, **settings):
        register_step("OWN", lambda model, context: (change(model), model)[1])
        torch.manual_seed(0)
        stem = nn.Conv2d(3, 8, 3), nn.MaxPool2d(2)
        model = nn.Sequential(*stem, *(Residual() for _ in range(depth)), nn.Flatten(), nn.Linear(8 * 36, 4))
        trainee = Trainee(model, lambda model, batch: cross_entropy(model(batch[0]), batch[1]), None)
        batch = [torch.randn(4, 3, 14, 14), torch.arange(4)]
        return measure(name, trainee, [batch], scenario="training", isolate=False, **settings)

    return run


def steeper(by):
    return lambda model: model[3].second[0].register_forward_hook(lambda _, __, y: y + by * (y - y.detach()))


def test_a_fault_that_rounding_would_hide_fails(train, monkeypatch):
    with pytest.raises(
        OutputMismatch, match=r"recorded inputs, the gradient of 3\.second\.0\.weight .* error of 0\.02"
    ):
        train("OWN+CHANNELS_LAST", steeper(0.02), tolerance=0.005)
    monkeypatch.setattr(first_steps, "_MOST_RECORDED_BYTES", 0)
    registry._registered.clear()
    assert "would pass too" in str(train("OWN+CHANNELS_LAST", steeper(0.02), tolerance=0.005).notes)


def test_a_batch_that_is_too_large_to_record_is_checked_on_some_rows(train, monkeypatch):
    monkeypatch.setattr(first_steps, "_MOST_RECORDED_BYTES", 120_000)
    with pytest.raises(OutputMismatch, match="recorded inputs"):
        train("OWN+CHANNELS_LAST", steeper(0.02), tolerance=0.005)


@pytest.mark.parametrize("name", ["AUTOCAST_BF16", "AUTOCAST_FP16", "ACTIVATION_CHECKPOINTING+AUTOCAST_BF16"])
def test_sound_conversions_pass(train, name):
    assert BY_MODULE in str(train(name).notes)


def test_modules_that_do_other_work_are_no_false_alarm(train):
    """The model stays the same, and one module's values do not."""

    def rescale(model):
        model[2].first[0].register_forward_hook(lambda _, __, y: y * 4)
        model[2].first[1].register_forward_pre_hook(lambda _, given: given[0] / 4)

    assert BY_MODULE not in str(train("OWN+AUTOCAST_BF16", rescale).notes)


@pytest.mark.slow
def test_a_compiled_model_is_checked_so_too(train):
    register_step("TRACED", lambda model, context: torch.compile(model, backend="aot_eager"))
    with pytest.raises(OutputMismatch, match=r"recorded inputs, the gradient of 3\.second\.0\.weight"):
        train("OWN+TRACED", steeper(0.02), depth=2, tolerance=0.015)
