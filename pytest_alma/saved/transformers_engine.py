"""transformers' own `generate` as an engine."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import chain, repeat
from typing import Any

import torch
from transformers import Cache, GenerationConfig

from .engine import Engine, Tokens
from .token_rows import decoder_start, padded

Forward = Callable[..., Any]


@dataclass(frozen=True)
class TransformersEngine(Engine):
    """`generate` drives `model`, or else `forward`, which is that model wrapped or compiled.

    With `for_prompt`, the first pass of each generation goes there instead. `cache_length` asks for a static cache.
    """

    model: Any
    forward: Forward | None = None
    for_prompt: Forward | None = None
    cache_length: int | None = None

    def generate(self, prompts: Sequence[Tokens], new_tokens: int, on_step: Callable[[], object]) -> list[list[int]]:
        sequences = self._run(prompts, new_tokens, streamer=_Steps(on_step)).sequences
        start = 1 if self.model.config.is_encoder_decoder else max(map(len, prompts))
        return sequences[:, start:].tolist()  # type: ignore[no-any-return]

    def follow(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        return self.follow_all([prompt], [continuation])[0]

    def follow_all(self, prompts: Sequence[Tokens], continuations: Sequence[Tokens]) -> list[torch.Tensor]:
        wanted, seen = torch.tensor(continuations), list[torch.Tensor]()

        def force(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            seen.append(logits.to("cpu", torch.float32, copy=True))
            return torch.zeros_like(logits).scatter_(1, wanted[:, len(seen) - 1, None].to(logits.device), 1)

        self._run(prompts, wanted.shape[1], logits_processor=[force])
        return list(torch.stack(seen, dim=1))

    def read(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        if self.model.config.is_encoder_decoder:
            start = decoder_start(self.model.config, self.model.generation_config)
            rows = {"input_ids": list(prompt), "decoder_input_ids": [start, *continuation[:-1]]}
        else:
            rows = {"input_ids": [*prompt, *continuation[:-1]]}
        inputs = {name: torch.tensor([row], device=self.model.device) for name, row in rows.items()}
        logits: torch.Tensor = self._first_pass(**inputs, return_dict=True).logits
        return logits[0, -len(continuation) :].to("cpu", torch.float32, copy=True)

    def cache_after(self, prompt: Tokens) -> Any:
        """The decoder's own key-value cache after one token, if it has one."""
        cache = next((part for part in self._run([prompt], 1).values() if isinstance(part, Cache)), None)
        return getattr(cache, "self_attention_cache", cache)

    def driver(self, generation_config: GenerationConfig) -> Any:
        """A shallow copy, so that `generate` keeps nothing for the next call or for another caller."""
        driver = copy.copy(self.model)
        driver.generation_config = config = copy.copy(generation_config)
        config.disable_compile = True
        if self.cache_length:
            # One length for all prompts, so that they share a compiled graph.
            config.use_cache, config.cache_implementation, config.max_cache_len = True, "static", self.cache_length
        if self.forward is not None:
            passes = chain([self._first_pass], repeat(self.forward))
            # `generate` reads the signature, to learn whether the model takes positions and can skip logits.
            driver.forward = wraps(self.model.forward)(lambda *args, **kwargs: next(passes)(*args, **kwargs))
            driver._forward_hooks, driver._forward_pre_hooks = OrderedDict(), OrderedDict()  # the model runs them
        return driver

    @property
    def _first_pass(self) -> Forward:
        return next(one for one in (self.for_prompt, self.forward, self.model) if one is not None)

    def _run(self, prompts: Sequence[Tokens], new_tokens: int, **hooks: Any) -> Any:
        batch = padded(prompts, left=not self.model.config.is_encoder_decoder)
        inputs = {name: tensor.to(self.model.device) for name, tensor in batch.items()}
        driver = self.driver(self._greedy(new_tokens))
        return driver.generate(**inputs, generation_config=driver.generation_config, **hooks)

    def _greedy(self, new_tokens: int) -> GenerationConfig:
        """Of the model's own settings, only those that bear on speed. It has no end token, and no penalties."""
        own = self.model.generation_config
        config = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, return_dict_in_generate=True)
        for name in ("use_cache", "cache_implementation", "cache_config", "prefill_chunk_size"):
            setattr(config, name, getattr(own, name, None))
        if self.model.config.is_encoder_decoder:
            config.decoder_start_token_id = decoder_start(self.model.config, own)
        return config


class _Steps:
    """A streamer, which gets the prompt and then each step's tokens on the host."""

    def __init__(self, notify: Callable[[], object]) -> None:
        self._notify = notify
        self._seen = 0

    def put(self, _: torch.Tensor) -> None:
        self._seen += 1
        if self._seen > 1:
            self._notify()

    def end(self) -> None:
        pass
