"""Models that alma.generate saves load again, and their snippets run."""

from pathlib import Path

import language_models
import pytest
import torch
import transformers
from language_models import END, case

import pytest_alma
from pytest_alma.conversions import registry
from pytest_alma.errors import UsageError
from pytest_alma.saved.loading import verify
from pytest_alma.scenarios.generation.prompts import Prompts

TEXT = "The sky is blue"
SECOND_END, PENALTY, FORCED = {}, {"repetition_penalty": 2.5}, {"forced_bos_token_id": 77, "num_beams": 2}


def generate(measure, name, model, words, folder, prompts=(TEXT,), **settings):
    return measure(name, model, Prompts(words, prompts, 6), scenario="generation", save=folder, **settings)


def run(snippet, prompt, model=None):
    variables = {"prompt": prompt, "model": model}
    exec(snippet, variables)
    return variables["tokens"]


@pytest.mark.parametrize(
    ("name", "kind", "file", "settings", "needs_load"),
    [
        case("CTRANSLATE2", "gpt2", "model.bin", SECOND_END, False, slow=True),
        case("CTRANSLATE2_INT8", "t5", "model.bin", SECOND_END, False, slow=True),
        case("ONNX_GENAI", "llama", "genai_config.json", PENALTY, False, slow=True),
        case("LLAMA_CPP_Q8_0", "llama", "model.gguf", SECOND_END, False),
        case("TORCHAO_INT8_WEIGHT_ONLY+STATIC_CACHE", "llama", "model.safetensors", PENALTY, True, slow=True),
        case("AUTOCAST_BF16", "t5", "model.safetensors", FORCED, True, slow=True),
    ],
)
def test_a_saved_model_generates_alike_through_load_and_through_its_snippet(
    name, kind, file, settings, needs_load, measure, tmp_path, torch_as_it_was
):
    def blank():
        return type(original)(original.config) if file.endswith("safetensors") else None

    changes = {"gpt2": {"n_positions": 128}, "t5": {"initializer_factor": 2.0}}.get(kind, {})
    original, words = language_models.model(kind, **changes), language_models.tokenizer()
    prompt, start = words.encode(TEXT), 1 if kind == "t5" else len(words.encode(TEXT))
    original.generation_config.update(**settings)
    right = original.generate(torch.tensor([prompt]), max_new_tokens=2)[0, start:]
    original.generation_config.eos_token_id = ends = [END, right[-1]]
    right = original.generate(torch.tensor([prompt]), max_new_tokens=64)[0, start:].tolist()
    result = generate(measure, name, original, words, tmp_path, min_token_agreement=0.5)
    (folder,) = tmp_path.iterdir()
    assert (result.artifact, (folder / file).exists()) == (str(folder), True)
    assert prompt == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == ends
    assert any("timed without the model's own" in note for note in result.notes) == bool(settings)
    assert verify(folder, blank())
    loaded = pytest_alma.load(folder, blank())
    assert (
        language_models.error(loaded.engine.read(prompt, right), language_models.logits(original, prompt, right)) < 0.1
    )
    assert ("pytest_alma.load" in result.snippet, len(result.snippet.splitlines()) <= 10) == (needs_load, True)
    assert run(result.snippet, prompt, blank()) == right
    # The last of these hold the end token, which is also the padding.
    for other in (prompt, [9], [END, 8, END, 7], [8, END]):
        ids = torch.tensor([other])
        written = loaded.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=64)[0].tolist()
        assert run(result.snippet, other, blank())[:4] == written[1 if kind == "t5" else len(other) :][:4]
    if blank():
        with pytest.raises(UsageError, match="holds only weights"):
            pytest_alma.load(folder)
    elif name in ("CTRANSLATE2", "ONNX_GENAI"):
        with pytest.raises(AssertionError, match="too long: the model has"):
            run(result.snippet, [5] * 500)


def test_a_folder_of_the_last_release_applies_the_penalty_that_it_has_always_held(torch_as_it_was):
    loaded = pytest_alma.load(Path(__file__).parents[1] / "samples" / "generator-0.1.0")
    assert loaded.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8).tolist() == [
        [1, 2, 3, 6, 18, 7, 13, 12, 19, 20, 21]
    ]


@pytest.mark.slow
def test_the_agreement_is_also_that_of_the_text_with_the_models_own_settings(measure, monkeypatch):
    """The step mixes up all tokens but the likeliest, which plain greedy decoding never shows."""

    def mixed_up(_, __, logits):
        return logits.where(logits == logits.amax(-1, keepdim=True), logits.amin(-1, keepdim=True) - logits.sigmoid())

    def step(model, _):
        model.lm_head.register_forward_hook(mixed_up)
        return model

    def written(model):
        return model.generate(torch.tensor([[5, 6]]), max_new_tokens=1)[0, -1]

    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    pytest_alma.register_step("MIXED_UP", step)
    model, prompts = language_models.model("llama"), [[5, 6], [7]]
    model.generation_config.update(suppress_tokens=list(range(200)), forced_eos_token_id=250)
    result = generate(measure, "MIXED_UP", model, None, None, prompts, tolerance=10, metric=written, batch_size=2)
    assert result.token_agreement < 0.7
    assert result.metric == result.reference_metric == 250


@pytest.mark.slow
def test_prompts_of_ids_need_no_tokenizer_and_an_unchanged_model_says_why_it_has_no_file(measure, tmp_path):
    model = language_models.model("llama")
    saved = generate(measure, "ONNX_GENAI", model, None, tmp_path, [[1, 2, 3]])
    ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(pytest_alma.load(saved.artifact)(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
    unsaved = generate(measure, "STATIC_CACHE", model, None, tmp_path, [[1, 2, 3]])
    assert unsaved.artifact is None
    assert any(note.startswith("not saved: the model still has your own code") for note in unsaved.notes)
