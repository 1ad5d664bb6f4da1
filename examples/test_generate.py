"""Text generation with distilgpt2, in tokens per second."""

import pytest

transformers = pytest.importorskip("transformers", reason='pip install "pytest-alma[examples]"')

NAME = "distilbert/distilgpt2"
NEW_TOKENS = 16


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME)


@pytest.fixture(scope="module")
def prompt():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return tokenizer("One, two, three, four, five, six, seven,", return_tensors="pt")


# The cache grows with each token, so the compiled model needs dynamic shapes.
# The output error is the share of tokens that differ from the unconverted model's.
@pytest.mark.conversions(
    "EAGER",
    "COMPILE_INDUCTOR_DEFAULT",
    "TORCHAO_INT8_WEIGHT_ONLY",
    samples_per_call=NEW_TOKENS,
    dynamic_shapes=True,
)
def test_generate(alma, model, prompt):
    alma(
        model.generate,
        **prompt,
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=model.config.eos_token_id,
    )
