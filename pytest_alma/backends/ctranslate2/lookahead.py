"""Logits for a caller that picks the tokens, from a runtime that keeps no cache between its calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...saved.engine import Tokens

_FIRST_STEPS, _MOST_STEPS = 8, 64

_Text = tuple[tuple[int, ...], tuple[int, ...]]


class Guess(NamedTuple):
    """The likeliest tokens after a text, and the logits that each was picked from."""

    tokens: Tokens
    logits: Sequence[Any]


class Lookahead:
    """Each call of `guess(prompts, rows, count)` reads its texts again. So it runs ahead, and keeps the logits.

    It runs the further ahead, the more often the caller picks the likeliest tokens. With `by_length`, a batch of
    `guess` has prompts of one length.
    """

    def __init__(
        self,
        guess: Callable[[Sequence[Tokens], Sequence[Tokens], int], list[Guess]],
        prompts: Sequence[Tokens],
        ends: Collection[int],
        *,
        by_length: bool,
    ) -> None:
        self._guess, self._prompts, self._ends, self._by_length = guess, list(map(tuple, prompts)), set(ends), by_length
        self._known: dict[_Text, Any] = {}
        self._steps = self._wrong_guesses = self._last_step = 0

    def __call__(self, rows: Sequence[Tokens]) -> Any:
        texts = list(zip(self._prompts, map(tuple, rows), strict=True))
        wanted = [text for text in dict.fromkeys(texts) if self._ends.isdisjoint(text[1])] or texts
        if any(text not in self._known for text in wanted):
            self._wrong_guesses += self._steps < self._last_step
            count = min((2 * self._steps + _FIRST_STEPS) // (self._wrong_guesses + 1), _MOST_STEPS)
            self._known, self._last_step = self._run_ahead(wanted, count), self._steps + count
        self._steps += 1
        return np.stack([self._known.get(text, self._known[wanted[0]]) for text in texts])

    def _run_ahead(self, texts: Sequence[_Text], count: int) -> dict[_Text, Any]:
        groups, known = defaultdict(list), dict[_Text, Any]()
        for text in texts:
            groups[len(text[0]) if self._by_length else 0].append(text)
        for group in groups.values():
            prompts, rows = zip(*group, strict=True)
            for (prompt, row), guess in zip(group, self._guess(prompts, rows, count), strict=True):
                known |= {(prompt, (*row, *guess.tokens[:at])): logits for at, logits in enumerate(guess.logits)}
        return known
