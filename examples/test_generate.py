"""Text generation with SmolLM2, in transformers and in three engines that are built for it."""

import pytest

transformers = pytest.importorskip("transformers", reason='pip install "pytest-alma[examples]"')

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.mark.conversions(
    "EAGER", "STATIC_CACHE", "TORCHAO_INT8_WEIGHT_ONLY", "LLAMA_CPP_Q8_0", "ONNX_GENAI", "CTRANSLATE2_INT8"
)
def test_chat(alma):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    alma.generate(model, tokenizer, [CHAT], max_new_tokens=32, max_time_to_first_token="2s")
