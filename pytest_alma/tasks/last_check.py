"""Try a winner's folder as it will be served: on unseen samples, and on the sizes that the data did not have."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..checking.outputs.reference import Reference
from ..errors import UnsupportedInput
from ..jobs import trees
from ..jobs.calls import Call
from ..saved import loading, manifest
from ..session.experiment import Finding, LastCheck
from ..system import clock
from .agreement import Agreement, Tokens

# The extremes are too few and too odd to judge rounding by. Only a file that has lost the answer is above this.
_MOST_ERROR_AT_EXTREMES = 0.5
LEAST_STEPS = 128
_SHARE_OF_THE_TIME = 0.6
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}


@dataclass(frozen=True)
class _AsServed(LastCheck):
    """`kind` says what the samples are, as "unseen texts" does."""

    least: float
    seconds: float
    kind: str

    def finding(self, folder: Path, original: Any, seconds_left: float = math.inf) -> Finding:
        try:
            with torch.no_grad():
                found = self._found(folder, original, seconds_left)
        except UnsupportedInput as error:
            return Finding(0.0, objection=f"its file refuses an input that the model takes: {error}")
        return self._judged(found)

    def _judged(self, found: Finding) -> Finding:
        return found._replace(objection=f"it has only {found.words}") if found.score < self.least - 1e-9 else found

    @abstractmethod
    def _found(self, folder: Path, original: Any, seconds_left: float) -> Finding: ...


@dataclass(frozen=True)
class OnUnseenData(_AsServed):
    unseen: Agreement
    count: int
    extremes: Sequence[Reference]

    def early_objection(self, converted: Callable[..., Any], device: str) -> str | None:
        with suppress(Exception):  # the folder's refusal says it better
            return self._judged(self._on_unseen(partial(_from_the_cpu, converted, torch.device(device)))).objection
        return None

    def _on_unseen(self, model: Callable[..., Any]) -> Finding:
        value = self.unseen(model)
        return Finding(value, self.unseen.measure.in_words(value, f"{self.count} {self.kind}"))

    def _found(self, folder: Path, original: Any, seconds_left: float) -> Finding:
        served = loading.load(folder, original if loading.needs_the_original(folder) else None)
        model = partial(_from_the_cpu, served, torch.device(manifest.read(folder).device))
        checks = (one.check(model, math.inf) for one in self.extremes)
        is_lost = any(one.mismatch or one.error is None or one.error > _MOST_ERROR_AT_EXTREMES for one in checks)
        fault = "its outputs are far off for the longest or shortest input, or the largest batch" if is_lost else None
        return self._on_unseen(model)._replace(objection=fault)


@dataclass(frozen=True)
class OnUnseenPrompts(_AsServed):
    """The folder writes until there are enough `steps`, and the original reads each text in a single call.

    The other way round, the original would take many times as long for as many steps.
    """

    prompts: Sequence[Sequence[int]]
    new_tokens: int
    steps: int

    def _found(self, folder: Path, original: Any, seconds_left: float) -> Finding:
        end, used, agreeing = clock.now() + _SHARE_OF_THE_TIME * seconds_left, 0, list[bool]()
        # Loading converts the original that it gets.
        served = loading.load(folder, copy.deepcopy(original) if loading.needs_the_original(folder) else None)
        while used < len(self.prompts) and len(agreeing) < (self.steps if clock.now() < end else LEAST_STEPS):
            ids = torch.tensor([self.prompts[used]], device=original.device)
            given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": self.new_tokens}
            agreeing += _agreeing(original, given | _GREEDY, served.generate(**given, **_GREEDY))
            used += 1
        value = sum(agreeing) / len(agreeing)
        return Finding(value, Tokens().in_words(value, f"{used} {self.kind}", f"{len(agreeing):,}"))


def _agreeing(original: Any, given: dict[str, Any], text: torch.Tensor) -> list[bool]:
    """For each new token, whether the original would have picked it too, under its own generation_config."""
    start, processors = original.generate(**given, custom_generate=_start_and_processors)
    read = {"input_ids": text, "attention_mask": torch.ones_like(text)}
    if original.config.is_encoder_decoder:
        read = {name: given[name] for name in read} | {"decoder_input_ids": text}
    logits = original(**read, use_cache=False).logits.float()
    scores = ((at, processors(text[:, :at], logits[:, at - 1])[0]) for at in range(start, text.shape[1]))
    return [bool(row[text[0, at]] == row.max()) for at, row in scores]


def _start_and_processors(model: Any, input_ids: torch.Tensor, logits_processor: Any, **kwargs: Any) -> Any:
    return input_ids.shape[1], logits_processor


def _from_the_cpu(model: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """The data and the original's answers are there. Not yet run on a GPU."""
    call = Call(args, kwargs).to(device)
    return trees.map_tensors(torch.Tensor.cpu, model(*call.args, **call.kwargs))
