"""Tiny untrained models of the architectures that the engines take, and a way to convert them in this process."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import pytest
import tokenizers
import torch
import transformers

from pytest_alma.conversions.selectors import parse
from pytest_alma.jobs.calls import Call
from pytest_alma.jobs.job import Job
from pytest_alma.saved.token_rows import padded
from pytest_alma.scenarios.generation.generating import Generating
from pytest_alma.settings import Settings
from pytest_alma.system import machine
from pytest_alma.worker import models
from pytest_alma.worker.context import BuildInputs, Context
from pytest_alma.worker.observations import BuildReport

VOCABULARY = 320  # more than the tokenizer has, as is usual
END = 0
_TEXT = "The sky is blue because the air scatters blue light, and it's 100 times thinner in the hills. " * 3
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 512}

_COMPILED = pytest.mark.skipif(not machine.installed_version("llama-cpp-python"), reason='pip install ".[llama-cpp]"')
NEEDS_LLAMA_CPP = [pytest.mark.slow, _COMPILED]


def case(name, *others, slow=False):
    """Parameters that begin with a conversion's name."""
    marks = NEEDS_LLAMA_CPP if "LLAMA_CPP" in name else [pytest.mark.slow] if slow else []
    return pytest.param(name, *others, marks=marks)


def tokenizer(splitter=None):
    bytes_first = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([splitter, bytes_first]) if splitter else bytes_first
    made.decoder = tokenizers.decoders.ByteLevel()
    options = {"special_tokens": ["<|end|>"], "initial_alphabet": bytes_first.alphabet(), "show_progress": False}
    made.train_from_iterator([_TEXT], tokenizers.trainers.BpeTrainer(vocab_size=310, **options))
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<|end|>", chat_template=template)


def model(kind, **changes):
    """Its norms and biases are random too, so that leaving one out shows."""
    torch.manual_seed(0)
    common = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    if kind == "t5":
        sizes = {"d_model": 64, "d_ff": 128, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 5}
        made = transformers.T5ForConditionalGeneration(transformers.T5Config(**common | sizes | changes))
    else:
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
        if kind != "gpt2":
            sizes = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(kind, **common | sizes | {"initializer_range": 0.15} | changes)
        made = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        made.get_input_embeddings().weight[END].normal_(std=0.15)
        for weight in made.parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
    return made.eval()


class _JobWithSharedCache(Job):
    @property
    def cold_cache_folder(self):
        return self.folder.parent


def converted(name, given, folder, *, words=None, prompts=([1],), longest=32, rows=1, options=None, **settings):
    """The engine, and the context that its step filled. Builds are kept in `folder`."""
    chosen = Settings(**{"threads": 1, "cold_cache": True, **settings})
    job = _JobWithSharedCache(Path(mkdtemp(dir=folder)), name, "cpu", chosen, None, {}, "generation", saves=True)
    (step,) = parse(name).steps
    inputs = BuildInputs.of(job, [step], [Call((), padded(prompts, left=True))], ExitStack())
    inputs = replace(inputs, brief=Generating(given, words or tokenizer(), longest, rows, 8))
    context = Context(inputs, BuildReport(precision=step.precision or models.native_precision(given, ())))
    with torch.no_grad():
        return step.function()(given, context, **{**step.options, **(options or {})}), context


@torch.no_grad()
def logits(given, prompt, continuation):
    if given.config.is_encoder_decoder:
        decoded = torch.tensor([[given.config.decoder_start_token_id, *continuation[:-1]]])
        return given(torch.tensor([prompt]), decoder_input_ids=decoded).logits[0].float()
    return given(torch.tensor([[*prompt, *continuation[:-1]]])).logits[0, len(prompt) - 1 :].float()


@torch.no_grad()
def error(actual, expected):
    actual, expected = (one - one.mean(-1, keepdim=True) for one in (actual, expected))
    return float((actual - expected).norm() / expected.norm())
