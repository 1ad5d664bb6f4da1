"""Tune once for each job, and have every worker say the same of the result."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from ....worker.context import Context
from ..graphs import Graph
from . import targets
from .search import Quantization, Search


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
