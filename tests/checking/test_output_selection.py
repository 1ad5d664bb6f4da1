"""What the output check leaves out, and that the run says so."""

import pytest
import torch
import transformers
from torch import nn

from pytest_alma import OutputMismatch, register_step, settings
from pytest_alma.conversions import registry
from pytest_alma.errors import UsageError
from pytest_alma.jobs.calls import Call

SIZE = 4  # of every dimension, so that shapes tell nothing
MASK = (torch.arange(SIZE) < torch.tensor([[4], [2], [3], [1]])).long()
IDS = torch.arange(1, 17).view(SIZE, SIZE) * MASK


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(17, SIZE)

    def forward(self, input_ids, attention_mask):
        hidden = self.embedding(input_ids)
        classes = (hidden * attention_mask[..., None]).sum(1)
        return {"hidden": hidden, "first": hidden.transpose(0, 1), "classes": classes, "mean": hidden.mean(1)}


@pytest.fixture
def spoilt(measure, monkeypatch):
    """Check a conversion that applies `spoil` to the model's outputs."""
    monkeypatch.setattr(registry, "_registered", {})

    def run(model, batch, spoil, **given):
        def convert(model, context):
            def call(*args, **kwargs):
                outputs = model(*args, **kwargs)
                spoil(outputs)
                return outputs

            return call

        register_step("SPOIL", convert)
        return measure("SPOIL", model, [batch, batch], isolate=False, **settings.checked(given))

    return run


def spoil_at(name, where):
    def spoil(outputs):
        outputs[name] = outputs[name].clone()
        outputs[name][where] += 5

    return spoil


@pytest.mark.parametrize("batch", [Call((IDS, MASK), {}), {"input_ids": IDS, "attention_mask": MASK}])
@pytest.mark.parametrize(("name", "hidden"), [("hidden", MASK == 0), ("first", MASK.T == 0)])
def test_hidden_positions_are_left_out(spoilt, batch, name, hidden):
    result = spoilt(Tagger(), batch, spoil_at(name, hidden))
    assert (result.output_error, result.worst_output) == (0, None)
    assert "did not compare the positions that attention_mask hides in output.hidden, output.first" in result.notes


@pytest.mark.parametrize(("name", "where"), [("hidden", (1, 1)), ("classes", MASK == 0), ("mean", MASK == 0)])
def test_visible_positions_and_outputs_that_only_have_the_masks_shape_are_compared(spoilt, name, where):
    with pytest.raises(OutputMismatch, match=f"output.{name} has a relative error") as caught:
        spoilt(Tagger(), Call((IDS, MASK), {}), spoil_at(name, where))
    assert caught.value.result.worst_output == f"output.{name}"


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), {"input_ids": IDS, "attention_mask": MASK}


def spoil_cache(outputs):
    outputs.past_key_values.layers[0].keys.neg_()


def test_a_cache_does_not_fail_a_lossy_conversion(spoilt):
    cache, padding = spoilt(*gpt2(), spoil_cache, tolerance=0.05).notes[-2:]
    assert cache.startswith("did not compare the key-value cache, output.")
    assert padding == "did not compare the positions that attention_mask hides in output.logits"


@pytest.mark.parametrize("given", [{}, {"tolerance": 0.05, "outputs": ["logits", "past_key_values"]}])
def test_a_cache_is_compared_at_full_precision_or_when_named(spoilt, given):
    with pytest.raises(OutputMismatch, match=r"layers\[0\].keys"):
        spoilt(*gpt2(), spoil_cache, **given)


def nested(x):
    return {"logits": x + 1, "logits_2": x + 2, "states": [x + 3, x + 4], "odd key": x + 5}


@pytest.mark.parametrize("name", ["logits", "output.logits", "states", "states[1]", "odd key"])
def test_only_the_chosen_outputs_are_compared(spoilt, name):
    result = spoilt(nested, torch.ones(2, 2), spoil_at("logits_2", 0), outputs=[name])
    assert result.output_error == 0
    assert result.notes[-1].startswith(f"compared only the outputs {name}, and not output.logits")
    with pytest.raises(OutputMismatch, match="logits_2"):
        spoilt(nested, torch.ones(2, 2), spoil_at("logits_2", 0), outputs=[name, "logits_2"])


def test_a_position_names_an_output(spoilt):
    result = spoilt(lambda x: [x + 1, x + 2], torch.ones(2, 2), spoil_at(0, 0), outputs=1)
    assert result.notes[-1] == "compared only the outputs 1, and not output[0]"


@pytest.mark.parametrize("conversion", ["EAGER", "FP16"])
def test_a_name_that_matches_nothing_lists_the_names(measure, conversion):
    with pytest.raises(UsageError, match=r"'logit'.*mean 'logits'.*are: logits, logits_2, states, odd key\.$"):
        measure(conversion, nested, [torch.ones(2, 2)], outputs=("states", "logit"), isolate=False)


def test_the_setting_as_text_and_its_wrong_values():
    assert settings.from_text("outputs", "logits, Pooled 0") == ("logits", "Pooled", "0")
    for wrong in ([], "", [None], -1, True):
        with pytest.raises(UsageError, match="outputs must be one or more names"):
            settings.checked({"outputs": wrong})
