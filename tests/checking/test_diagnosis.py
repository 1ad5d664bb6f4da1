"""A failure names its cause, and never one that it does not have."""

import time

import pytest
import torch
from torch import nn

from pytest_alma import ConversionError, OutputMismatch, register_step
from pytest_alma.conversions import registry
from pytest_alma.worker import loading

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.arange(32.0).view(4, 8) / 10
CAUSES = ("keeps state", "random numbers", "cannot take this model in", "baked in a value", "baked in the shape")


@pytest.fixture
def failure(measure):
    def run(name, model, batches, cause, **settings):
        with pytest.raises((ConversionError, OutputMismatch)) as caught:
            measure(name, model, batches, **{"isolate": False, **settings})
        message = str(caught.value)
        assert [known for known in CAUSES if known in message] == ([cause] if cause else [])
        return message

    return run


class Smooths(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(8))
        self.register_buffer("offset", torch.ones(8))

    def forward(self, x):
        return x + self.offset + self.level.mul_(0.9).add_(x.mean(0))


class Counts(nn.Module):
    calls = 0

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        self.calls += 1
        return x + self.weight * self.calls


def test_state_in_a_buffer_is_named(failure):
    assert "and changes 0.level." in failure("ONNX_CPU", nn.Sequential(Smooths()), [X], "keeps state", isolate=True)


def test_state_in_an_attribute_is_named(failure):
    assert "and changes calls." in failure("JIT_TRACE", Counts(1), [X], "keeps state")


def test_a_clock_is_not_called_state(failure):
    assert "does not repeat itself" in failure("JIT_TRACE", lambda x: (x + 1, str(time.perf_counter_ns())), [X], None)


def test_nan_is_not_called_state(failure):
    assert failure("JIT_TRACE", lambda x: x * torch.nan, [X], None).endswith("or set check=False")


def test_random_outputs_are_named(failure):
    failure("ONNX_CPU", lambda x: x + torch.rand_like(x), [X], "random numbers")


def test_a_type_that_the_runtime_lacks_is_named(failure):
    model, batch = nn.Conv2d(1, 1, 3).double(), torch.randn(2, 1, 8, 8).double()
    message = failure("ONNX_CPU", model, [batch], "cannot take this model in")
    assert message.startswith("ONNX_CPU cannot take this model in float64, and converts it in float32.")


def test_an_operator_that_an_exporter_lacks_is_not_blamed_on_the_type(failure):
    message = failure("ONNX_CPU", lambda x: torch.fft.rfft(x).abs(), [X.double()], None, explains=True)
    assert "fft_rfft" in message
    assert message.endswith(". ONNX+DYNAMO_EXPORT converts this model")


def test_complex_inputs_are_named(failure):
    assert "no complex inputs" in failure("ONNX+DYNAMO_EXPORT", lambda x: x.abs(), [X * 1j], None)


@pytest.mark.parametrize(
    "model", [lambda x: x.reshape(len(x), 2, 4), lambda x: x / len(x)], ids=["an error", "a wrong output"]
)
def test_a_baked_in_shape_is_named(failure, model):
    message = failure("ONNX_CPU", model, [X, X[:3]], "baked in the shape", dynamic_shapes=True)
    assert "right for 4x8 and wrong for 3x8" in message


def test_a_baked_in_branch_is_named(failure):
    failure("JIT_TRACE", lambda x: x * 2 if x.sum() > 0 else x * 3, [X, -X], "baked in a value")


@pytest.fixture
def own_steps(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_a_step_that_fails_only_on_dynamic_shapes_says_so(failure, own_steps):
    def convert(model, context):
        assert not any(context.dynamic_dimensions)
        return model

    register_step("STATIC", convert, fixes_shapes=True, supports_dynamic_shapes=True)
    assert "Set dynamic_shapes=False" in failure("STATIC", nn.ReLU(), [X, X[:3]], None, dynamic_shapes=True)


def test_a_broken_step_gets_no_excuse(failure, own_steps):
    """The model has a counter that its outputs ignore, float64 inputs and several shapes."""
    traits = {"produces": "finished", "fixes_shapes": True, "supports_dynamic_shapes": True}
    register_step("BROKEN", lambda model, context: lambda x: model(x) + (len(x) == 3), **traits)
    failure("BROKEN", Counts(0), [X.double(), X[:3].double()], None, dynamic_shapes=True)


def test_a_conversion_that_passes_loads_no_further_model(measure, monkeypatch):
    loads, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *given: loads.append(1) or load(*given))
    measure("JIT_TRACE", nn.ReLU(), [X.double()], isolate=False)
    assert len(loads) == 2
