"""What passes between a backend and the code that saves and loads its files."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch


class NoFile(Exception):
    """This conversion of this model cannot be saved. The message says why."""


class Names(NamedTuple):
    """Those of the tensors that go in and come out, in order."""

    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True)
class SavedForm:
    """`write(path, names)` writes the build that runs, and returns the inputs that the file lacks, if any.

    A file that is not `flat` is called as the original model is. `takes` lists the call's tensors that a flat one
    gets, and `gives` the file's output for each of the model's; None means all, in order.
    """

    format: str
    write: Callable[[Path, Names], Collection[str] | None]
    options: Mapping[str, Any] = field(default_factory=dict)
    flat: bool = True
    in_float32: bool = False
    takes: Sequence[int] | None = None
    gives: Sequence[int] | None = None


@dataclass(frozen=True)
class Opening:
    """How to open a file. `model` is the user's own, for a format that holds only weights.

    `threads` replaces the number in `options`, if the user gave one.
    """

    names: Names | None
    options: Mapping[str, Any]
    device: torch.device
    threads: int | None = None
    model: Any = None

    @property
    def thread_count(self) -> int:
        return self.threads or int(self.options["threads"])


def copy_of(source: Path) -> Callable[[Path, Names], None]:
    """A `write` for a file that is ready."""

    def write(path: Path, _: Names) -> None:
        shutil.copyfile(source, path)

    return write
