"""The cache that a decoder gets while it is captured."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache


class _Layer(DynamicLayer):
    """transformers' own starts by joining the keys to an empty tensor, which a graph would repeat at every step."""

    def __init__(self, entries: tuple[torch.Tensor, ...] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.added: tuple[torch.Tensor, ...] = ()
        if entries:
            self._hold(*entries)

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        new = key_states, value_states
        self.added = _joined(self.added, new)
        self._hold(*_joined((self.keys, self.values) if self.is_initialized else (), new))
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[-2]

    def _hold(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self.dtype, self.device = keys.dtype, keys.device


def holding(own: Any, cross: Any) -> Any:
    """A cache with these layers' keys and values, which are not copied."""
    cache = DynamicCache()
    cache.layers, cache.layer_class_to_replicate = list(map(_Layer, own)), _Layer
    if cross is None:
        return cache
    both = EncoderDecoderCache(cache, DynamicCache())
    both.cross_attention_cache, both.is_updated = holding(cross, None), dict(enumerate(map(bool, cross)))
    return both


def added(cache: Any) -> tuple[Any, Any]:
    """What came into a cache since `holding` made it, in the form that this takes."""
    if isinstance(cache, EncoderDecoderCache):
        return added(cache.self_attention_cache)[0], added(cache.cross_attention_cache)[0]
    return tuple(layer.added for layer in cache.layers), None


def _joined(old: tuple[Any, ...], new: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.cat(pair, -2) for pair in zip(old, new, strict=True)) if old else new
