"""Generate with onnxruntime-genai. Each call has a generator, and so a key-value cache, of its own."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime_genai as genai
import torch

from ...errors import ConversionError
from ...saved.engine import Engine, Tokens
from ...saved.forms import Opening
from ..shared.engines import batches
from ..shared.engines.limits import Limit

NAME = "onnxruntime-genai"
MOST_ROWS = 32
# It masks every token that equals the padding, even inside a prompt, so the padding must be no real token.
_PADDING = -1

genai.disable_telemetry_events()


def open_file(path: Path, opening: Opening) -> OnnxGenai:
    options = opening.options
    threads = opening.threads or options["threads"]
    return OnnxGenai(path.parent, opening.device, threads, options["tf32"], options["limit"], options["pads"])


class _Loaded(NamedTuple):
    model: Any
    end_token: int


class OnnxGenai(Engine):
    """The runtime insists on an end token, and stops a row there. So it is told of one that the model does not make.

    That is the vocabulary's last. If the model does make it, the one before takes its place and the call starts again,
    which the calls before the timing have settled. A model that `pads` takes prompts of unequal length together.
    """

    def __init__(
        self, folder: Path, device: torch.device, threads: int, tf32: bool, limit: Sequence[Any], pads: bool
    ) -> None:
        self._folder, self._device, self._threads, self._tf32 = folder, device, threads, tf32
        self._limit, self._pads = Limit(*limit), pads
        self._vocabulary_size: int = json.loads((folder / "genai_config.json").read_bytes())["model"]["vocab_size"]
        self._lock = threading.Lock()
        self._loaded = self._load(self._vocabulary_size - 1)
        self.device_type: str = self._loaded.model.device_type

    def generate(self, prompts: Sequence[Tokens], new_tokens: int, on_step: Callable[[], object]) -> list[list[int]]:
        longest = max(map(len, prompts))
        self._limit.require(longest + new_tokens - 1)
        most = MOST_ROWS if self._pads or all(len(prompt) == longest for prompt in prompts) else 1
        if len(prompts) > most:
            return batches.in_pieces(self, most, prompts, new_tokens, on_step)
        padded = np.array([[*prompt, *[_PADDING] * (longest - len(prompt))] for prompt in prompts], np.int32)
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
            index = torch.cuda.current_device() if self._device.index is None else self._device.index
            config.set_provider_option("cuda", "device_id", str(index))
            config.set_provider_option("cuda", "use_tf32", str(int(self._tf32)))
        return _Loaded(genai.Model(config), end_token)


def _generator(model: Any, rows: int, length: int) -> Any:
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(batch_size=rows, max_length=length, do_sample=False)
    return genai.Generator(model, parameters)
