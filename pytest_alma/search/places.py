"""Where a result was measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from ..results import Result
from ..results.units import counted

_Value = TypeVar("_Value")


def device_type(result: Result) -> str:
    return (result.device or "").partition(":")[0]


def threads_allowed(result: Result) -> int | None:
    """Those that its eager model had. Ranks may have fewer each."""
    return result.eager_threads or result.threads


def hardware(result: Result) -> str:
    machine = result.machine
    return ", ".join(filter(None, [machine.cpu, machine.gpu])) if machine else "unknown machine"


def placement(result: Result, *, with_host: bool = True) -> str:
    """What tells two results of one item apart."""
    threads = counted(result.threads, "thread") if result.threads else None
    host = result.machine.host if result.machine and with_host else None
    return ", ".join(filter(None, [host, result.device, threads, hardware(result)]))


def usual(values: Iterable[_Value]) -> _Value | None:
    """The most common one, and of equals the first."""
    counts = Counter(values).most_common(1)
    return counts[0][0] if counts else None
