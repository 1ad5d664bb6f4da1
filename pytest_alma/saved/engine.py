"""What generates text: transformers' `generate`, or a runtime that is built for the job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

Tokens = Sequence[int]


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
