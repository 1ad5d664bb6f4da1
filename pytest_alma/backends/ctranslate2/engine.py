"""Generate with CTranslate2, whose decoding loop is its own and runs in a thread for each caller."""

from __future__ import annotations

import ctypes
import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...errors import fixable
from ...saved.engine import Decoder, Engine, Greedy, Tokens
from ..shared.engines.architectures import Limit
from ..shared.engines.batches import gpu_index
from .library import ctranslate2, require_exact_sums
from .lookahead import Guess, Lookahead

NAME = "CTranslate2"
_GREEDY_AND_ENDLESS = {"beam_size": 1, "end_token": []}
_MOST_WITH_LOGITS = 512  # it keeps all the logits of a run until that ends
_CUBLAS_PACKAGE = '"nvidia-cublas-cu12<12.8.5"'  # later ones bring an NVRTC that torch would take for its own
_CUBLAS, _CUBLAS_FOLDER = ("cublas64_12.dll", "bin") if sys.platform == "win32" else ("libcublas.so.12", "lib")


class CTranslate2(Engine):
    """A model that `translates` has an encoder."""

    def __init__(
        self,
        path: Path,
        device: torch.device,
        threads: int,
        callers: int,
        limit: Sequence[Any] | None,
        translates: bool,
        parameters: Mapping[str, Any],
    ) -> None:
        if device.type == "cuda":
            _require_cublas()
        kind = ctranslate2.Translator if translates else ctranslate2.Generator
        place = {"device": device.type, "device_index": gpu_index(device)}
        self.runtime = kind(str(path.parent), **place, inter_threads=callers, intra_threads=threads, **parameters)
        if device.type == "cpu" and self.runtime.compute_type.startswith("int8"):
            require_exact_sums()
        vocabulary = path.with_name("shared_vocabulary.json" if translates else "vocabulary.json")
        self._names: list[str] = json.loads(vocabulary.read_bytes())
        self._ids = {name: number for number, name in enumerate(self._names)} if translates else {}
        self._translates = translates
        self._limit = Limit(*limit or ())

    def generate(self, prompts: Sequence[Tokens], new_tokens: int, on_step: Callable[[], object]) -> list[list[int]]:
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
            return list(map(self._tokens_of, self._translate(named, new_tokens, callback=on_token)))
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
        self._limit.require(len(text))
        return _as_tensor(self.runtime.forward_batch([text]))[0, -len(continuation) :]

    @contextmanager
    def decoding(self, prompts: Sequence[Tokens], new_tokens: int, ends: Collection[int] = ()) -> Iterator[Decoder]:
        def guess(prompts: Sequence[Tokens], rows: Sequence[Tokens], count: int) -> list[Guess]:
            count = self._room(len(prompts[0]) + len(rows[0]), count)
            results = self._go_on(prompts, rows, count, ends, return_logits_vocab=True)
            known = len(rows[0]) if self._translates else 0
            return [
                Guess(self._tokens_of(result)[known:], [_as_array(one) for one in result.logits[0][known:]])
                for result in results
            ]

        yield Lookahead(guess, prompts, ends, by_length=not self._translates)

    def write(self, prompts: Sequence[Tokens], greedy: Greedy) -> None:
        """Its loop has a penalty, but only for the tokens that the loop made. So a row may have to start again."""
        if len(prompts) > 1 or (greedy.penalty == 1 and not greedy.least):
            self._write_together(prompts, greedy)
        for row, prompt in enumerate(prompts):
            while not greedy.done[row]:
                self._write_alone(prompt, row, greedy)

    def _write_together(self, prompts: Sequence[Tokens], greedy: Greedy) -> None:
        """Each row up to the first token that the rules may turn down."""
        shortest = min(map(len, prompts))
        forced = [0 if self._translates else len(prompt) - shortest for prompt in prompts]
        # The rest of a longer prompt goes through its loop, and so counts as made.
        made = [set(prompt[len(prompt) - count :]) for prompt, count in zip(prompts, forced, strict=True)]

        def on_token(step: Any) -> bool:
            row, token = int(step.batch_id), step.token_id
            if step.step < forced[row]:
                return False
            if not greedy.is_surely_best(row, token, made[row]) or len(greedy.rows[row]) == count:
                return True
            made[row].add(token)
            greedy.add(row, token)
            return greedy.done[row]

        count = self._room(max(map(len, prompts)), greedy.most)
        # Beside a prompt of one token, it counts the forced steps too.
        steps = count + (max(forced) if shortest == 1 else 0)
        self._go_on(prompts, [()] * len(prompts), steps, (), callback=on_token, repetition_penalty=greedy.penalty)

    def _write_alone(self, prompt: Tokens, row: int, greedy: Greedy) -> None:
        """Up to the first token that the rules change."""
        before = list(greedy.rows[row])
        forced = len(before) if self._translates else 0
        made = set(before[:forced])

        def on_token(step: Any) -> bool:
            if step.step < forced:
                return False
            token = step.token_id
            if not greedy.is_surely_best(row, token, made):
                token = greedy.best(row, _as_array(step.logits), made)
            made.add(token)
            greedy.add(row, token)
            return greedy.done[row] or token != step.token_id

        needs_logits, left = greedy.penalty != 1, greedy.most - len(before)
        count = self._room(len(prompt) + len(before), min(left, _MOST_WITH_LOGITS) if needs_logits else left)
        least = min(max(greedy.least - len(before), 0), count)
        options = {"callback": on_token, "repetition_penalty": greedy.penalty, "return_logits_vocab": needs_logits}
        self._go_on([prompt], [before], count, greedy.ends, least, **options)

    def _room(self, length: int, wanted: int) -> int:
        """How many of the wanted tokens can follow a text of this length."""
        self._limit.require(length)
        return min(wanted, self._limit.tokens + 1 - length)

    def _go_on(
        self,
        prompts: Sequence[Tokens],
        rows: Sequence[Tokens],
        count: int,
        ends: Collection[int],
        least: int = 0,
        **options: Any,
    ) -> Any:
        """Up to `count` tokens after `rows`, which are equally long. A translator's steps and results include those."""
        options |= {"end_token": [token for token in ends if token < len(self._names)], "return_end_token": True}
        if self._translates:
            sources, known = list(map(self._named, prompts)), len(rows[0])
            prefixes = list(map(self._named, rows)) if known else None
            return self._translate(
                sources, known + count, target_prefix=prefixes, min_decoding_length=known + least, **options
            )
        texts = [self._named([*prompt, *row]) for prompt, row in zip(prompts, rows, strict=True)]
        return self.runtime.generate_batch(
            texts, max_length=count, min_length=least, include_prompt_in_result=False, **options
        )

    def _translate(self, sources: list[list[str]], new_tokens: int, **options: Any) -> Any:
        lengths = {"max_input_length": 0, "min_decoding_length": 0, "max_decoding_length": new_tokens}
        return self.runtime.translate_batch(sources, **lengths | _GREEDY_AND_ENDLESS | options)

    def _tokens_of(self, result: Any) -> list[int]:
        return [self._ids[name] for name in result.hypotheses[0]] if self._translates else result.sequences_ids[0]

    def _named(self, tokens: Tokens) -> list[str]:
        return [self._names[token] for token in tokens]


def _as_array(logits: Any) -> Any:
    return _as_tensor(logits).numpy().ravel()


def _as_tensor(view: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(view.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)))


def _require_cublas() -> None:
    """CTranslate2's wheels open the cuBLAS of CUDA 12 by its name alone, whichever CUDA torch was built for.

    pip's copy is not on the loader's path, but once a library is loaded, its name finds it.
    """
    installed = (Path(entry, "nvidia", "cublas", _CUBLAS_FOLDER, _CUBLAS) for entry in sys.path)
    try:
        ctypes.CDLL(next((str(path) for path in installed if path.is_file()), _CUBLAS), winmode=0)
    except OSError as error:
        raise fixable(f"CTranslate2 needs {_CUBLAS} on a GPU: pip install {_CUBLAS_PACKAGE}") from error
