"""A name for each row of a model's embeddings."""

from __future__ import annotations

from typing import Any

import tokenizers
import transformers


def tokens_by_id(tokenizer: Any, size: int) -> list[str]:
    """Embeddings are often padded past the tokenizer's last token. Engines need distinct names for those rows too."""
    names = {number: token for token, number in sorted(tokenizer.get_vocab().items())}
    return [names.get(number, f"[unused row {number}]") for number in range(size)]


def of_numbers(size: int) -> Any:
    """Converters insist on a tokenizer. For prompts that came as ids without one, this reads and writes those ids."""
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(size)}, "0"))
    numbers.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)
