"""Run onnxruntime-genai's builder on a model in memory."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

import onnxruntime_genai

_FOLDER = str(Path(onnxruntime_genai.__file__).with_name("models"))
_NAMES = frozenset(module.name for module in iter_modules([_FOLDER]))


def write(path: Path, stock: Any, tokenizer: Any, *, precision: str, provider: str, options: dict[str, Any]) -> None:
    extras = [f"{name}={value}" for name, value in {**options, "hf_token": False}.items()]
    with tempfile.TemporaryDirectory() as scratch, _builders_modules():
        source = str(Path(scratch, "source"))
        stock.save_pretrained(source)
        tokenizer.save_pretrained(source)
        builder = import_module("builder")
        arguments = (None, source, str(path.parent), precision, provider, str(Path(scratch, "cache")))
        builder.create_model(*arguments, **builder.parse_extra_options(*arguments, extras))


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_FOLDER]) if name in _NAMES else None


@contextmanager
def _builders_modules() -> Iterator[None]:
    """The builder imports its parts by bare names such as `quantization`, which the user's project may have too."""

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _NAMES}

    users: dict[str, Any] = take_out()
    finder: Any = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        take_out()
        sys.modules.update(users)
