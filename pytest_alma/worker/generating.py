"""What the steps know about a generation, and what they ask of transformers' `generate`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class Generating:
    """`model` is the unconverted transformers model. No timed sequence has more than `longest` tokens, new ones
    included, and no batch more than `rows`.
    """

    model: Any
    tokenizer: Any
    longest: int
    rows: int
    new_tokens: int
    static_cache: bool = False
