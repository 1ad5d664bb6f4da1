"""Between lists of token ids and the batches that transformers takes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from ..errors import UnsupportedInput, UsageError
from .engine import Tokens


def visible(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> list[list[int]]:
    """Each row without its padding."""
    rows: list[list[int]] = input_ids.tolist()
    if attention_mask is None:
        return rows
    return [list(compress(row, shown)) for row, shown in zip(rows, attention_mask.tolist(), strict=True)]


def readable(
    tokens: torch.Tensor, mask: torch.Tensor | None, config: Any, name: str = "input_ids", *, with_gaps: bool = False
) -> list[list[int]]:
    """`visible`, for a user's own call. A gap in the mask keeps its positions, unless the caller closes it."""
    if tokens.ndim != 2 or tokens.is_floating_point() or (mask is not None and mask.shape != tokens.shape):
        raise UnsupportedInput(f"{name} must be integers of the shape [rows, tokens], and attention_mask of the same.")
    rows, size = visible(tokens, mask), config.get_text_config().vocab_size
    if not rows or not all(rows):
        raise UnsupportedInput(f"{name} needs at least one token in each row, beside padding.")
    if odd := [token for row in rows for token in (min(row), max(row)) if not 0 <= token < size]:
        raise UnsupportedInput(f"{name} has the token {odd[0]}, and the model knows only {size:,}.")
    if mask is not None and not with_gaps and any(len(row.unique_consecutive().nonzero()) > 1 for row in mask.bool()):
        raise UnsupportedInput(
            "attention_mask hides tokens within a text, and this model takes only padding around it."
        )
    return rows


def padded(prompts: Sequence[Tokens], *, left: bool) -> dict[str, torch.Tensor]:
    """A batch as transformers takes it. Padding is masked, so token 0 serves as well as any."""
    width = max(map(len, prompts))

    def filled(row: Tokens) -> list[int]:
        padding = [0] * (width - len(row))
        return [*padding, *row] if left else [*row, *padding]

    return {
        "input_ids": torch.tensor([filled(prompt) for prompt in prompts]),
        "attention_mask": torch.tensor([filled([1] * len(prompt)) for prompt in prompts]),
    }


def decoder_start(config: Any, generation_config: Any) -> int:
    """The token that an encoder-decoder model's output begins with."""
    for name in ("decoder_start_token_id", "bos_token_id"):
        for source in (generation_config, config):
            if (token := getattr(source, name, None)) is not None:
                return int(token)
    raise UsageError("an encoder-decoder model needs decoder_start_token_id in its config, and this one has none.")
