"""Models that alma.generate saves load again, and their snippets run."""

import language_models
import pytest
import torch
import transformers
from language_models import case

import pytest_alma
from pytest_alma.errors import UsageError
from pytest_alma.jobs.prompts import Prompts

TEXT = "The sky is blue"


def generate(measure, name, model, words, folder, prompts=(TEXT,)):
    return measure(name, model, Prompts(words, prompts, 6), scenario="generation", save=folder)


@pytest.mark.parametrize(
    ("name", "kind", "file"),
    [
        case("CTRANSLATE2", "gpt2", "model.bin", slow=True),
        case("CTRANSLATE2_INT8", "t5", "model.bin", slow=True),
        case("ONNX_GENAI", "llama", "genai_config.json", slow=True),
        case("LLAMA_CPP_Q8_0", "llama", "model.gguf"),
        case("TORCHAO_INT8_WEIGHT_ONLY+STATIC_CACHE", "llama", "model.safetensors", slow=True),
        case("AUTOCAST_BF16", "t5", "model.safetensors", slow=True),
    ],
)
def test_a_saved_model_generates_alike_through_load_and_through_its_snippet(
    name, kind, file, measure, tmp_path, torch_as_it_was
):
    def blank():
        return type(original)(original.config) if file.endswith("safetensors") else None

    original = language_models.model(kind, **({"n_positions": 128} if kind == "gpt2" else {}))
    result = generate(measure, name, original, language_models.tokenizer(), tmp_path)
    (folder,) = tmp_path.iterdir()
    assert (result.artifact, (folder / file).exists()) == (str(folder), True)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert prompt == language_models.tokenizer().encode(TEXT)
    loaded = pytest_alma.load(folder, blank())
    tokens = loaded.generate(torch.tensor([prompt]), max_new_tokens=4)[0, -4:].tolist()
    right = language_models.logits(original, prompt, tokens)
    assert language_models.error(loaded.engine.read(prompt, tokens), right) < 0.1
    variables = {"prompt": prompt, "model": blank()}
    exec(result.snippet, variables)
    assert variables["tokens"][:4] == tokens
    assert len(result.snippet.splitlines()) <= 6
    if blank():
        with pytest.raises(UsageError, match="holds only weights"):
            pytest_alma.load(folder)


@pytest.mark.slow
def test_prompts_of_ids_need_no_tokenizer_and_an_unchanged_model_says_why_it_has_no_file(measure, tmp_path):
    model = language_models.model("llama")
    saved = generate(measure, "ONNX_GENAI", model, None, tmp_path, [[1, 2, 3]])
    ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(pytest_alma.load(saved.artifact)(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
    unsaved = generate(measure, "STATIC_CACHE", model, None, tmp_path, [[1, 2, 3]])
    assert unsaved.artifact is None
    assert any(note.startswith("not saved: the model still has your own code") for note in unsaved.notes)
