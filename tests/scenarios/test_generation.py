"""Generation in real workers."""

import time

import pytest
import torch
import transformers
import zoo

from pytest_alma import ConversionError, LimitExceeded, OutputMismatch, lazyload, register_step
from pytest_alma.conversions import registry
from pytest_alma.conversions.selectors import parse
from pytest_alma.errors import Unavailable, UsageError
from pytest_alma.saved.transformers_engine import TransformersEngine
from pytest_alma.scenarios.generation.prompts import Prompts
from pytest_alma.session.experiment import Experiment
from pytest_alma.settings import Settings

PROMPTS = [[3, 4, 5, 6], [7, 8], [9, 10, 11, 12, 13, 14]]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def generate(measure, monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))

    def run(name, model, prompts=PROMPTS, tokenizer=None, new_tokens=6, **settings):
        return measure(name, model, Prompts(tokenizer, prompts, new_tokens), scenario="generation", **settings)

    return run


def pause(_, __, kwargs):
    time.sleep(0.08 if kwargs["input_ids"].shape[1] > 1 else 0.02)


def test_the_prompt_and_decoding_are_timed_apart_and_every_new_token_counts(generate):
    model = zoo.llama()
    model.generation_config.eos_token_id = list(range(96))
    model.register_forward_pre_hook(pause, with_kwargs=True)
    result = generate("EAGER", model, PROMPTS[:2], new_tokens=4, timed=True, batch_size=2, warmup=0, check=False)
    assert result.inputs == ("2 prompts of 2 to 4 tokens, 4 new",)
    first, later = result.time_to_first_token.mean, result.time_per_token.mean
    assert (first > 0.08, later > 0.02) == (True, True)
    assert first + 3 * later == pytest.approx(result.latency.mean, rel=0.1)
    assert result.throughput == pytest.approx(8 / result.latency.mean)


@pytest.mark.parametrize(
    ("name", "build", "evidence"),
    [
        ("STATIC_CACHE", zoo.llama, "StaticCache of 11 tokens"),
        pytest.param("STATIC_CACHE", zoo.t5, "StaticCache of 6 tokens", marks=pytest.mark.slow),
        pytest.param("AUTOCAST_BF16", zoo.t5, "give bfloat16", marks=pytest.mark.slow),
        pytest.param("TORCHAO_INT8_WEIGHT_ONLY", zoo.llama, "15 of 15 layers", marks=pytest.mark.slow),
        pytest.param("STATIC_CACHE+COMPILE_INDUCTOR_DEFAULT", zoo.llama, "5 compiled graphs", marks=pytest.mark.slow),
    ],
)
def test_torch_conversions_generate(generate, name, build, evidence):
    def likelihood(model):
        text = model.generate(torch.tensor([[5, 6, 7], [8, 9, 10]]), max_new_tokens=4)
        return -model(text, labels=text).loss

    result = generate(name, lazyload(build), timed=True, batch_size=2, metric=likelihood)
    assert evidence in " ".join(result.evidence)
    assert result.token_agreement > 0.8
    assert result.metric == pytest.approx(result.reference_metric, rel=0.1)
    assert [phase.speedup > 0 for phase in result.phases.values()] == [True, True]
    assert not result.recompiles


class OffByOne(TransformersEngine):
    def generate(self, prompts, new_tokens, on_step):
        return [row[1:] for row in super().generate(prompts, new_tokens + 1, on_step)]


class StopsEarly(TransformersEngine):
    def generate(self, prompts, new_tokens, on_step):
        return super().generate(prompts, 2, on_step)


@pytest.mark.parametrize(
    ("engine", "error", "message"),
    [(OffByOne, OutputMismatch, "not the likeliest"), (StopsEarly, ConversionError, "made 2 tokens")],
)
def test_a_fault_in_the_timed_path_alone_fails(generate, engine, error, message):
    register_step("FAULTY", lambda model, _: engine(model), precision="int4")
    with pytest.raises(error, match=message):
        generate("FAULTY", zoo.llama())


