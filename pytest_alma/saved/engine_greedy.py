"""Greedy decoding with the few rules that cost an engine nothing: end tokens, a least length, a repetition penalty."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np


class Greedy:
    """Collects `rows`, each up to its end token, `most` tokens, or the token for which `on_token` gives true.

    No row ends before `least` tokens. `penalty` applies to the tokens of a row, and to those that it has `seen` before.
    """

    def __init__(
        self,
        seen: Sequence[Collection[int]],
        most: int,
        ends: Collection[int] = (),
        least: int = 0,
        penalty: float = 1,
        on_token: Callable[[int], bool] = lambda _: False,
    ) -> None:
        self.most, self.ends, self.least, self.penalty = most, list(ends), least, penalty
        self.rows: list[list[int]] = [[] for _ in seen]
        self.done = [False] * len(seen)
        self._seen = [set(tokens) for tokens in seen]
        self._on_token = on_token

    def best(self, row: int, logits: Any, penalised: Collection[int] = ()) -> int:
        """The row's next token. It changes `logits`, an array in which the tokens in `penalised` have their penalty."""
        if self.penalty != 1:
            repeated = list(self._seen[row].difference(penalised))
            own = logits[repeated]
            logits[repeated] = np.where(own < 0, own * self.penalty, own / self.penalty)
        if len(self.rows[row]) < self.least:
            logits[[token for token in self.ends if token < len(logits)]] = -np.inf
        return int(logits.argmax())

    def is_surely_best(self, row: int, token: int, penalised: Collection[int]) -> bool:
        """Whether the token that leads once those in `penalised` have their penalty also leads under all the rules."""
        if token in self.ends and len(self.rows[row]) < self.least:
            return False
        return self.penalty == 1 or (self.penalty > 1 and (token in penalised or token not in self._seen[row]))

    def add(self, row: int, token: int) -> None:
        self.rows[row].append(token)
        self._seen[row].add(token)
        self.done[row] = self._on_token(token) or token in self.ends or len(self.rows[row]) == self.most
