"""The longest sequence for which an engine computes what the model does."""

from __future__ import annotations

from typing import Any, NamedTuple

from ....errors import Unavailable, UnsupportedInput
from ....scenarios.generation.generating import Generating
from ....worker.context import Context
from . import architectures


class Limit(NamedTuple):
    """It counts the tokens that the model reads, which the last new one is not among."""

    tokens: int
    reason: str

    def require(self, tokens: int) -> None:
        if tokens > self.tokens:
            raise UnsupportedInput(
                f"a sequence of {tokens} tokens is too long: {self.reason}. Shorten input_ids, or lower max_new_tokens."
            )


def of_positions(config: Any) -> Limit:
    return Limit(config.max_position_embeddings, f"the model has {config.max_position_embeddings} positions")


def of_window(config: Any, engine: str) -> Limit | None:
    """For an engine that lacks transformers' sliding window, which changes nothing until a sequence outgrows it."""
    window = architectures.sliding_window(config)
    return Limit(window, f"{engine} cannot follow this model's sliding window of {window} tokens") if window else None


def tightest(context: Context, *limits: Limit | None) -> Limit | None:
    """Raises Unavailable if the item's own sequences exceed it."""
    limit, longest = min(filter(None, limits), default=None), Generating.of(context).longest
    if limit and longest - 1 > limit.tokens:
        raise Unavailable(f"{limit.reason}, and the longest prompt with its new tokens has {longest}")
    return limit
