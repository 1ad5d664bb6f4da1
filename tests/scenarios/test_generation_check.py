"""The parts of a generation that need no worker."""

import math

import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st

from pytest_alma.errors import UsageError
from pytest_alma.saved.engine_as_model import AsModel
from pytest_alma.saved.token_rows import padded, visible
from pytest_alma.saved.transformers_engine import TransformersEngine
from pytest_alma.scenarios import GENERATION
from pytest_alma.scenarios.generation import checking
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.settings import Settings

LOOSE = checking.Bounds(math.inf, math.inf)
PROMPTS = [[3, 4, 5, 6], [7, 8]]
seeds = st.integers(0, 2**31)


def logits(seed):
    return 3 * torch.randn(2, 5, 30, generator=torch.Generator().manual_seed(seed))


@given(seeds)
def test_the_figures_are_those_of_their_definitions(seed):
    given_, right = logits(seed), logits(seed) + logits(seed + 1) / 4
    found = checking.compare([given_], [right], LOOSE)
    p, q = (torch.distributions.Categorical(logits=one.double()) for one in (right, given_))
    assert found.kl_divergence == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item())
    assert found.token_agreement == pytest.approx((given_.argmax(2) == right.argmax(2)).float().mean().item())
    a, b = (one - one.mean(2, keepdim=True) for one in (given_, right))
    assert found.error == pytest.approx(((a - b).norm() / b.norm()).item(), rel=1e-4)


@given(seeds)
def test_log_probabilities_are_as_good_as_logits(seed):
    found = checking.compare([logits(seed).log_softmax(2)], [logits(seed)], checking.BOUNDS["fp32"])
    assert (found.mismatch, found.token_agreement) == (None, 1)


def test_any_token_that_the_unconverted_model_rates_highest_agrees():
    exact = torch.tensor([[[20.0, 20.03, 1.0], [20.0, 19.0, 1.0]]])
    assert checking.compare([exact], [exact.bfloat16().float()], LOOSE).token_agreement == 1
    assert checking.compare([exact[..., [1, 0, 2]]], [exact.bfloat16().float()], LOOSE).token_agreement == 0.5


@pytest.mark.parametrize("scale", [1e-3, 1], ids=["flat", "peaked"])
@pytest.mark.parametrize("precision", [name for name in checking.BOUNDS if name != "int2"])
def test_a_shifted_token_fails_at_every_precision(precision, scale):
    right = scale * logits(0)
    assert checking.compare([right.roll(1, dims=1)], [right], checking.BOUNDS[precision]).mismatch


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_logit_that_is_no_number_fails_without_any_bound(value):
    broken = logits(0)
    broken[1, 2, 3] = value
    assert checking.compare([broken], [logits(0)], LOOSE).mismatch


def test_a_part_of_the_vocabulary_that_both_sides_mask_is_no_fault():
    masked = logits(0).index_fill(2, torch.tensor([1]), -math.inf)
    assert checking.compare([masked], [masked], checking.BOUNDS["fp32"]).mismatch is None
    assert checking.regret(masked, masked.argmax(2).tolist()) == 0


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=5), min_size=1, max_size=4), st.booleans())
def test_padding_comes_off_again(prompts, left):
    assert visible(**padded(prompts, left=left)) == prompts


@pytest.mark.parametrize("build", [zoo.llama, zoo.t5])
def test_an_engine_stands_in_for_its_model(build):
    model = build().eval()
    batch = padded(PROMPTS, left=build is zoo.llama)
    free = model.generate(**batch, max_new_tokens=6, do_sample=False, eos_token_id=None)
    options = {"max_new_tokens": 6, "eos_token_id": free[0, -4].item(), "pad_token_id": 0}
    stand_in = AsModel(TransformersEngine(model), model.config, model.generation_config)
    assert torch.equal(stand_in.generate(**batch, **options), model.generate(**batch, **options))
    text = torch.tensor([[5, 6, 7, 8, 9]])
    assert stand_in(text, labels=text).loss.item() == pytest.approx(model(text, labels=text).loss.item(), rel=1e-4)
    options = {"max_new_tokens": 3, "num_beams": 4}
    assert torch.equal(stand_in.generate(**batch, **options), model.generate(**batch, **options))


def test_neither_the_end_token_nor_a_penalty_of_the_model_changes_the_tokens():
    model = zoo.llama().eval()
    text = torch.tensor(PROMPTS[:1])
    for _ in range(8):
        text = torch.cat([text, model(text).logits[:, -1:].argmax(2)], dim=1)
    greedy = text[:, 4:].tolist()
    model.generation_config.update(eos_token_id=greedy[0][1], suppress_tokens=greedy[0][2:], num_beams=3)
    assert TransformersEngine(model).generate(PROMPTS[:1], 8, lambda: None) == greedy


@pytest.mark.parametrize(
    ("prompts", "new_tokens", "settings", "message"),
    [
        ([], 4, {}, "there are no prompts"),
        ([[]], 4, {}, "prompt 1 has no tokens"),
        ([[1], 2.5], 4, {}, "prompt 2 is 2.5"),
        ({"input_ids": [[1]]}, 4, {}, "prompts must be a list, not a dict"),
        (["Hi"], 4, {}, "the tokenizer is a NoneType"),
        ([[1]], 0, {}, "max_new_tokens must be a whole number"),
        ([[1]], 4, {"samples_per_call": 4}, "counts the new tokens itself"),
    ],
)
def test_bad_prompts_are_named(prompts, new_tokens, settings, message):
    with pytest.raises(UsageError, match=message):
        packed(Prompts(None, prompts, new_tokens), Settings(**settings))


def packed(prompts, settings):
    GENERATION.vet(settings)
    return GENERATION.packed(None, prompts, settings, calibrates=False)
