"""One model on two ranks: pytest examples/test_ranks.py --alma-report"""

import pytest
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The night train to the coast was late again.",
    "Which shelf holds the atlases?",
    "It rained.",
    "Mind the gap.",
]


@pytest.fixture(scope="module")
def batches():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return [tokenizer([text] * 8, padding="max_length", max_length=32, return_tensors="pt") for text in TEXTS]


@pytest.mark.conversions("EAGER")
@pytest.mark.conversions("DDP", "FSDP", "TENSOR_PARALLEL", "PIPELINE", processes=2)
def test_embed(alma, batches):
    alma.run(transformers.AutoModel.from_pretrained(NAME), batches)
