"""Results as versioned JSON."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..errors import UsageError
from . import Result

VERSION = 1
MAX_BYTES = 256 * 2**20
# More than a file of that size holds, unless its results are all but empty.
MAX_RESULTS = 300_000

# Reports multiply and divide by these. Any other float, such as an error or an interval's end, may be extreme.
_RATES_AND_TIMES = {"throughput", "machine_speed", "mean", "p50", "p90", "p99"}
_CONFLICT = re.compile(rb"^(?:<{7}|>{7})", re.MULTILINE)


@dataclass(frozen=True)
class ResultsFile:
    version: Literal[1]
    results: tuple[Result, ...]
    interrupted: bool = False


@dataclass(frozen=True)
class _Outline:
    version: msgspec.Raw
    results: msgspec.Raw


def encode(result: Result) -> str:
    result = replace(result, reason=without_user_name(result.reason), log=without_user_name(result.log))
    # The standard encoder takes str and float subclasses, and lone surrogates in a log.
    return json.dumps(_plain(result), allow_nan=False)


def decode(text: str) -> Result:
    return msgspec.convert(json.loads(text), Result)


def dumps(results: Iterable[Result], *, interrupted: bool = False) -> str:
    """The whole file, with one result on each line."""
    flag = '"interrupted": true, ' if interrupted else ""
    return f'{{"version": {VERSION}, {flag}"results": [\n' + ",\n".join(map(encode, results)) + "\n]}\n"


def read(path: Path) -> tuple[Result, ...]:
    """The results of a run that reached its end, which is what a comparison needs."""
    file = load(path)
    if file.interrupted:
        raise UsageError(f"{path} is from an interrupted run, so results may be missing. Repeat that run.")
    return file.results


def load(path: Path) -> ResultsFile:
    """Read a results or baseline file, or raise a UsageError that names it and the cause."""
    try:
        return _decoded(_as_utf8(path))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a pytest-alma file.") from None
    except UsageError as error:
        raise UsageError(f"{path} {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is not a valid pytest-alma file: {error}.") from None


def without_user_name(text: str | None) -> str | None:
    """Results get published, and the paths in a traceback say whose machine it was."""
    home = os.path.expanduser("~")
    if text and len(Path(home).parts) > 1:
        text = re.sub(rf"(?<![\w/\\]){re.escape(home)}\b", "~", text)
    return text and re.sub(r"pytest-of-[^/\\\s]+", "pytest-of-USER", text)


def _as_utf8(path: Path) -> bytes:
    with path.open("rb") as file:
        # A pipe has no size to ask for.
        data = b"".join(islice(iter(partial(file.read, 2**20), b""), MAX_BYTES // 2**20 + 1))
    if len(data) > MAX_BYTES:
        raise UsageError(f"is larger than the limit of {MAX_BYTES // 2**20} MiB. Split it.")
    return data.decode(json.detect_encoding(data)).encode()


def _decoded(data: bytes) -> ResultsFile:
    """Decoding by type stops at the first fault, and builds nothing that a result has no field for."""
    # A log can hold lone surrogates. msgspec refuses those, so it only vets such a file, which json then reads.
    strict = data.replace(rb"\ud", rb"\u0").replace(rb"\uD", rb"\u0")
    try:
        msgspec.json.decode(strict, type=msgspec.Raw)
    except msgspec.DecodeError as error:
        raise UsageError(_damage(data, str(error))) from None
    try:
        version = bytes(msgspec.json.decode(strict, type=_Outline).version)
    except msgspec.ValidationError:
        raise UsageError(
            "is not a pytest-alma file: it has no top-level 'version' and 'results'."
            " Write one with --alma-output=FILE.json."
        ) from None
    if version.isdigit() and len(version) < 10 and int(version) > VERSION:
        raise UsageError(
            f"has format version {int(version)}, and this pytest-alma reads up to {VERSION}. Upgrade pytest-alma."
        )
    if data.count(b'"nodeid"') > MAX_RESULTS:
        raise UsageError(f"has more than {MAX_RESULTS:,} results. Split it.")
    file = msgspec.json.decode(strict, type=ResultsFile)
    if place := _absurd_number_in(file):
        raise ValueError(f"Number out of range - at `${place}`")
    return file if strict == data else msgspec.convert(json.loads(data), ResultsFile)


def _absurd_number_in(value: Any) -> str | None:
    """The place of a count, time or rate that no run gives, and on which arithmetic would overflow."""
    members = enumerate(value) if type(value) is tuple else (value if type(value) is dict else vars(value)).items()
    for key, item in members:
        if not item or type(item) is str or (type(item) is float and key not in _RATES_AND_TIMES):
            continue
        if isinstance(item, int | float):
            place = None if 1e-100 < abs(item) < 1e100 else ""
        else:
            place = _absurd_number_in(item)
        if place is not None:
            return f"[{key}]{place}" if type(key) is int else f".{key}{place}"
    return None


def _damage(data: bytes, fault: str) -> str:
    def line(position: int) -> int:
        return data.count(b"\n", 0, position) + 1

    if marker := _CONFLICT.search(data):
        return f"has a merge conflict marker on line {line(marker.start())}. Resolve the conflict."
    if not data or data.isspace():
        return "is empty. Restore it or delete it."
    found = re.search(r"malformed: (.*) \(byte (\d+)\)", fault)
    if found is None:
        return "ends early: it was truncated. Restore it or delete it."
    position = int(found[2])
    column = position - data.rfind(b"\n", 0, position)
    cause = "a number is not finite" if data.startswith((b"NaN", b"Infinity"), position) else found[1]
    return f"is not valid JSON: {cause} (line {line(position)}, column {column})."


def _plain(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        return {name: _plain(getattr(value, name)) for name in value.__dataclass_fields__}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and value - value != 0:
        return None
    return value
