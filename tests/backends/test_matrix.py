"""The catalogue on real backends, through the plugin. Select with `-m matrix`, `-m steps` or `-m pretrained`.

`--alma-check-only`, `--alma-select` and `--alma-device` apply as in any other suite.
"""

from functools import partial

import language_models
import pytest
import torch
import transformers
import zoo

from pytest_alma import lazyload
from pytest_alma.conversions import availability, selectors

pytestmark = pytest.mark.conversions("*", max_time=0.5)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["cnn", "encoder"])
def test_small(alma, name):
    alma.run(*getattr(zoo, name)())


@pytest.mark.matrix
@pytest.mark.conversions([one.name for one in selectors.select("@generation") if one.scenarios == {"generation"}])
@pytest.mark.parametrize("name", ["llama"])
def test_small_generation(alma, name):
    model = language_models.model(name, hidden_size=256, intermediate_size=256, initializer_range=0.05)
    alma.generate(
        model, language_models.tokenizer(), ["The sky is blue", "In the hills"], max_new_tokens=8, batch_size=2
    )


@pytest.mark.matrix
@pytest.mark.conversions([one.name for one in selectors.select("@training") if one.scenarios == {"training"}])
@pytest.mark.parametrize("name", ["cnn"])
def test_small_training(alma, name):
    alma.train(*getattr(zoo, name)(), loss=lambda model, images: model(images).square().mean())


def one_row_per_step():
    """For each step that runs on a CPU, the shortest listed chain that has it. JAX runs under an older torch."""
    rows = {}
    suitable = (one for one in selectors.select("*") if all(map(availability.suits_torch, one.steps)))
    for conversion in sorted(suitable, key=lambda conversion: len(conversion.steps)):
        for step in conversion.steps if "cpu" in conversion.devices and "inference" in conversion.scenarios else ():
            rows.setdefault(step.name, conversion.name)
    return list(rows.values())


@pytest.mark.steps
@pytest.mark.conversions(one_row_per_step())
def test_each_step(alma):
    alma.run(*zoo.cnn())


def text_model(kind, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["The night train to the coast was late again.", "Which shelf holds the atlases?"]
    return kind.from_pretrained(name), [tokenizer(texts, padding="max_length", max_length=16, return_tensors="pt")]


def minilm():
    return text_model(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")


def distilgpt2():
    return text_model(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")


def resnet50():
    coarse = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(coarse, size=128, mode="bicubic")
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), [images]


@pytest.fixture(scope="module", params=[minilm, resnet50, distilgpt2])
def pretrained(request):
    return request.param()


@pytest.mark.pretrained
def test_pretrained(alma, pretrained):
    alma.run(*pretrained)


@pytest.mark.pretrained
@pytest.mark.conversions("EAGER", "LLAMA_CPP_*", "ONNX_GENAI*", "CTRANSLATE2*")
@pytest.mark.parametrize("name", ["smollm2"])
def test_pretrained_generation(alma, name):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = lazyload(partial(transformers.AutoModelForCausalLM.from_pretrained, source, dtype="float32"))
    questions = ["Why is the sky blue?", "Write a Python function that reverses a list.", "Plan a day in Lisbon."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    alma.generate(model, transformers.AutoTokenizer.from_pretrained(source), chats, max_new_tokens=64)
