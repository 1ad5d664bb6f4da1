"""From a model in memory to onnxruntime-genai."""

from __future__ import annotations

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

import onnx
import onnxruntime_genai

from ...errors import ConversionError, Unavailable
from ...saved import generation_settings
from ...worker import models
from ...worker.context import Context
from ..shared import graphs
from ..shared.engines import architectures, batches, files
from .engine import MOST_ROWS, NAME, PLAIN_SEARCH, OnnxGenai

_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu")
_HEAD_STEP = 16
_BUILDER = str(Path(onnxruntime_genai.__file__).with_name("models"))
_BUILDERS_MODULES = frozenset(module.name for module in iter_modules([_BUILDER]))


def convert(model: Any, context: Context, *, precision: str | None = None, **options: Any) -> OnnxGenai:
    """`options` are the builder's extra options."""
    stock = architectures.stock_model(model, context, NAME, architectures.LLAMA_FAMILY)
    config, on_gpu = stock.config, context.device.type == "cuda"
    _require_support(config)
    batches.require_room(context, NAME, MOST_ROWS)
    if precision is None:
        own = models.native_precision(stock, ())
        precision = own if on_gpu and own in ("fp16", "bf16") else "fp32"
        graphs.record_precision(context, NAME, precision)
    # In float32, CUDA lacks the attention operator that has the window.
    limit = architectures.limit_of(context, NAME, config, positions=True, window=on_gpu and precision == "fp32")
    if str(options.get("prune_lm_head")).lower() in ("true", "1") and batches.are_padded(context):
        raise Unavailable(f"with prune_lm_head, {NAME} gives wrong tokens for a batch of prompts of unequal length")
    _spell_out(config)
    # A cache of just the window takes no padded batch, and no sequence that is shorter than the window.
    provider, options = context.device.type, {"windowed_kv_cache": False, **options}
    path = files.built(context, "onnx-genai", stock, _write, precision=precision, provider=provider, options=options)
    operators, last_only = _read_graph(path)
    finish, tf32 = partial(_write_settings, model.generation_config), context.settings.tf32
    engine = files.opened(context, "onnx-genai", OnnxGenai, path, finish, tf32=tf32, limit=limit, pads=not last_only)
    context.verify(lambda _: _evidence(engine, operators, precision, provider))
    return engine


def _require_support(config: Any) -> None:
    if (size := architectures.head_size(config)) % _HEAD_STEP:
        raise Unavailable(f"{NAME} lacks attention heads of size {size}; it has multiples of {_HEAD_STEP}")
    # The builder's yarn blends other frequencies than transformers' does.
    ropes = ("default", "llama3" if config.model_type == "llama" else "linear")
    architectures.require_support(NAME, config, _ACTIVATIONS, ropes)


def _spell_out(config: Any) -> None:
    """What transformers takes for granted, and the builder would get wrong or refuse."""
    if config.model_type == "mistral" and config.sliding_window:
        config.layer_types = ["sliding_attention"] * config.num_hidden_layers
    if config.eos_token_id is None:
        config.eos_token_id = config.vocab_size - 1


def _write_settings(generation_config: Any, folder: Path) -> None:
    """The builder never sees the model's generation_config, and adds the tokenizer's end token of its own accord."""
    path, own = folder / "genai_config.json", generation_settings.stored(generation_config)
    config = json.loads(path.read_bytes())
    config["model"]["eos_token_id"] = generation_settings.ends(own) or config["model"]["eos_token_id"]
    config["search"] |= {name: own.get(name, usual) for name, usual in PLAIN_SEARCH.items()}
    path.write_bytes(json.dumps(config, indent=4).encode())


def _read_graph(path: Path) -> tuple[Counter[str], bool]:
    graph = onnx.load(path, load_external_data=False).graph
    logits = next(output for output in graph.output if output.name == "logits")
    return Counter(node.op_type for node in graph.node), logits.type.tensor_type.shape.dim[1].dim_value == 1


def _evidence(engine: OnnxGenai, operators: Counter[str], precision: str, provider: str) -> str:
    if engine.device_type.lower() != provider:
        raise ConversionError(f"{NAME} loaded the model for {engine.device_type}, not for {provider.upper()}")
    quantised, plain = operators["MatMulNBits"], operators["MatMul"]
    if not precision.startswith("int"):
        return f"{NAME} loaded {plain} {precision} matmuls for {engine.device_type}"
    if not quantised:
        raise ConversionError(f"{NAME}'s builder quantised none of the {plain} matmuls")
    return f"{NAME} loaded {quantised} of {quantised + plain} matmuls in {precision} for {engine.device_type}"


def _write(path: Path, stock: Any, tokenizer: Any, *, precision: str, provider: str, options: dict[str, Any]) -> None:
    extras = [f"{name}={value}" for name, value in {**options, "hf_token": False}.items()]
    with tempfile.TemporaryDirectory() as scratch, _builders_modules():
        source = str(Path(scratch, "source"))
        stock.save_pretrained(source)
        tokenizer.save_pretrained(source)
        builder = import_module("builder")
        arguments = (None, source, str(path.parent), precision, provider, str(Path(scratch, "cache")))
        builder.create_model(*arguments, **builder.parse_extra_options(*arguments, extras))


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_BUILDER]) if name in _BUILDERS_MODULES else None


@contextmanager
def _builders_modules() -> Iterator[None]:
    """The builder imports its parts by bare names such as `quantization`, which the user's project may have too."""

    def take_out() -> dict[str, Any]:
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _BUILDERS_MODULES
        }

    users: dict[str, Any] = take_out()
    finder: Any = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        take_out()
        sys.modules.update(users)
