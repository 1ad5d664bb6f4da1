"""Generate with CTranslate2, whose decoding loop is its own and runs in a thread for each caller."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch

from ...saved.engine import Engine, Tokens
from ...saved.forms import Opening
from ..shared.engines.limits import Limit

NAME = "CTranslate2"
_GREEDY_AND_ENDLESS = {"beam_size": 1, "end_token": []}


def index_of(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.current_device() if device.index is None else device.index


def open_file(path: Path, opening: Opening) -> CTranslate2:
    options = {name: opening.options[name] for name in ("callers", "limit", "translates", "parameters")}
    return CTranslate2(path.parent, opening.device, opening.threads or opening.options["threads"], **options)


class CTranslate2(Engine):
    """A model that `translates` has an encoder."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        threads: int,
        callers: int,
        limit: Sequence[Any] | None,
        translates: bool,
        parameters: Mapping[str, Any],
    ) -> None:
        kind = ctranslate2.Translator if translates else ctranslate2.Generator
        place = {"device": device.type, "device_index": index_of(device)}
        self.runtime = kind(str(folder), **place, inter_threads=callers, intra_threads=threads, **parameters)
        vocabulary = folder / ("shared_vocabulary.json" if translates else "vocabulary.json")
        self._names: list[str] = json.loads(vocabulary.read_bytes())
        self._ids = {name: number for number, name in enumerate(self._names)} if translates else {}
        self._translates = translates
        self._limit = Limit(*limit) if limit else None

    def generate(self, prompts: Sequence[Tokens], new_tokens: int, on_step: Callable[[], object]) -> list[list[int]]:
        if self._limit:
            self._limit.require(max(map(len, prompts)) + new_tokens - 1)
        named, waiting = list(map(self._named, prompts)), set(range(len(prompts)))
        # It reads as much at once as the shortest prompt has, and the rest of a longer one in steps of decoding.
        shortest = min(map(len, prompts))
        first_steps = [0 if self._translates else len(prompt) - shortest for prompt in prompts]
        last_to_start = first_steps.index(max(first_steps))

        def on_token(made: Any) -> bool:
            if waiting and made.step >= first_steps[made.batch_id]:
                waiting.discard(made.batch_id)
                if not waiting:
                    on_step()
            elif not waiting and made.batch_id == last_to_start:
                on_step()
            return False

        if self._translates:
            results = self._translate(named, new_tokens, callback=on_token)
            return [[self._ids[name] for name in result.hypotheses[0]] for result in results]
        # Beside a prompt of one token, it counts and returns those steps too.
        echoed = first_steps if shortest == 1 else [0] * len(prompts)
        results = self.runtime.generate_batch(
            named,
            max_length=max(echoed) + new_tokens,
            include_prompt_in_result=False,
            callback=on_token,
            **_GREEDY_AND_ENDLESS,
        )
        return [result.sequences_ids[0][at : at + new_tokens] for result, at in zip(results, echoed, strict=True)]

    def follow(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        if self._limit:
            self._limit.require(len(prompt) + len(continuation) - 1)
        start, forced, count = self._named(prompt), self._named(continuation[:-1]), len(continuation)
        if self._translates:
            (result,) = self._translate([start], count, target_prefix=[forced], return_logits_vocab=True)
        else:
            # As when it generates: all but the prompt's last token at once, and then one token at a time.
            (result,) = self.runtime.generate_batch(
                [start[-1:] + forced],
                static_prompt=start[:-1],
                cache_static_prompt=False,
                max_length=count,
                return_logits_vocab=True,
                **_GREEDY_AND_ENDLESS,
            )
        return torch.stack([_as_tensor(row).flatten() for row in result.logits[0]])

    def read(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        if self._translates:
            return self.follow(prompt, continuation)
        text = [*prompt, *continuation[:-1]]
        if self._limit:
            self._limit.require(len(text))
        return _as_tensor(self.runtime.forward_batch([text]))[0, -len(continuation) :]

    def _translate(self, sources: list[list[str]], new_tokens: int, **options: Any) -> Any:
        lengths = {"max_input_length": 0, "min_decoding_length": 0, "max_decoding_length": new_tokens}
        return self.runtime.translate_batch(sources, **lengths, **_GREEDY_AND_ENDLESS, **options)

    def _named(self, tokens: Tokens) -> list[str]:
        return [self._names[token] for token in tokens]


def _as_tensor(view: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(view.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)))
