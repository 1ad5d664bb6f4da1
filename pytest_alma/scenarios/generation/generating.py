"""What the steps know about a generation, and what they ask of transformers' `generate`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...worker.context import Context


@dataclass
class Generating:
    """`model` is the transformers model that `generate` drives. No timed sequence has more than `longest` tokens,
    new ones included, and no batch more than `rows`. `for_prompt` takes the first pass, if a step leaves that one out.
    """

    model: Any
    tokenizer: Any
    longest: int
    rows: int
    new_tokens: int
    static_cache: bool = False
    for_prompt: Callable[..., Any] | None = None

    @staticmethod
    def of(context: Context) -> Generating:
        """For a step that serves no other scenario."""
        generating = context.brief(Generating)
        assert generating is not None
        return generating

    def wrap_encoder(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """`generate` calls an encoder directly, so a step that wraps the whole model would miss it."""
        if self.model.config.is_encoder_decoder:
            encoder = self.model.get_encoder()
            encoder.forward = wrap(encoder.forward)
