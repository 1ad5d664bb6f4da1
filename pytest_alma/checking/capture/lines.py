"""The line of the model's own code that is running, or that raised an error."""

from __future__ import annotations

import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import sympy
import torch

_PLUMBING = (
    *(f"{Path(package.__file__ or '').parent}{os.sep}" for package in (torch, sympy)),
    f"{Path(__file__).parents[2]}{os.sep}",
    "<",
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        """Without the folders of this machine, since it goes into a manifest."""
        path = Path(self.file)
        _, is_installed, inside = path.as_posix().rpartition("-packages/")
        own = path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name
        return f"{inside if is_installed else own}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def running() -> Line | None:
    return _first(traceback.walk_stack(None))


def raising(error: BaseException) -> Line | None:
    return _first(reversed(list(traceback.walk_tb(error.__traceback__))))


def in_traceback(text: str) -> Line | None:
    found = [Line(file, int(number)) for file, number in re.findall(r'File "(.+)", line (\d+)', text)]
    return next((line for line in reversed(found) if is_the_models(line.file)), None)


def _first(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    lines = (Line(frame.f_code.co_filename, number) for frame, number in frames)
    return next((line for line in lines if is_the_models(line.file)), None)


@cache
def is_the_models(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (is_standard or file.startswith(_PLUMBING))
