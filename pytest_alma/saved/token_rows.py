"""Between lists of token ids and the batches that transformers takes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from ..errors import UsageError
from .engine import Tokens


def visible(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> list[list[int]]:
    """Each row without its padding."""
    rows: list[list[int]] = input_ids.tolist()
    if attention_mask is None:
        return rows
    return [list(compress(row, shown)) for row, shown in zip(rows, attention_mask.tolist(), strict=True)]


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
