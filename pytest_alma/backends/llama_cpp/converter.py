"""From a model in memory to llama.cpp."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp

from ...errors import ConversionError, Unavailable, fixable
from ...saved import generation_settings
from ...scenarios.generation.generating import Generating
from ...worker.context import Context
from ..shared.engines import architectures, batches, files
from . import gguf_file, vocabulary
from .engine import MOST_ROWS, NAME, LlamaCpp, captured_log, complaint, explain_amx_crash, require_options

_WITH_CUDA = 'CMAKE_ARGS="-DGGML_CUDA=on" pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python'
_SMALLEST_BLOCK, _K_BLOCK = 32, 256


def convert(model: Any, context: Context, *, file_type: str, **options: Any) -> LlamaCpp:
    """`options` are fields of `llama_context_params`."""
    stock = architectures.stock_model(model, context, NAME, gguf_file.ARCHITECTURES)
    config = stock.config
    gguf_file.require_support(config)
    require_options(options)
    batches.require_room(context, NAME, MOST_ROWS)
    if context.device.type == "cuda" and not llama_cpp.llama_supports_gpu_offload():
        raise fixable(f"needs a llama-cpp-python that was built for CUDA: {_WITH_CUDA}")
    limit = architectures.limit_of(context, NAME, config, positions=config.model_type == "gpt2")
    widths = gguf_file.matrix_widths(stock)
    if file_type != "F16" and all(width % _SMALLEST_BLOCK for width in widths):
        raise Unavailable(f"{NAME} quantises only matrices whose width is a multiple of {_SMALLEST_BLOCK}")
    ends = generation_settings.ends(generation_settings.stored(model.generation_config))
    path = files.built(context, "gguf", stock, _write, file_type=file_type, ends=ends)
    if file_type != "F16":
        explain_amx_crash()
    engine = files.opened(context, "gguf", LlamaCpp, path, limit=limit, parameters=options)
    engine.reserve(context.settings.callers, Generating.of(context).rows, Generating.of(context).longest)
    _note_fallback(context, engine, file_type, widths)
    if context.inputs.saves and not engine.has_vocabulary:
        context.note(f"the GGUF file takes token ids only, as {NAME} does not split text as this tokenizer does")
    context.verify(lambda _: _evidence(engine, file_type, context))
    return engine


def _write(path: Path, stock: Any, tokenizer: Any, *, file_type: str, ends: list[int]) -> None:
    tokenizer.save_pretrained(path.parent)
    words = vocabulary.verified(tokenizer, stock.config, ends)
    if file_type == "F16":
        gguf_file.write(path, stock, words)
        return
    with tempfile.TemporaryDirectory() as scratch, captured_log() as log:
        source = Path(scratch, path.name)
        gguf_file.write(source, stock, words)
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(path), parameters):
            raise ConversionError(f"{NAME} could not quantise the model: {complaint(log)}")


def _note_fallback(context: Context, engine: LlamaCpp, file_type: str, widths: list[int]) -> None:
    block = _K_BLOCK if "_K" in file_type else _SMALLEST_BLOCK
    if file_type != "F16" and (unfit := sum(width % block > 0 for width in widths)):
        context.note(
            f"{unfit} of {len(widths)} matrices fell back from {file_type} to other types, as their width is no"
            f" multiple of {block}; the file has {engine.bits_per_weight:.1f} bits per weight, in {_types(engine)}"
        )


def _evidence(engine: LlamaCpp, file_type: str, context: Context) -> str:
    stored = engine.tensor_types.keys()
    if not ("f16" in stored if file_type == "F16" else any(name.startswith("q") for name in stored)):
        raise ConversionError(f"{NAME} loaded no {file_type} weights, but {_types(engine) or 'none at all'}")
    on_gpu, layers = engine.offloaded_layers
    if context.device.type == "cuda" and (not on_gpu or on_gpu < layers):
        raise ConversionError(f"{NAME} put {on_gpu} of {layers} layers on the GPU, and would run the rest on the CPU")
    place = f"with {on_gpu} layers on the GPU" if on_gpu else "on the CPU"
    return f"{NAME} loaded {_types(engine)} {place}"


def _types(engine: LlamaCpp) -> str:
    """Norms and biases are always float32."""
    counts = ", ".join(f"{count} {name}" for name, count in engine.tensor_types.most_common() if name != "f32")
    return counts and f"{counts} matrices"
