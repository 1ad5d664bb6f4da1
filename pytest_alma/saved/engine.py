"""What generates text: transformers' `generate`, or a runtime that is built for the job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .engine_greedy import Greedy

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