class Remembering(TransformersEngine):
    def generate(self, prompts, new_tokens, on_step):
        seen = vars(self).setdefault("seen", [])
        time.sleep(0 if seen[-1:] == [prompts] else 0.05)
        seen.append(prompts)
        return super().generate(prompts, new_tokens, on_step)


@pytest.mark.slow
def test_an_engine_that_keeps_the_last_prompt_gains_nothing_by_it(generate):
    register_step("REMEMBERING", lambda model, _: Remembering(model))
    result = generate("REMEMBERING", zoo.llama(), [list(range(3, 23))], timed=True, warmup=1, check=False)
    assert result.time_to_first_token.p50 > 0.05


@pytest.mark.slow
def test_limits_and_callers(generate):
    with pytest.raises(LimitExceeded, match=r"p99 time to first token is .* above max_time_to_first_token") as missed:
        generate("STATIC_CACHE", zoo.llama(), timed=True, callers=2, max_time_to_first_token=1e-6)
    assert missed.value.result.token_agreement == 1

    def blurred(model, _):
        model.lm_head.weight.data += 0.1 * torch.randn(96, 32, generator=torch.Generator().manual_seed(0))
        return model

    register_step("BLURRED", blurred, precision="int4")
    with pytest.raises(LimitExceeded, match=r"token agreement is .*, below min_token_agreement=0\.99"):
        generate("BLURRED", zoo.llama(), min_token_agreement=0.99)


def test_what_cannot_generate_says_so(generate, measure):
    with pytest.raises(Unavailable, match="ONNX_CPU cannot generate text"):
        generate("ONNX_CPU", zoo.llama())
    with pytest.raises(Unavailable, match=r"it is for alma\.generate"):
        measure("STATIC_CACHE", *zoo.cnn())
    with pytest.raises(UsageError, match="do not fit the model's 64 positions"):
        generate("EAGER", zoo.llama(), new_tokens=60)
    with pytest.raises(UsageError, match="a transformers model that can generate"):
        generate("EAGER", zoo.llama().model)


class Adapted(torch.nn.Module):
    """As PEFT's model, whose `generate` never calls its `forward`."""

    def __init__(self):
        super().__init__()
        self.inner = zoo.llama()

    def __getattr__(self, name):
        return self._modules.get(name) or getattr(self._modules["inner"], name)

    def forward(self, **inputs):
        return self.inner(**inputs)

    def get_base_model(self):
        return self.inner


def test_a_step_that_generate_would_leave_out_is_not_reported_as_run(generate):
    with pytest.raises(UsageError, match=r"not a Adapted\. Pass model\.merge_and_unload"):
        generate("AUTOCAST_BF16", lazyload(Adapted))
    with pytest.raises(Unavailable, match="STATIC_CACHE would do nothing"):
        generate("STATIC_CACHE+CTRANSLATE2", zoo.llama())


def test_transformers_is_imported_before_the_memory_of_a_lazy_model_is_counted(pool):
    experiment = Experiment(parse("EAGER"), Settings(), lazyload(zoo.llama), Prompts(None, PROMPTS, 2), "generation")
    with experiment.packed(pool) as job:
        assert "transformers.modeling_utils" in job.origin.imports


def test_a_model_that_keeps_no_cache_is_pointed_out(generate):
    assert "use_cache=False" in generate("EAGER", zoo.llama(use_cache=False), PROMPTS[:1]).notes[0]


def interleaved_rotary_layout(model, _):
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight.data = weight.data.unflatten(0, (-1, 2, 32)).transpose(1, 2).reshape(weight.shape)
    return model


@pytest.mark.slow
def test_a_wrong_rotary_layout_fails_on_a_trained_model_even_as_int4(generate):
    register_step("WRONG_LAYOUT", interleaved_rotary_layout, precision="int4")
    model = lazyload(transformers.AutoModelForCausalLM.from_pretrained, SMOL, dtype="float32")
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    with pytest.raises(OutputMismatch, match="KL divergence") as failure:
        generate("WRONG_LAYOUT", model, chat, transformers.AutoTokenizer.from_pretrained(SMOL), new_tokens=16)
    assert failure.value.result.inputs == ("1 prompt of 36 tokens, 16 new",)
