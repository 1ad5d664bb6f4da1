"""What a benchmark can raise."""

from __future__ import annotations

import errno
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .results import Result


class AlmaError(Exception):
    """`log` is what the worker printed; `result` is whatever was measured before the error."""

    log: str = ""
    result: Result | None = None


class UsageError(AlmaError, ValueError):
    """A selector, setting, model, input or file that the user has to correct."""


class UnsupportedInput(UsageError):
    """A saved model was called outside what its file is right for."""


class Unavailable(AlmaError):
    """The conversion cannot run here, which is a skip.

    `fixable` is true when a package, a compiler or a requested device is missing.
    """

    fixable: bool = False


class ConversionError(AlmaError):
    """The conversion failed, crashed, hung, or did not really use its backend."""


class ExportFailed(ConversionError):
    """One of the ONNX exporters cannot take the model, which the other may."""


class SavingError(ConversionError):
    """A model's file could not be written or failed its check. `fail_on_error` does not excuse that."""


class OutputMismatch(AlmaError, AssertionError):
    """The converted model's outputs differ from the unconverted model's, or those of the `part` that it names do."""

    part: str | None = None


class LimitExceeded(AlmaError, AssertionError):
    """The model was measured and missed a limit."""


class ThroughputRegression(LimitExceeded):
    """The model missed `min_throughput`, `min_speedup` or the merge gate."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, with a leading space; empty if none is near."""
    from difflib import get_close_matches

    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def one_line(error: BaseException, limit: int = 300) -> str:
    """A foreign exception as its type and the start of its message."""
    error = lack_of_room(error) or error
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A first line that ends in a colon only announces the cause.
    text = " ".join(lines[:2]) if lines and lines[0].endswith(":") else "".join(lines[:1])
    text = text if len(text) <= limit else text[: limit - 3] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def lack_of_room(error: BaseException) -> OSError | None:
    """The full disk behind an error. torch.save raises a fault of its own on top of it."""
    earlier: BaseException | None = error
    while earlier is not None:
        if isinstance(earlier, OSError) and earlier.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return earlier
        earlier = earlier.__context__
    return None


def ran_out_of_memory(error: BaseException) -> bool:
    """Each runtime has its own words for it, and the system just kills the process."""
    text = f"{type(error).__name__} {error}".lower()
    signs = ("out of memory", "memoryerror", "can't allocate", "failed to allocate", "bad_alloc", "sigkill")
    return any(sign in text for sign in signs)


def fixable(reason: str) -> Unavailable:
    error = Unavailable(reason)
    error.fixable = True
    return error
