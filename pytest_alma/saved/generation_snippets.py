"""The lines that generate with a saved model. They find a list of token ids in `prompt`, and set `tokens`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePath

from .manifest import Build, Manifest

Quote = Callable[[PurePath], str]


def lines(folder: PurePath, manifest: Manifest, quoted: Quote) -> list[str]:
    return _WRITERS[manifest.format](folder, manifest.builds[0], manifest, quoted)


def _gguf(folder: PurePath, build: Build, manifest: Manifest, quoted: Quote) -> list[str]:
    threads = f"n_threads={manifest.threads}, n_threads_batch={manifest.threads}"
    layers = "" if manifest.device == "cpu" else " n_gpu_layers=-1,"
    return [
        "import itertools, llama_cpp",
        f"model = llama_cpp.Llama({quoted(folder / build.file)},",
        f"    n_ctx=2048, {threads},{layers} flash_attn=True, verbose=False)",
        "tokens = list(itertools.islice(model.generate(prompt, temp=0), 64))",
    ]


def _genai(folder: PurePath, build: Build, manifest: Manifest, quoted: Quote) -> list[str]:
    return [
        "import onnxruntime_genai as og",
        f"model = og.Model({quoted(folder)})",
        "options = og.GeneratorParams(model); options.set_search_options(max_length=len(prompt) + 64)",
        "generator = og.Generator(model, options); generator.append_tokens(prompt)",
        "while not generator.is_done(): generator.generate_next_token()",
        "tokens = generator.get_sequence(0)[len(prompt):].tolist()",
    ]


def _ctranslate2(folder: PurePath, build: Build, manifest: Manifest, quoted: Quote) -> list[str]:
    kind, length = ("Translator", "max_decoding_length") if build.options["translates"] else ("Generator", "max_length")
    device = "" if manifest.device == "cpu" else ', "cuda"'
    return [
        "import ctranslate2, transformers",
        f"folder = {quoted(folder)}",
        "names = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(prompt)",
        f"model = ctranslate2.{kind}(folder{device}, intra_threads={manifest.threads})",
        f"tokens = [step.token_id for step in model.generate_tokens(names, {length}=64)]",
    ]


def _weights(folder: PurePath, build: Build, manifest: Manifest, quoted: Quote) -> list[str]:
    start = "1" if build.options["generation"]["config"].get("is_encoder_decoder") else "len(prompt)"
    return [
        "import pytest_alma, torch",
        f"model = pytest_alma.load({quoted(folder)}, model)",
        f"tokens = model.generate(torch.tensor([prompt]), max_new_tokens=64)[0, {start}:].tolist()",
    ]


_WRITERS = {"gguf": _gguf, "onnx-genai": _genai, "ctranslate2": _ctranslate2, "safetensors": _weights}
