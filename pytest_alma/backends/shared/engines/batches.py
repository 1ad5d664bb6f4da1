"""What engines do alike as they run: with more prompts than they take at once, or with prompts of unequal length."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ....errors import Unavailable
from ....saved.engine import Decoder, Engine, Tokens
from ....scenarios.generation.generating import Generating
from ....worker.context import Context


def gpu_index(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.current_device() if device.index is None else device.index


def require_room(context: Context, engine: str, most: int) -> None:
    """A timed batch has to be one, or its figures would be those of several smaller ones."""
    if (rows := Generating.of(context).rows) > most:
        raise Unavailable(f"{engine} takes at most {most} prompts in a batch, not {rows}")


def are_padded(context: Context) -> bool:
    return not all(call.kwargs["attention_mask"].all() for call in context.calls)


def in_pieces(
    engine: Engine, size: int, prompts: Sequence[Tokens], new_tokens: int, on_step: Callable[[], object]
) -> list[list[int]]:
    *earlier, last = (prompts[start : start + size] for start in range(0, len(prompts), size))
    rows = [row for piece in earlier for row in engine.generate(piece, new_tokens, lambda: None)]
    return rows + engine.generate(last, new_tokens, on_step)


def joined(decoders: Sequence[Decoder], size: int) -> Decoder:
    """One decoder from several, which take `size` rows each."""
    if len(decoders) == 1:
        return decoders[0]
    return lambda rows: np.concatenate([one(rows[at * size : (at + 1) * size]) for at, one in enumerate(decoders)])


def still_cached(cached: list[int], text: list[int]) -> int:
    """How much of a cache serves this text. The last token is always read, since that gives the logits."""
    most = min(len(cached), len(text) - 1)
    if cached[:most] == text[:most]:
        return most
    return next(at for at in range(most) if cached[at] != text[at])
