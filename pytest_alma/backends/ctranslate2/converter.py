"""From a model in memory to CTranslate2."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...errors import ConversionError, Unavailable
from ...results.cautions import QUESTIONABLE, SLOWER_IN_USE, Caution
from ...saved import generation_settings
from ...worker import models
from ...worker.context import Context
from ..shared import graphs
from ..shared.engines import architectures, batches, files
from ..shared.engines.files import tokens_by_id
from .engine import NAME, CTranslate2
from .library import ctranslate2

_ARCHITECTURES = (*architectures.LLAMA_FAMILY, "gpt2", "t5")
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")
_FLOAT_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_CHANGE_MANY_TOKENS = {"do_sample", "num_beams", "repetition_penalty"}


def convert(model: Any, context: Context, *, int8: bool, **options: Any) -> CTranslate2:
    """`options` go to `ctranslate2.Generator` or `ctranslate2.Translator`."""
    stock = architectures.stock_model(model, context, NAME, _ARCHITECTURES)
    config = stock.config
    activations = ("silu", "swish") if config.model_type in architectures.LLAMA_FAMILY else _ACTIVATIONS
    ropes = ["default", "linear", *(["llama3"] if config.model_type == "llama" else [])]
    architectures.require_support(NAME, config, activations, ropes)
    # It ignores the window of Qwen, and cuts a long prompt into pieces for that of Mistral.
    limit = architectures.limit_of(context, NAME, config, positions=config.model_type == "gpt2")
    compute_type = _compute_type(stock, context, int8)
    if config.is_encoder_decoder:
        starts = (model.generation_config.decoder_start_token_id, getattr(config, "decoder_start_token_id", None))
        config.decoder_start_token_id = next((start for start in starts if start is not None), config.pad_token_id)
    path = files.built(context, "ctranslate2", stock, _write, compute_type=compute_type)
    given = {"translates": config.is_encoder_decoder, "parameters": {"compute_type": compute_type, **options}}
    engine = files.opened(
        context, "ctranslate2", CTranslate2, path, callers=context.settings.callers, limit=limit, **given
    )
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
    return engine


def _beyond_its_loop(model: Any) -> list[str]:
    # Its penalty leaves out the prompt, and so does that of transformers when the prompt goes to an encoder.
    own: tuple[str, ...] = ("min_length", "min_new_tokens", "max_time", "stop_strings")
    own += ("repetition_penalty",) if model.config.is_encoder_decoder else ()
    names = generation_settings.beyond_greedy(generation_settings.stored(model.generation_config))
    return [name for name in names if name not in own]


def _compute_type(stock: Any, context: Context, int8: bool) -> str:
    """The model's own float type where the device has it."""
    offered = ctranslate2.get_supported_compute_types(context.device.type, batches.gpu_index(context.device))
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


def _write(path: Path, stock: Any, tokenizer: Any, *, compute_type: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stock.config.save_pretrained(scratch)
        converted = Path(
            _Converter(scratch, stock, tokenizer).convert(f"{scratch}/converted", quantization=compute_type)
        )
        tokenizer.save_pretrained(path.parent)
        for file in converted.iterdir():
            shutil.move(file, path.with_name(file.name))


class _Converter(ctranslate2.converters.TransformersConverter):  # type: ignore[misc]
    """Runs on a model in memory, and adds what CTranslate2's own would leave out."""

    def __init__(self, config_folder: str, stock: Any, tokenizer: Any) -> None:
        super().__init__(config_folder)
        self._stock, self._tokenizer = stock, tokenizer

    def load_model(self, *_: Any, **__: Any) -> Any:
        """With copies of the weights, since the converter scales them in place."""
        for weight in self._stock.parameters():
            weight.data = weight.data.to("cpu", copy=True)
        return self._stock

    def load_tokenizer(self, *_: Any, **__: Any) -> Any:
        """The runtime takes tokens by name, so every id needs one, and each special role a token that exists."""
        tokens = tokens_by_id(self._tokenizer, self._stock.config.vocab_size)
        own = {role: getattr(self._tokenizer, role) for role in ("bos_token", "eos_token", "unk_token", "pad_token")}
        spare = own["eos_token"] if own["eos_token"] in tokens else tokens[0]
        return SimpleNamespace(
            get_vocab=lambda: {token: number for number, token in enumerate(tokens)},
            convert_ids_to_tokens=tokens.__getitem__,
            **{role: token if token in tokens else spare for role, token in own.items()},
        )

    def _load(self) -> Any:
        spec, config = super()._load(), self._stock.config
        if config.model_type in architectures.LLAMA_FAMILY:
            for layer in spec.decoder.layer:
                # Some loaders assume the usual size, and a specification refuses new attributes.
                vars(layer.self_attention)["head_dim"] = np.int32(architectures.head_size(config))
        else:
            spec.config.layer_norm_epsilon = config.layer_norm_epsilon
        return spec
