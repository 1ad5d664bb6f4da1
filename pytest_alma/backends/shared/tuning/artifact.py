"""A tuned file: it is made once for each job, and every worker says the same of it and of its layers."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ....worker.context import Context
from ..graphs import Graph
from . import targets
from .search import Quantization, Search

_WRAPPERS = re.compile(r"^(module\.)*model\.")


def tuned_file(
    name: str, graph: Graph, context: Context, makers: Callable[[], Sequence[Callable[[], Quantization]]]
) -> Path:
    """`makers()` gives the ways to quantise, with the likeliest first."""

    notes: list[str] = []

    def build(path: Path) -> None:
        choice = Search(targets.target_of(graph, context), context.inputs.seconds_left()).run(makers())
        choice.draft.write(choice.in_float, path)
        notes.extend(choice.notes)

    path = context.artifact(name, build)
    record = context.artifact(f"{name}.json", lambda target: target.write_text(json.dumps(notes)))
    for note in json.loads(record.read_text()):
        context.note(note)
    if context.inputs.quality:
        targets.note_tuned_on_the_metric(context)
    return path


class LayerNames:
    """Calls a runtime's layer what the user's model calls it. Exporters rename layers, but keep their weights."""

    def __init__(self, module: nn.Module) -> None:
        self._names = {
            _fingerprint(weight.float().numpy(force=True)): _WRAPPERS.sub("", name).removesuffix(".weight")
            for name, weight in module.named_parameters(remove_duplicate=False)
            if weight.ndim > 1 and weight.is_floating_point()
        }

    def of(self, weight: Any, otherwise: str) -> str:
        return self._names.get(_fingerprint(weight), otherwise)


def _fingerprint(weight: Any) -> tuple[int, int]:
    """The same in any order of the elements, since exporters transpose."""
    return weight.size, int(weight.view(np.uint32).sum(dtype=np.uint64))
