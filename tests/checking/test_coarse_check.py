"""A sound 2-bit model is far from the original, and a broken one has to fail all the same."""

import language_models
import pytest
import torch
import zoo

from pytest_alma import OutputMismatch, register_step
from pytest_alma.conversions import registry
from pytest_alma.scenarios.generation.prompts import Prompts


@pytest.fixture(autouse=True)
def _steps(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    @register_step("LOSES_A_BIAS")
    def loses_a_bias(model, context):
        next(layer for layer in model.modules() if getattr(layer, "qweight", None) is not None).bias.zero_()
        return model

    @register_step("ALL_ZERO", precision="int2")
    def all_zero(model, context):
        return lambda x: model(x) * 0


def test_outputs_that_are_lost_fail_where_the_rounding_is_unknown(measure):
    with pytest.raises(OutputMismatch, match="as good as lost"):
        measure("ALL_ZERO", *zoo.mlp())


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["inference", "generation"])
def test_two_bits_are_checked_against_the_same_rounding_in_plain_torch(measure, scenario):
    torch.manual_seed(0)
    given = torch.nn.Sequential(torch.nn.Linear(192, 256), torch.nn.Linear(256, 8)), [torch.randn(4, 192)]
    if scenario == "generation":
        given = language_models.model("gpt2"), Prompts(language_models.tokenizer(), ["The sky is blue"], 4)
    assert measure("OPTIMUM_QUANTO_WI2", *given, scenario=scenario).output_error > 0.1
    with pytest.raises(OutputMismatch, match="against the same rounding in plain torch"):
        measure("OPTIMUM_QUANTO_WI2+LOSES_A_BIAS", *given, scenario=scenario)
