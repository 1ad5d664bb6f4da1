"""Take the values of text arguments out of messages. A model, torch or a runtime may have quoted them."""

from __future__ import annotations

import json

from ..errors import AlmaError, LimitExceeded
from ..jobs.job import Job
from ..results import texts


class Mask:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def learn(self, job: Job) -> None:
        """What the job's workers have found in its calls, if any got that far."""
        if (file := job.folder / texts.FILE).exists():
            self._names |= json.loads(file.read_text(encoding="utf-8"))

    def error(self, error: AlmaError) -> None:
        # A limit's message is all in this package's words.
        error.args = (texts.masked(str(error), self._names, words=not isinstance(error, LimitExceeded)),)
        error.log = texts.masked(error.log, self._names)

    def remark(self, text: str) -> str:
        return texts.masked(text, self._names, words=False)

    def reason(self, text: str | None) -> str | None:
        return text and texts.masked(text, self._names)
