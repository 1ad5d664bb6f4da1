"""What generates text: transformers' `generate`, or a runtime that is built for the job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Tokens = Sequence[int]
# From each row's new tokens so far to an array with the logits of its next one, which lasts until the next call.
Decoder = Callable[[Sequence[Tokens]], Any]
# A cache has room for at most so many new tokens at first, and is made anew if a text outgrows it.
FIRST_ROOM = 1024


class Engine(ABC):
    """For an encoder-decoder model, a prompt goes to the encoder, and new tokens follow the decoder's start token."""

    @abstractmethod
    def generate(self, prompts: Sequence[Tokens], new_tokens: int, on_step: Callable[[], object]) -> list[list[int]]:
        """Exactly so many tokens for each prompt, each the likeliest, with the end token as an ordinary one.

        It calls `on_step` when every row's first token is on the host, and again after each later step. It reuses
        nothing from an earlier call's cache, and several callers may be in it at once.
        """

    @abstractmethod
    def follow(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        """Float32 logits on the CPU, computed as in decoding. Row i follows the prompt and `continuation[:i]`."""

    def follow_all(self, prompts: Sequence[Tokens], continuations: Sequence[Tokens]) -> list[torch.Tensor]:
        """`follow` for a batch, which an engine may run as one."""
        return [self.follow(*row) for row in zip(prompts, continuations, strict=True)]

    def read(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        """What `follow` gives, by the quickest way."""
        return self.follow(prompt, continuation)

    @contextmanager
    def decoding(self, prompts: Sequence[Tokens], new_tokens: int, ends: Collection[int] = ()) -> Iterator[Decoder]:
        """For a caller that picks the tokens. It may change earlier ones too, as a beam search does.

        It expects about `new_tokens` steps. It has no use for the logits of a row that holds one of `ends`.
        """

        def read_again(rows: Sequence[Tokens]) -> Any:
            return torch.stack([self.read(one, [*row, 0])[-1] for one, row in zip(prompts, rows, strict=True)]).numpy()

        yield read_again

    def write(self, prompts: Sequence[Tokens], greedy: Greedy) -> None:
        """Fill `greedy`, as quickly as `generate` would."""
        fed: list[list[int]] = [[] for _ in prompts]
        with self.decoding(prompts, greedy.most) as decoder:
            while not all(greedy.done):
                for row, logits in enumerate(decoder(fed)):
                    if not greedy.done[row]:
                        greedy.add(row, greedy.best(row, logits))
                    fed[row].append(greedy.rows[row][-1])  # a row that has ended keeps step with the others


class Greedy:
    """Greedy decoding with the few rules that cost an engine nothing: end tokens, a least length, a repetition penalty.

    Collects `rows`, each up to its end token, `most` tokens, or the token for which `on_token` gives true.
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
