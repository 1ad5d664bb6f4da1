"""Output files, named as `[FORMAT:]PATH`."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError, one_line, suggestion
from ..results import results_file
from ..system import atomic
from . import exports, flat, html, markdown
from .contents import Contents

FORMATS: dict[str, Callable[[Contents], str]] = {
    "json": lambda contents: results_file.dumps(
        [*contents.earlier, *contents.results], interrupted=contents.interrupted
    ),
    "md": markdown.render,
    "html": html.render,
    "csv": flat.as_csv,
    "bencher": lambda contents: exports.bencher(contents.results),
    "bencher-v1": lambda contents: exports.bencher_v1(contents.results),
    "github-action-benchmark": lambda contents: exports.github_action_benchmark(contents.results),
}
_ALIASES = {"markdown": "md", "htm": "html"}
_SUFFIXES = ("json", "md", "html", "csv")
# One letter before the colon is a Windows drive.
_NAMED = re.compile(r"([A-Za-z][\w-]+):(.*)", re.DOTALL)
_READABLE_LENGTH = 100


@dataclass(frozen=True)
class Output:
    format: str
    path: Path


def parse(text: str, folder: Path) -> Output:
    named = _NAMED.fullmatch(text)
    given = named[2] if named else text
    if not given:
        raise UsageError(f"{text!r} names no file. Write [FORMAT:]PATH, such as report.html.")
    if given.endswith(("/", os.sep)):
        raise UsageError(f"cannot write {given}: it is a folder. Give a file name.")
    path = folder / os.path.expanduser(given)
    word = (named[1] if named else path.suffix.removeprefix(".")).lower()
    name = _ALIASES.get(word, word)
    if named and name not in FORMATS:
        raise UsageError(f"unknown format {named[1]!r}.{suggestion(word, FORMATS)} Formats: {', '.join(FORMATS)}.")
    if not named and name not in _SUFFIXES:
        raise UsageError(
            f"cannot tell the format of {given}. End it in .{', .'.join(_SUFFIXES)},"
            f" or write FORMAT:PATH with one of {', '.join(FORMATS)}."
        )
    return Output(name, path)


def checked(texts: Iterable[str], folder: Path, protected: Mapping[Path, str]) -> list[Output]:
    """Outputs that can be written. `protected` maps files that must not be overwritten to what they are."""
    outputs = list(dict.fromkeys(parse(text, folder) for text in texts))
    taken = {os.path.realpath(path): role for path, role in protected.items()}
    for output in outputs:
        real = os.path.realpath(output.path)
        if real in taken:
            raise UsageError(f"cannot write {output.path}: it is also {taken[real]}. Choose another path.")
        taken[real] = f"the {output.format} output"
        atomic.ensure_writable(output.path)
    return outputs


def write(outputs: Sequence[Output], contents: Contents) -> dict[Output, str]:
    """Write all that can be written, and return a message for each of the others."""
    problems = {}
    for output in outputs:
        try:
            atomic.write_text(output.path, FORMATS[output.format](contents))
        except Exception as error:
            problems[output] = f"could not write {output.path}: {one_line(error)}"
    return problems


def trace_name(nodeid: str) -> str:
    """The id's readable end and a hash of all of it, which differs even where the file system ignores case."""
    readable = re.sub(r"[^A-Za-z0-9_+]+", "-", nodeid)[-_READABLE_LENGTH:].strip("-")
    digest = hashlib.sha256(nodeid.encode("utf-8", "surrogatepass")).hexdigest()[:12]
    return f"{readable or 'trace'}-{digest}.json"
