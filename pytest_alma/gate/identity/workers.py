"""Trace the workers of an item's own measurement."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...jobs.job import Job
from .tracing import Tracer, Use

_LOG = "uses.jsonl"


def traced(job: Job, root: Path) -> Job:
    """Its workers and their forks note what they use in the job's folder."""
    return replace(job, origin=replace(job.origin, prepare=partial(_trace, root, job.folder / _LOG)))


def is_traced(job: Job) -> bool:
    return getattr(job.origin.prepare, "func", None) is _trace


def uses_of(job: Job) -> set[Use]:
    try:
        return {Use(*json.loads(line)) for line in (job.folder / _LOG).read_text().splitlines()}
    except (OSError, ValueError):
        return {Use("doubt", "a worker could not be traced")}


def _trace(root: Path, log: Path) -> None:
    descriptor, seen = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), set[Use]()

    def report(use: Use, _: Sequence[str]) -> None:
        if use not in seen:
            seen.add(use)
            os.write(descriptor, f"{json.dumps(use)}\n".encode())

    Tracer(root, report).start()
