"""Write a float16 GGUF file. llama.cpp's own converter is a script in its repository, which no package installs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from ...errors import ConversionError, Unavailable
from ..shared.engines import architectures
from .engine import NAME

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}

_USUAL_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}

AddVocabulary = Callable[[gguf.GGUFWriter], None]


def require_support(config: Any) -> None:
    is_gpt2 = config.model_type == "gpt2"
    activations = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh") if is_gpt2 else ("silu", "swish")
    ropes = ["default", "linear", "yarn", *(["llama3"] if _is_llama(config) else [])]
    architectures.require_support(NAME, config, activations, ropes)
    if is_gpt2:
        return
    for option, usual in _USUAL_YARN.items():
        if config.rope_parameters["rope_type"] == "yarn" and config.rope_parameters.get(option) is not None:
            architectures.require_among(NAME, f"yarn with {option}", config.rope_parameters[option], [usual])
    if config.model_type == "qwen3":
        architectures.require_among(NAME, "attention_bias", config.attention_bias, [False])
    if (
        config.model_type == "qwen2"
        and architectures.head_size(config) * config.num_attention_heads != config.hidden_size
    ):
        raise Unavailable(f"{NAME} lacks a qwen2 whose head_dim is not hidden_size / num_attention_heads")


def matrix_widths(stock: Any) -> list[int]:
    return [tensor.shape[1] for name, tensor in _tensors(stock) if _is_matrix(name, tensor)]


def write(path: Path, stock: Any, add_vocabulary: AddVocabulary) -> None:
    writer = described(path, stock.config, add_vocabulary)
    tensors = dict(_tensors(stock))
    for name, tensor in tensors.items():
        kind = np.dtype(np.float16 if _is_matrix(name, tensor) else np.float32)
        writer.add_tensor_info(name, tensor.shape, kind, tensor.numel() * kind.itemsize)
    start(writer)
    for name, tensor in tensors.items():  # one at a time, so that no second copy of the model is held
        stored = tensor.to("cpu", torch.float16 if _is_matrix(name, tensor) else torch.float32)
        if stored.isinf().any():
            raise ConversionError(f"{name} has weights of up to {tensor.abs().max():.3g}, which overflow float16")
        if _is_llama(stock.config) and name.split(".")[-2] in ("attn_q", "attn_k"):
            stored = _with_pairs_adjacent(stored, architectures.head_size(stock.config))
        writer.write_tensor_data(stored.contiguous().numpy())
    writer.close()


def described(path: Path, config: Any, add_vocabulary: AddVocabulary) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    # llama.cpp lacks the window, so its tools should stop there.
    positions = config.max_position_embeddings
    writer.add_context_length(min(positions, architectures.sliding_window(config) or positions))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        _describe_rotation(writer, config)
    add_vocabulary(writer)
    return writer


def start(writer: gguf.GGUFWriter) -> None:
    """Write all that comes before the weights."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _describe_rotation(writer: gguf.GGUFWriter, config: Any) -> None:
    size, rope = architectures.head_size(config), config.rope_parameters
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _tensors(stock: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Under llama.cpp's names, and without a copy."""
    config = stock.config
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, tensor in stock.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        layer, _, part = name.rpartition(".")
        is_transposed = type(stock.get_submodule(layer)).__name__ == "Conv1D"
        yield f"{names[layer]}.{part}", tensor.t() if is_transposed else tensor
    if config.model_type != "gpt2" and config.rope_parameters["rope_type"] == "llama3":
        size = architectures.head_size(config)
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", plain / type(stock.model.rotary_emb)(config).inv_freq


def _with_pairs_adjacent(rows: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates each number with the one half a head away, and llama.cpp's Llama with its neighbour."""
    return torch.unflatten(rows, 0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _is_llama(config: Any) -> bool:
    return ARCHITECTURES[config.model_type] is gguf.MODEL_ARCH.LLAMA


def _is_matrix(name: str, tensor: torch.Tensor) -> bool:
    return tensor.ndim == 2 and name != "position_embd.weight"
