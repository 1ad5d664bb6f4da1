"""How an encoder's states become one vector for each sample."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import UsageError

# As code, so that what the user is told to run is what was measured.
_EXPRESSIONS = {
    "mean": "(states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)",
    "cls": "states[:, 0]",
    "max": "states.masked_fill(mask[..., None] == 0, -1e9).amax(1)",
    "lasttoken": "states[range(len(states)), mask.cumsum(1).argmax(1)]",
}


@dataclass(frozen=True)
class Pooling:
    """`longest` is the number of tokens at which the model's own library cuts a text."""

    mode: str = "mean"
    normalises: bool = False
    longest: int | None = None

    def __call__(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        pooled: torch.Tensor = eval(_EXPRESSIONS[self.mode], {"states": states, "mask": mask})
        return pooled

    def lines(self) -> list[str]:
        return [
            'states, mask = model(**inputs).last_hidden_state, inputs["attention_mask"]',
            f"embeddings = {_EXPRESSIONS[self.mode]}",
            *["embeddings = embeddings / embeddings.norm(dim=1, keepdim=True)"] * self.normalises,
        ]


def declared(name: str, find: Callable[[str], str | None]) -> Pooling | None:
    """What the files of sentence-transformers say, if the model has them. `find` gives the path of one."""

    def read(file: str) -> Any:
        path = find(file)
        return json.loads(Path(path).read_bytes()) if path else {}

    folders = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
    if "Pooling" not in folders:
        return None
    settings = read(f"{folders['Pooling']}/config.json")
    switched_on = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    modes = settings.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in switched_on]
    mode = "+".join([modes] if isinstance(modes, str) else modes).removesuffix("_tokens").removesuffix("_token")
    others = sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or mode not in _EXPRESSIONS:
        raise UsageError(
            f"{name} makes its embeddings with {f'a {others[0]} module' if others else f'the pooling {mode!r}'},"
            " which only sentence-transformers can run. Pass FILE.py:FUNCTION, with a function that returns"
            f" SentenceTransformer({name!r}).encode."
        )
    return Pooling(mode, "Normalize" in folders, read("sentence_bert_config.json").get("max_seq_length"))
