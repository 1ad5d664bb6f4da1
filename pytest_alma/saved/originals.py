"""The unconverted transformers model inside a folder, for files that cannot run without it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import UsageError
from ..worker.models import Method
from .manifest import Manifest

_FOLDER = "original"


class _Whole(Method):
    """It is called as the measured method is, and has the model's other methods and attributes."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "module" else getattr(self.module, name)


def write(folder: Path, model: Any) -> None:
    model.save_pretrained(folder / _FOLDER)


def is_in(manifest: Manifest) -> bool:
    return f"{_FOLDER}/config.json" in manifest.files


def opened(folder: Path) -> nn.Module:
    """Only as a class of transformers' own, and only from safetensors, so that the folder can bring no code."""
    import transformers

    (name,) = json.loads((folder / _FOLDER / "config.json").read_bytes())["architectures"]
    kind: Any = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise UsageError(f"{folder} holds a {name}, which this transformers lacks. Install the one that saved it.")
    model: nn.Module = kind.from_pretrained(folder / _FOLDER, use_safetensors=True, local_files_only=True)
    return model


def as_module(loaded: Callable[..., Any]) -> Callable[..., Any]:
    """The caller has no other way to the model that a measured method belongs to."""
    owner = getattr(loaded, "__self__", None)
    return _Whole(owner, loaded.__name__) if isinstance(owner, nn.Module) else loaded
