"""A sentence encoder, called with its tokenizer's output."""

import pytest

transformers = pytest.importorskip("transformers", reason='pip install "pytest-alma[examples]"')

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The train to the coast leaves at a quarter past nine.",
    "How do I reset the password of my account?",
    "Bread rises more slowly in a cold kitchen, and tastes the better for it.",
    "The committee put off its vote until the spring.",
    "Where is the nearest pharmacy that is open at night?",
    "A heron stood in the shallows and waited.",
    "This laptop's battery lasts about eleven hours.",
    "She repaired the fence before the storm came.",
]


@pytest.fixture(scope="module")
def encoder():
    return transformers.AutoModel.from_pretrained(NAME)


@pytest.fixture(scope="module")
def tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return tokenizer(SENTENCES, padding="max_length", max_length=32, return_tensors="pt")


@pytest.mark.conversions(
    "EAGER",
    "JIT_TRACE",
    "ONNX_CPU",
    "EXPORT+AOT_INDUCTOR",
    "COMPILE_INDUCTOR_DEFAULT",
    "COMPILE_CUDAGRAPHS",
)
def test_minilm(alma, encoder, tokens):
    alma(encoder, **tokens)
