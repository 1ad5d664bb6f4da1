"""From the user's prompts to the token ids that every engine gets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from statistics import fmean
from typing import Any

from ...errors import UsageError, one_line
from ...jobs.data import Data, Drawn
from ...settings import Settings

_MOST_PROMPTS = 1024
_FORMS = "a string, a list of chat messages such as {'role': 'user', 'content': 'Hi'}, or a list of token ids"


@dataclass(frozen=True)
class PromptData(Data):
    """Each batch is the token ids of one prompt. A search chooses by the `choosing` ones, if there are any."""

    tokenizer: Any = None
    new_tokens: int = 1
    choosing: Drawn | None = None


@dataclass(frozen=True)
class Prompts:
    """What `alma.generate` was given besides the model."""

    tokenizer: Any
    prompts: Any
    new_tokens: Any
    choosing: Any = None

    def as_data(self, settings: Settings, *, calibrates: bool) -> PromptData:
        if isinstance(self.new_tokens, bool) or not isinstance(self.new_tokens, Integral) or int(self.new_tokens) < 1:
            raise UsageError(f"max_new_tokens must be a whole number of at least 1, not {self.new_tokens!r}.")
        wanted = settings.calibration if calibrates else None
        calibration = None if wanted is None else self._drawn(wanted, settings)
        timing, choosing = self._drawn(self.prompts, settings), self.choosing and self._drawn(self.choosing, settings)
        return PromptData(timing, calibration, self.tokenizer, int(self.new_tokens), choosing or None)

    def _drawn(self, given: Any, settings: Settings) -> Drawn:
        if isinstance(given, str):
            given = [given]
        if isinstance(given, Mapping) or not isinstance(given, Iterable):
            raise UsageError(f"prompts must be a list, not a {type(given).__name__}. Each prompt is {_FORMS}.")
        prompts = list(islice(given, _MOST_PROMPTS + 1))
        if not prompts:
            raise UsageError("there are no prompts. The list is empty, or an iterator that was used up.")
        whole, prompts = len(prompts) <= _MOST_PROMPTS, prompts[:_MOST_PROMPTS]
        if settings.inputs:
            prompts = list(map(settings.inputs, prompts))
        rows = [
            self._tokens(prompt, number) for number, prompt in enumerate([prompts] if is_chat(prompts) else prompts, 1)
        ]
        sizes = list(map(len, rows))
        return Drawn(rows, sizes, fmean(sizes), len(rows), whole)

    def _tokens(self, prompt: Any, number: int) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str) or is_chat(prompt):
            prompt = self._encoded(prompt, number)
        elif not isinstance(prompt, Sequence) or not all(isinstance(token, Integral) for token in prompt):
            raise UsageError(f"prompt {number} is {prompt!r:.60}. A prompt is {_FORMS}.")
        if not prompt:
            raise UsageError(f"prompt {number} has no tokens. Give it some text.")
        return list(map(int, prompt))

    def _encoded(self, prompt: Any, number: int) -> Any:
        if not hasattr(self.tokenizer, "apply_chat_template"):
            kind = type(self.tokenizer).__name__
            raise UsageError(f"alma.generate takes a model, its tokenizer and prompts, and the tokenizer is a {kind}.")
        if not isinstance(prompt, str) and not self.tokenizer.chat_template:
            raise UsageError(f"prompt {number} is a chat, and the tokenizer has no chat template. Pass a string.")
        try:
            if isinstance(prompt, str):
                return self.tokenizer(prompt)["input_ids"]
            return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
        except Exception as error:
            raise UsageError(f"the tokenizer raised {one_line(error)}, on prompt {number}.") from error


def is_chat(prompt: Any) -> bool:
    return (
        isinstance(prompt, list | tuple)
        and bool(prompt)
        and all(isinstance(part, Mapping) and "role" in part for part in prompt)
    )
