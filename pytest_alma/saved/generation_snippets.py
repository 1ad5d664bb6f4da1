"""The lines that generate with a saved model. They find a list of token ids in `prompt`, and set `tokens`."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

from . import generation_settings
from .manifest import Build, Manifest

Quote = Callable[[PurePath], str]

_NEW_TOKENS = 64
# The entries of a generation_config that a runtime applies just as transformers does.
_APPLIED = {"onnx-genai": ("repetition_penalty",)}


class _Saved(NamedTuple):
    folder: PurePath
    manifest: Manifest
    quoted: Quote
    build: Build
    settings: dict[str, Any]
    ends: list[int]
    new_tokens: int


def lines(folder: PurePath, manifest: Manifest, quoted: Quote) -> list[str]:
    """They use the runtime alone where it writes what the original would, and `load` otherwise."""
    build = manifest.builds[0]
    settings, limit = build.options["generation"]["generation_config"], build.options.get("limit")
    count = min(_NEW_TOKENS, max(limit[0] // 2, 1)) if limit else _NEW_TOKENS
    saved = _Saved(folder, manifest, quoted, build, settings, generation_settings.ends(settings), count)
    applied = _APPLIED.get(manifest.format, ())
    lacking = [name for name in generation_settings.beyond_greedy(settings) if name not in applied]
    # onnxruntime-genai always has an end token.
    if manifest.format not in _WRITERS or lacking or (manifest.format == "onnx-genai" and not saved.ends):
        return _through_load(saved)
    size = build.options["generation"]["config"]["vocab_size"]
    checks = [f'assert 0 <= min(prompt) <= max(prompt) < {size}, "the model lacks a token of the prompt"']
    if limit:
        checks.append(f"assert len(prompt) + {count} <= {limit[0]}, {'too long: ' + limit[1]!a}")
    imports, *rest = _WRITERS[manifest.format](saved)
    return [imports, *checks, *rest]


def _gguf(saved: _Saved) -> list[str]:
    threads = f"n_threads={saved.manifest.threads}, n_threads_batch={saved.manifest.threads}"
    layers = "" if saved.manifest.device == "cpu" else " n_gpu_layers=-1,"
    return [
        "import llama_cpp",
        f"model = llama_cpp.Llama({saved.quoted(saved.folder / saved.build.file)},",
        f"    n_ctx=len(prompt) + {saved.new_tokens}, {threads},{layers} flash_attn=True, verbose=False)",
        "tokens = []",
        "for token in model.generate(prompt, temp=0):",
        "    tokens.append(token)",
        f"    if token in {saved.ends} or len(tokens) == {saved.new_tokens}: break",
    ]


def _genai(saved: _Saved) -> list[str]:
    # It would drop a prompt's last tokens if they equal its padding.
    changes = {"pad_token_id": -1, "decoder": {"session_options": {"intra_op_num_threads": saved.manifest.threads}}}
    return [
        "import onnxruntime_genai as og",
        f"config = og.Config({saved.quoted(saved.folder)})",
        f"config.overlay({json.dumps({'model': changes})!r})",
        "model = og.Model(config); options = og.GeneratorParams(model)",
        f"options.set_search_options(max_length=len(prompt) + {saved.new_tokens})",
        "generator = og.Generator(model, options); generator.append_tokens(prompt); tokens = []",
        "while not generator.is_done():",
        "    generator.generate_next_token(); tokens += generator.get_next_tokens().tolist()",
    ]


def _ctranslate2(saved: _Saved) -> list[str]:
    kind, words, lengths = "Generator", "vocabulary.json", "max_length"
    if saved.build.options["translates"]:
        kind, words = "Translator", "shared_vocabulary.json"
        lengths = "max_input_length=0, min_decoding_length=0, max_decoding_length"
    device = "" if saved.manifest.device == "cpu" else ', "cuda"'
    return [
        "import ctranslate2, json, pathlib",
        f"folder = {saved.quoted(saved.folder)}",
        f'names = json.loads(pathlib.Path(folder, "{words}").read_bytes())',
        f"model = ctranslate2.{kind}(folder{device}, intra_threads={saved.manifest.threads})",
        "steps = model.generate_tokens([names[token] for token in prompt],",
        f"    {lengths}={saved.new_tokens}, end_token={saved.ends})",
        "tokens = [step.token_id for step in steps]",
    ]


def _through_load(saved: _Saved) -> list[str]:
    folder, only_weights = saved.quoted(saved.folder), saved.manifest.format == "safetensors"
    start = "1" if saved.build.options["generation"]["config"].get("is_encoder_decoder") else "len(prompt)"
    options, imports = f"max_new_tokens={saved.new_tokens}", "import pytest_alma, torch"
    if saved.settings.get("return_dict_in_generate"):
        options += ", return_dict_in_generate=False"
    if saved.settings.get("stop_strings") or saved.settings.get("token_healing"):
        options += f",\n    tokenizer=transformers.AutoTokenizer.from_pretrained({folder})"
        imports += ", transformers"
    return [
        imports,
        f"model = pytest_alma.load({folder}{', model' if only_weights else ''})  # with the model's generation_config",
        "ids = torch.tensor([prompt])",
        f"text = model.generate(ids, attention_mask=torch.ones_like(ids), {options})",
        f"tokens = text[0, {start}:].tolist()",
    ]


_WRITERS = {"gguf": _gguf, "onnx-genai": _genai, "ctranslate2": _ctranslate2}
