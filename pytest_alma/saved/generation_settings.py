"""A model's `generation_config` as plain data, and which of its entries change what the model writes."""

from __future__ import annotations

import ast
import copy
import json
from collections.abc import Mapping
from typing import Any

_LARGEST = 1e38  # stands for an infinite bias, which JSON lacks
# These bear on speed, on what is returned, or on where a text begins and ends.
_INERT = {
    *("transformers_version", "_from_model_config", "max_length", "max_new_tokens", "return_dict_in_generate"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "low_memory", "is_assistant", "use_mtp"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind"),
}
_INERT_STARTS = ("output_", "assistant_", "num_assistant_")
_OF_SAMPLING = {"temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}
_OF_BEAMS = {"early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"}
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("do_sample", "remove_invalid_values", "renormalize_logits", "token_healing"), False),
}


def stored(generation_config: Any) -> dict[str, Any]:
    plain = copy.copy(generation_config)
    vars(plain).update({name: _without_arrays(value) for name, value in vars(plain).items()})
    plain.compile_config = None
    numbers = {"Infinity": _LARGEST, "-Infinity": -_LARGEST}
    entries: dict[str, Any] = json.loads(plain.to_json_string(), parse_constant=numbers.get)
    return entries


def restored(entries: Mapping[str, Any]) -> Any:
    from transformers import GenerationConfig

    given = {**entries, "compile_config": None}
    if isinstance(biases := given.get("sequence_bias"), dict):  # JSON made text of its tuples
        given["sequence_bias"] = {ast.literal_eval(tokens): bias for tokens, bias in biases.items()}
    return GenerationConfig.from_dict(given)


def ends(entries: Mapping[str, Any]) -> list[int]:
    given = entries.get("eos_token_id")
    return [] if given is None else list(given) if isinstance(given, list) else [given]


def beyond_greedy(entries: Mapping[str, Any]) -> list[str]:
    """The names of the entries that make the model pick other tokens than the likeliest. An unknown one counts."""
    unused = set() if entries.get("do_sample") else _OF_SAMPLING
    if (entries.get("num_beams") or 1) == 1:
        unused = unused | _OF_BEAMS
    return [
        name
        for name, value in entries.items()
        if name not in _INERT | unused and not name.startswith(_INERT_STARTS)
        if value not in (None, [], _NEUTRAL.get(name))
    ]


def _without_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_arrays, value))
    return value.tolist() if hasattr(value, "tolist") else value
