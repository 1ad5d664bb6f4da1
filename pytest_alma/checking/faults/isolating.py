"""Convert some modules alone, on their recorded inputs, and see whether the whole model's failure comes back."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...errors import AlmaError, one_line
from ...jobs.calls import Call
from ...parts import names, stand_ins
from ...parts.recording import Site
from ...system import clock
from ...worker import converting, models
from ...worker.context import BuildInputs
from ...worker.converting import Converted
from ...worker.observations import Check
from ..capture import lines
from ..capture.lines import Line
from .findings import Failure

# Errors add up as their squares, so one of this size is more than all the others together.
_DOMINANT = 0.75
# Two messages of one cause differ in the names of nodes and in sizes.
_SAME_WORDS = 0.8


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Attempt:
    """Without `converted`, the site failed: as the whole did, or else for a reason of its own, which shows nothing."""

    converted: Converted | None = None
    fails_alike: bool = False
    line: Line | None = None

    @property
    def is_telling(self) -> bool:
        return self.converted is not None or self.fails_alike


class Isolation:
    """`inputs_of` gives what a site is converted with, and `check` judges the whole model's outputs as it stands.

    A site's own error would mislead, since an outlier hides the damage that it does, and a large error may not matter.
    So a converted site takes the original's place in the unconverted model.
    """

    def __init__(
        self, failure: Failure, inputs_of: Callable[[Site], BuildInputs], check: Callable[[], Check], deadline: float
    ) -> None:
        self._failure, self._inputs_of, self._check, self._deadline = failure, inputs_of, check, deadline
        self._attempts: dict[Site, Attempt] = {}
        self._verdicts: dict[frozenset[Site], bool] = {}

    def attempt(self, site: Site) -> Attempt:
        if site not in self._attempts:
            self._require_time()
            self._attempts[site] = self._converted(site)
        return self._attempts[site]

    def fails(self, sites: Iterable[Site]) -> bool:
        """With these converted. One that cannot be converted alone gives way to those within it."""
        chosen: dict[Site, Converted] = {}
        waiting = list(sites)
        while waiting:
            attempt = self.attempt(site := waiting.pop(0))
            if attempt.fails_alike:
                return True
            if attempt.converted:
                chosen[site] = attempt.converted
            else:
                waiting[:0] = site.inner.values()
        if not chosen or not self._failure.is_mismatch:
            return False
        if (key := frozenset(chosen)) not in self._verdicts:
            self._verdicts[key] = self._spoil_the_outputs(chosen)
        return self._verdicts[key]

    def has_cleared_any(self) -> bool:
        if self._failure.is_mismatch:
            return not all(self._verdicts.values())
        return any(attempt.converted for attempt in self._attempts.values())

    def _converted(self, site: Site) -> Attempt:
        inputs = self._inputs_of(site)
        try:
            twin = stand_ins.own_copy(site.module)
            model, _ = models.as_module(twin if site.method == "forward" else getattr(twin, site.method))
            converted = converting.convert(model, inputs)
            for call in inputs.calls:
                call.on(converted)
        except Exception as error:
            message = str(error) if isinstance(error, AlmaError) else one_line(error)
            if self._failure.is_mismatch or not _is_alike(message, self._failure.message):
                return Attempt()
            return Attempt(fails_alike=True, line=lines.raising(error.__cause__ or error))
        return Attempt(converted)

    def _spoil_the_outputs(self, chosen: dict[Site, Converted]) -> bool:
        self._require_time()
        with ExitStack() as stack:
            for site, converted in chosen.items():
                stand_in = partial(_answered_by, converted, site.function)
                stack.enter_context(names.method_replaced(site.module, site.method, stand_in))
            try:
                check = self._check()
            except AlmaError:
                return False
        whole = self._failure.error
        return bool(check.mismatch) or (whole is not None and (check.error or 0) > _DOMINANT * whole > 0)

    def _require_time(self) -> None:
        if clock.now() > self._deadline:
            raise OutOfTime


def _answered_by(converted: Converted, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if converted.suits(Call(args, kwargs)):
        return stand_ins.answered_by(converted, original, *args, **kwargs)
    return original(*args, **kwargs)


def _is_alike(message: str, whole: str) -> bool:
    def words(text: str) -> set[str]:
        return {word for word in re.findall(r"[\w/]+", text) if not re.search(r"[\d/]", word)}

    own = words(message)
    return len(own & words(whole)) >= _SAME_WORDS * len(own)
