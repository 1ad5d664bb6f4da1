"""On every engine, `generate` writes what transformers writes with the original model, or refuses."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import language_models
import pytest
import torch
import transformers
from language_models import END, NEEDS_LLAMA_CPP, VOCABULARY

from pytest_alma.errors import UnsupportedInput
from pytest_alma.saved import generation_settings
from pytest_alma.saved.engine_as_model import as_model
from pytest_alma.saved.engine_driver import Driver
from pytest_alma.saved.token_rows import padded
from pytest_alma.saved.transformers_engine import TransformersEngine

POSITIONS = 300
BATCHES = (
    [[5, 17, END, 40, 9, 17]],
    [[11]],
    [[5, 17, 40, 9, 101, 7], [11, 12], [3, VOCABULARY - 1, 8]],
    [[4], [6, 7, 8]],
)
# What an engine's own loop does, and what it leaves to transformers. "ends" stands for tokens that the model makes.
OWN_LOOP = (
    {},
    {"eos_token_id": "ends"},
    {"repetition_penalty": 2.5},
    {"repetition_penalty": 0.7, "eos_token_id": None},
    {"repetition_penalty": 1.3, "eos_token_id": "ends", "min_new_tokens": 7},
    {"eos_token_id": "ends", "min_length": 9, "pad_token_id": None},
    {"cache_implementation": "static", "max_new_tokens": None, "max_length": 9},
)
OF_TRANSFORMERS = (
    {"forced_bos_token_id": 77, "forced_eos_token_id": 78, "no_repeat_ngram_size": 2, "eos_token_id": "ends"},
    {"suppress_tokens": "ends", "encoder_repetition_penalty": 1.5, "sequence_bias": {(17, 9): 5.0, (8,): -torch.inf}},
    {"sequence_bias": [[[VOCABULARY - 1], 4.0]], "repetition_penalty": 1.2},
    {"do_sample": True, "temperature": 0.7, "top_k": 5, "num_return_sequences": 2, "eos_token_id": "ends"},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "eos_token_id": "ends"},
)


@pytest.fixture(
    scope="module",
    params=[
        ("CTRANSLATE2", "llama"),
        pytest.param(("CTRANSLATE2", "t5"), marks=pytest.mark.slow),
        pytest.param(("ONNX_GENAI", "llama"), marks=pytest.mark.slow),
        pytest.param(("LLAMA_CPP_F16", "llama"), marks=NEEDS_LLAMA_CPP),
        pytest.param(("EAGER", "t5"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def pair(request, tmp_path_factory):
    name, kind = request.param
    changes = {"initializer_factor": 2.0} if kind == "t5" else {"max_position_embeddings": POSITIONS}
    original = language_models.model(kind, **changes)
    if name == "EAGER":
        return original, TransformersEngine(copy.deepcopy(original))
    folder = tmp_path_factory.mktemp("engine")
    if name != "LLAMA_CPP_F16":
        return original, language_models.converted(name, original, folder)[0]
    # In float32 throughout, since rounding would decide between two beams.
    with mock.patch("pytest_alma.backends.llama_cpp.gguf_file._is_matrix", return_value=False):
        options = {"type_k": 0, "type_v": 0, "flash_attn_type": 0}
        return original, language_models.converted(name, original, folder, options=options)[0]


def both(pair, **settings):
    """The original and its stand-in, whose settings have been through a folder."""
    original = copy.copy(pair[0])
    original.generation_config = copy.deepcopy(original.generation_config)
    vars(original.generation_config).update({"max_new_tokens": 12, **settings})
    kept = generation_settings.restored(generation_settings.stored(original.generation_config))
    return original, as_model(pair[1], original.config, kept)


def seeded(model, *args, **options):
    torch.manual_seed(1)
    return model.generate(*args, **options).tolist()


def test_the_models_own_settings_apply_and_the_engines_loop_takes_those_that_it_can(pair, monkeypatch):
    steps, forward = [], Driver.forward
    monkeypatch.setattr(Driver, "__call__", lambda *args, **inputs: steps.append(None) or forward(*args, **inputs))
    for prompts in BATCHES:
        batch = padded(prompts, left=not pair[0].config.is_encoder_decoder)
        free = pair[0].generate(**batch, max_new_tokens=6, eos_token_id=None)
        ends = [free[0, -2].item(), free[-1, -4].item()]
        for given in (*OWN_LOOP, *OF_TRANSFORMERS):
            original, loaded = both(pair, **{name: ends if one == "ends" else one for name, one in given.items()})
            steps.clear()
            assert seeded(loaded, **batch) == seeded(original, **batch), (prompts, given)
            assert bool(steps) == (given in OF_TRANSFORMERS and not isinstance(pair[1], TransformersEngine))


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [({}, []), ({"repetition_penalty": 1.1}, ["slower-in-use"]), ({"suppress_tokens": [3]}, ["questionable"])],
)
def test_ctranslate2_says_what_the_models_own_settings_will_cost(settings, kinds, tmp_path):
    original = language_models.model("llama")
    original.generation_config.update(**settings)
    _, context = language_models.converted("CTRANSLATE2", original, tmp_path)
    assert [caution.kind for caution in context.report.cautions] == kinds


def test_a_decoder_follows_rows_that_change_their_earlier_tokens(pair):
    (original, engine), prompts = pair, BATCHES[2]
    turns = ([[], [], []], [[4], [5], [6]], [[5, 9], [5, 8], [4, 7]], [[5, 8, 1], [5, 8, 2], [6, 6, 6]], [[3]] * 3)
    with torch.no_grad(), engine.decoding(prompts, 4) as decoder:
        for rows in turns:
            right = [
                language_models.logits(original, prompt, [*row, 0])[-1]
                for prompt, row in zip(prompts, rows, strict=True)
            ]
            assert language_models.error(torch.from_numpy(decoder(rows)), torch.stack(right)) < 1e-4


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("prompts", [BATCHES[0], BATCHES[2]])
def test_a_call_streams_stops_at_strings_and_gives_scores(pair, prompts):
    (original, loaded), words = both(pair, repetition_penalty=1.5), language_models.tokenizer()
    batch = padded(prompts, left=not original.config.is_encoder_decoder)
    whole = original.generate(**batch)
    stop = next(text for token in whole[0, -10:] if (text := words.decode(token)).isascii() and text.strip())
    streams = Streamer(), Streamer()
    for model, streamer in zip((original, loaded), streams, strict=True):
        streamer.append(seeded(model, **batch, streamer=streamer, stop_strings=[stop], tokenizer=words))
    assert streams[0] == streams[1]
    assert streams[0][-1] != whole.tolist()
    scored = [one.generate(**batch, return_dict_in_generate=True, output_logits=True) for one in (loaded, original)]
    assert language_models.error(*(torch.stack(one.logits) for one in scored)) < 1e-4


def test_a_pipeline_takes_it_without_complaint_and_a_translator_takes_the_start_of_its_text(pair, monkeypatch):
    models, complaints = both(pair, repetition_penalty=1.5), []
    if pair[0].config.is_encoder_decoder:
        inputs = {"inputs": torch.tensor(BATCHES[0]), "decoder_input_ids": torch.tensor([[33, 34]])}
        assert seeded(models[0], **inputs) == seeded(models[1], **inputs)
        return
    monkeypatch.setattr(transformers.pipelines.base.logger, "error", complaints.append)
    words, texts = language_models.tokenizer(), []
    words.pad_token, words.padding_side = words.eos_token, "left"
    for model in models:
        torch.manual_seed(0)
        write = transformers.pipeline("text-generation", model, tokenizer=words, device="cpu")
        texts.append([write(["The sky is blue", "air"], batch_size=2, top_k=3), write("The sky", do_sample=False)])
    assert (texts[1], complaints) == (texts[0], [])


def test_several_callers_and_a_text_that_outgrows_its_first_cache(pair, monkeypatch):
    for engine in ("onnx_genai", "llama_cpp")[: 2 if type(pair[1]).__name__ == "LlamaCpp" else 1]:
        monkeypatch.setattr(f"pytest_alma.backends.{engine}.engine.FIRST_ROOM", 2)
    original, loaded = both(pair, repetition_penalty=1.5, eos_token_id=None, max_new_tokens=10)
    prompts = [torch.arange(1, length)[None] for length in (3, 252, 9)]
    with ThreadPoolExecutor(3) as callers:
        assert [one.tolist() for one in callers.map(loaded.generate, prompts)] == [
            seeded(original, one) for one in prompts
        ]


def test_what_an_engine_would_get_wrong_is_refused(pair):
    if isinstance(pair[1], TransformersEngine):
        return
    (original, loaded), ids = both(pair), torch.tensor([[5, 6, 7]])
    refused = [
        ({"inputs": torch.tensor([[5, -1]])}, "has the token -1"),
        ({"inputs": torch.tensor([[VOCABULARY]])}, f"knows only {VOCABULARY}"),
        ({"inputs_embeds": torch.zeros(1, 3, 64)}, "cannot take inputs_embeds"),
        ({"inputs": ids, "output_attentions": True, "return_dict_in_generate": True}, "cannot take output_attentions"),
        ({"inputs": ids, "guidance_scale": 2.0}, "cannot take guidance_scale"),
        ({"inputs": ids, "assistant_model": original}, "cannot take assistant_model"),
    ]
    if original.config.is_encoder_decoder:
        refused.append(({"inputs": ids, "decoder_start_token_id": 9}, "starts at the token 5"))
        refused.append(({"inputs": ids, "attention_mask": torch.tensor([[1, 0, 1]])}, "hides tokens within a text"))
    else:
        refused.append(({"inputs": ids, "attention_mask": torch.tensor([[1, 1, 0]])}, 'padding_side="left"'))
    for call, reason in refused:
        with pytest.raises(UnsupportedInput, match=reason):
            loaded.generate(**call)
    with pytest.raises(UnsupportedInput, match="hides tokens within a text"):
        loaded(ids, torch.tensor([[1, 0, 1]]), labels=ids)


@pytest.mark.parametrize(
    "name", [language_models.case(name, slow=True) for name in ("CTRANSLATE2", "ONNX_GENAI", "LLAMA_CPP_F16")]
)
def test_only_a_text_that_really_passes_the_limit_is_refused(name, tmp_path):
    original = language_models.model("mistral", sliding_window=12, max_position_embeddings=12)
    engine, _ = language_models.converted(name, original, tmp_path, longest=8)
    loaded, ids = as_model(engine, original.config, original.generation_config), torch.tensor([[5, 6, 7, 8]])
    for how in ({}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 1}):
        right = seeded(original, ids, max_new_tokens=9, **how)
        assert seeded(loaded, ids, max_new_tokens=9, **how) == right
        assert seeded(loaded, ids, max_new_tokens=1000, eos_token_id=right[0][-1], **how) == seeded(
            original, ids, max_new_tokens=9, eos_token_id=right[0][-1], **how
        )
        with pytest.raises(UnsupportedInput, match="a sequence of 13 tokens is too long"):
            loaded.generate(ids, max_new_tokens=10, **how)


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        ({"temperature": 0.6, "length_penalty": 2.0, "repetition_penalty": 1.0, "min_length": 0, "max_length": 9}, []),
        ({"do_sample": True, "top_k": 20, "suppress_tokens": [], "output_scores": True}, ["do_sample", "top_k"]),
        ({"forced_bos_token_id": 0, "of_a_later_release": 1}, ["forced_bos_token_id", "of_a_later_release"]),
    ],
)
def test_the_settings_that_change_a_token_are_known(entries, names):
    assert generation_settings.beyond_greedy(entries) == names
