"""From a model in memory to CTranslate2."""

from __future__ import annotations

from typing import Any

import ctranslate2

from ...errors import ConversionError, Unavailable
from ...results.cautions import QUESTIONABLE, SLOWER_IN_USE, Caution
from ...saved import generation_settings
from ...worker import models
from ...worker.context import Context
from ..shared import graphs
from ..shared.engines import architectures, batches, files, limits
from . import building, running
from .running import NAME

_ARCHITECTURES = (*architectures.LLAMA_FAMILY, "gpt2", "t5")
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")
_FLOAT_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_CHANGE_MANY_TOKENS = {"do_sample", "num_beams", "repetition_penalty"}


def convert(model: Any, context: Context, *, int8: bool, **options: Any) -> running.CTranslate2:
    """`options` go to `ctranslate2.Generator` or `ctranslate2.Translator`."""
    stock = architectures.stock_model(model, context, NAME, _ARCHITECTURES)
    config = stock.config
    _require_support(config)
    positions = limits.of_positions(config) if config.model_type == "gpt2" else None
    # It ignores the window of Qwen, and cuts a long prompt into pieces for that of Mistral.
    limit = limits.tightest(context, positions, limits.of_window(config, NAME))
    compute_type = _compute_type(stock, context, int8)
    if config.is_encoder_decoder:
        starts = (model.generation_config.decoder_start_token_id, getattr(config, "decoder_start_token_id", None))
        config.decoder_start_token_id = next((start for start in starts if start is not None), config.pad_token_id)
    path = files.built(context, "ctranslate2", stock, building.write, compute_type=compute_type)
    opening: dict[str, Any] = {
        "threads": context.threads,
        "callers": context.settings.callers,
        "limit": limit,
        "translates": config.is_encoder_decoder,
        "parameters": {"compute_type": compute_type, **options},
    }
    engine = running.CTranslate2(path.parent, context.device, **opening)
    if not config.is_encoder_decoder and batches.are_padded(context):
        context.note(
            f"{NAME} reads only the length of a batch's shortest prompt at once, and the rest a token at a time,"
            " which adds to the time to the first token"
        )
    if names := _beyond_its_loop(model):
        text = (
            f"a saved model is slower than was timed, since {NAME} reads its text again wherever the model's"
            f" {', '.join(names)} changes a token"
        )
        context.report.cautions.append(Caution(SLOWER_IN_USE if _CHANGE_MANY_TOKENS & {*names} else QUESTIONABLE, text))
    context.verify(lambda _: _evidence(engine.runtime, compute_type, context.device.type))
    files.hand_over(context, "ctranslate2", path, [path], opening)
    return engine


def _beyond_its_loop(model: Any) -> list[str]:
    # Its penalty leaves out the prompt, and so does that of transformers when the prompt goes to an encoder.
    own: tuple[str, ...] = ("min_length", "min_new_tokens", "max_time", "stop_strings")
    own += ("repetition_penalty",) if model.config.is_encoder_decoder else ()
    names = generation_settings.beyond_greedy(generation_settings.stored(model.generation_config))
    return [name for name in names if name not in own]


def _require_support(config: Any) -> None:
    architectures.require_usual(NAME, config)
    if config.model_type == "gpt2":
        architectures.require_among(NAME, "activation_function", config.activation_function, _ACTIVATIONS)
    elif config.model_type == "t5":
        architectures.require_among(NAME, "dense_act_fn", config.dense_act_fn, _ACTIVATIONS)
    else:
        architectures.require_among(NAME, "hidden_act", config.hidden_act, ("silu", "swish"))
        ropes = ["default", "linear", *(["llama3"] if config.model_type == "llama" else [])]
        architectures.require_among(NAME, "rope_type", config.rope_parameters["rope_type"], ropes)


def _compute_type(stock: Any, context: Context, int8: bool) -> str:
    """The model's own float type where the device has it."""
    offered = ctranslate2.get_supported_compute_types(context.device.type, running.index_of(context.device))
    prefix, own = "int8_" if int8 else "", models.native_precision(stock, ()) or "fp32"
    precision = own if prefix + _FLOAT_TYPES.get(own, own) in offered else "fp32"
    if prefix + _FLOAT_TYPES[precision] not in offered:
        raise Unavailable(f"{NAME} has no int8 kernels for this {context.device.type.upper()} device")
    if not int8:
        graphs.record_precision(context, NAME, precision)
    return prefix + _FLOAT_TYPES[precision]


def _evidence(runtime: Any, compute_type: str, device: str) -> str:
    found = f"{NAME} computes in {runtime.compute_type} on {runtime.device}"
    if (runtime.compute_type, runtime.device) != (compute_type, device):
        raise ConversionError(f"{found}, not in {compute_type} on {device}")
    return found
