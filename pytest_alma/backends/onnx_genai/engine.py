"""Generate with onnxruntime-genai. Each call has a generator, and so a key-value cache, of its own."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime_genai as genai
import torch

from ...errors import ConversionError
from ...saved.engine import FIRST_ROOM, Decoder, Engine, Tokens
from ..shared.engines import batches
from ..shared.engines.architectures import Limit

NAME = "onnxruntime-genai"
MOST_ROWS = 32
# It masks every token that equals the padding, even inside a prompt, so the padding must be no real token.
_PADDING = -1
# A saved folder has the model's own values for these, for the runtime's other users.
PLAIN_SEARCH = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
}

genai.disable_telemetry_events()


class _Loaded(NamedTuple):
    model: Any
    end_token: int


class OnnxGenai(Engine):
    """The runtime insists on an end token, and stops a row there. So it is told of one that the model does not make.

    That is the vocabulary's last. If the model does make it, the one before takes its place and the call starts again,
    which the calls before the timing have settled. A model that `pads` takes prompts of unequal length together.
    """

    def __init__(
        self, path: Path, device: torch.device, threads: int, tf32: bool, limit: Sequence[Any], pads: bool
    ) -> None:
        self._folder, self._device, self._threads, self._tf32 = path.parent, device, threads, tf32
        self._limit, self._pads = Limit(*limit), pads
        self._vocabulary_size: int = json.loads(path.with_name("genai_config.json").read_bytes())["model"]["vocab_size"]
        self._lock = threading.Lock()
        self._loaded = self._load(self._vocabulary_size - 1)
        self.device_type: str = self._loaded.model.device_type

    def generate(self, prompts: Sequence[Tokens], new_tokens: int, on_step: Callable[[], object]) -> list[list[int]]:
        longest = max(map(len, prompts))
        self._limit.require(longest + new_tokens - 1)
        if len(prompts) > (most := self._most_rows(prompts)):
            return batches.in_pieces(self, most, prompts, new_tokens, on_step)
        padded = _padded(prompts)
        reported = 0  # a run that meets the end token starts again
        while True:
            loaded = self._loaded
            generator, steps = _generator(loaded.model, len(prompts), longest + new_tokens), []
            generator.append_tokens(padded)
            while True:
                generator.generate_next_token()
                steps.append(generator.get_next_tokens().tolist())
                if len(steps) > reported:
                    reported += 1
                    on_step()
                if len(steps) == new_tokens:
                    return [list(row) for row in zip(*steps, strict=True)]
                if loaded.end_token in steps[-1]:
                    break
            self._replace_end_token(loaded)

    def follow(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        self._limit.require(len(prompt) + len(continuation) - 1)
        logits = np.empty((len(continuation), self._vocabulary_size), np.float32)
        generator = _generator(self._loaded.model, 1, len(prompt) + len(continuation))
        for place in range(len(continuation)):
            generator.append_tokens(np.array(continuation[place - 1 : place] if place else prompt, np.int32))
            logits[place] = generator.get_logits()[0, -1]
        return torch.from_numpy(logits)

    def read(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        if not self._pads:  # it gives only the last logits
            return self.follow(prompt, continuation)
        text = [*prompt, *continuation[:-1]]
        self._limit.require(len(text))
        generator = _generator(self._loaded.model, 1, len(text) + 1)
        generator.append_tokens(np.array(text, np.int32))
        return torch.from_numpy(generator.get_output("logits")[0, -len(continuation) :].astype(np.float32))

    @contextmanager
    def decoding(self, prompts: Sequence[Tokens], new_tokens: int, ends: Collection[int] = ()) -> Iterator[Decoder]:
        most, room = self._most_rows(prompts), min(new_tokens, FIRST_ROOM)
        pieces = [prompts[start : start + most] for start in range(0, len(prompts), most)]
        yield batches.joined([_Decoder(self._loaded, self._limit, piece, room) for piece in pieces], most)

    def _most_rows(self, prompts: Sequence[Tokens]) -> int:
        return MOST_ROWS if self._pads or len(set(map(len, prompts))) == 1 else 1

    def _replace_end_token(self, met: _Loaded) -> None:
        if not met.end_token:
            raise ConversionError(f"{NAME} stops at an end token, and this model has made every token that it has")
        with self._lock:
            if self._loaded is met:
                self._loaded = self._load(met.end_token - 1)

    def _load(self, end_token: int) -> _Loaded:
        config = genai.Config(str(self._folder))
        model = {
            "eos_token_id": end_token,
            "pad_token_id": _PADDING,
            "context_length": self._limit.tokens + 1,  # it counts the last new token, which the model never reads
            "decoder": {"session_options": {"intra_op_num_threads": self._threads}},
        }
        config.overlay(json.dumps({"model": model}))
        if self._device.type == "cuda":
            config.set_provider_option("cuda", "device_id", str(batches.gpu_index(self._device)))
            config.set_provider_option("cuda", "use_tf32", str(int(self._tf32)))
        return _Loaded(genai.Model(config), end_token)


class _Decoder:
    """The runtime can take tokens back only from a lone row, so a batch splits into rows once it has to."""

    def __init__(self, loaded: _Loaded, limit: Limit, prompts: Sequence[Tokens], room: int) -> None:
        self._loaded, self._limit, self._prompts, self._room = loaded, limit, prompts, room
        self._generator: Any = None
        self._length = 0
        self._cached: list[list[int]] = []
        self._logits: Any = None
        self._apart: Decoder | None = None

    def __call__(self, rows: Sequence[Tokens]) -> Any:
        if self._apart:
            return self._apart(rows)
        texts = [[*prompt, *row] for prompt, row in zip(self._prompts, rows, strict=True)]
        longest, before, self._cached = max(map(len, texts)), self._cached, texts
        self._limit.require(longest)
        goes_on, last = [text[:-1] for text in texts] == before, [text[-1] for text in texts]
        if before and not goes_on and len(texts) > 1:
            alone = [_Decoder(self._loaded, self._limit, [prompt], self._room) for prompt in self._prompts]
            self._generator, self._apart = None, batches.joined(alone, 1)
            return self._apart(rows)
        if longest >= self._length or (len(texts) > 1 and self._loaded.end_token in last):
            self._length = min(longest + max(self._room, len(rows[0])), self._limit.tokens + 1)
            self._generator = _generator(self._loaded.model, len(texts), self._length)
            self._generator.append_tokens(_padded(texts))
        elif len(texts) > 1:
            # A batch takes no more tokens, so its search is left with just these to pick.
            self._logits.fill(0)
            self._logits[range(len(last)), 0, last] = 1
            self._generator.set_logits(self._logits)
            self._generator.generate_next_token()
        else:
            kept = batches.still_cached(before[0], texts[0])
            if not goes_on:
                self._generator.rewind_to(kept)
            self._generator.append_tokens(np.array(texts[0][kept:], np.int32))
        self._logits = self._generator.get_logits()
        return self._logits[:, 0]


def _padded(rows: Sequence[Tokens]) -> Any:
    longest = max(map(len, rows))
    return np.array([[*row, *[_PADDING] * (longest - len(row))] for row in rows], np.int32)


def _generator(model: Any, rows: int, length: int) -> Any:
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(batch_size=rows, max_length=length, **PLAIN_SEARCH)
    return genai.Generator(model, parameters)
