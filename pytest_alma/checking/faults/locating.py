"""Find the innermost module that makes a conversion fail. This runs in a fresh worker, after the failure."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import count

from ...jobs.calls import Call
from ...parts import names, recording
from ...parts.recording import Site
from ...parts.selection import Selection
from ...system import clock
from ...worker import models, workload
from ...worker.context import BuildInputs
from ...worker.observations import Check
from ...worker.stages import ConvertedModel, LoadedModel
from ..capture import lines
from ..capture.lines import Line
from ..outputs.reference import Reference
from . import clues, recomputation
from .clues import Clue, Suspicion
from .findings import Failure, Fault, Finding
from .isolating import Isolation, OutOfTime

_MOST_CLUES, _MOST_CONTROLS, _MOST_CALLS = 3, 3, 8


def locate(loaded: LoadedModel, failure: Failure, seconds: float) -> Finding:
    """Modules that the job keeps are left out."""
    if loaded.job.spec.trains:
        return Finding(recomputation.fault_in(loaded))
    with suppress(OutOfTime):
        return _Search(loaded, failure, seconds).finding()
    return Finding()


class _Search:
    def __init__(self, loaded: LoadedModel, failure: Failure, seconds: float) -> None:
        self._loaded, self._failure, self._model = loaded, failure, loaded.model
        self._function = models.unwrapped(loaded.model)
        self._given = [call.to(loaded.device) for call in loaded.inputs.calls]
        found = recording.record(self._function, self._given, wanted=lambda _: False)
        self._sites = found.sites
        self._root = next((site for site in found.outermost.values() if not site.path), None)
        self._top = list((self._root.inner if self._root else found.outermost).values())
        self._calls: dict[str, list[Call]] = {}
        self._numbers, self._deadline = count(), clock.now() + seconds
        self._selection = Selection(loaded.job.settings, loaded.conversion, is_pipeline=False)
        self._selection.require_matches(names.modules_of(self._function), self._sites)
        # Only a mismatch needs the unconverted model's outputs.
        self._eager = ConvertedModel(loaded, (), seconds) if failure.is_mismatch and self._top else None
        self._part = self._sites.get(failure.part or "")
        self._of_the_part = self._part and Reference(self._part.function, self._calls_of(self._part))
        self._isolation = Isolation(failure, self._inputs_of, self._check, self._deadline)

    def finding(self) -> Finding:
        if self._eager and self._check().mismatch:
            return Finding()  # the model does not repeat itself, so every module would seem to be at fault
        found = self._clues()
        own = found.pop(self._root, None) if self._root else None
        if self._loaded.job.settings.parts or not (self._selection.is_open and self._given[0].tensors()):
            own = None  # the code around the parts was not converted
        site = self._by_clues(found) or self._within(self._top, 1)
        if site is None:
            is_own = self._root and own and own.is_origin
            fault = self._fault(self._root, own) if self._root and is_own else None
            return Finding(fault, has_parts=bool(self._top))
        fault = self._fault(site, found.get(site))
        # A step that breaks whatever it is given would lead to the first module.
        return Finding(fault, has_parts=True) if fault.cause or self._has_control(site) else Finding()

    def _clues(self) -> dict[Site, Clue]:
        precisions = frozenset(step.precision for step in self._loaded.conversion.all_steps)
        suspicion = Suspicion(self._loaded.conversion.name, self._failure, precisions)
        return clues.gather(self._sites.values(), lambda: [call.on(self._model) for call in self._given], suspicion)

    def _by_clues(self, found: dict[Site, Clue]) -> Site | None:
        suspects = [site for site, clue in found.items() if clue.weight and self._is_converted(site)]
        # A module is tried before one that holds it.
        for site in sorted(suspects, key=lambda site: (-found[site].weight, -site.path.count(".")))[:_MOST_CLUES]:
            if self._is_at_fault(site):
                return site if found[site].is_origin else self._within(list(site.inner.values()), site.share) or site
        return None

    def _within(self, sites: list[Site], share: float) -> Site | None:
        """The innermost site at fault among these. One that does most of the work is entered before it is tried."""
        entered = [site for site in sites if site.inner and (site.share > share / 2 or not self._is_converted(site))]
        if found := self._among([site for site in sites if site not in entered and self._is_converted(site)]):
            return found
        return next(filter(None, map(self._innermost, entered)), None)

    def _among(self, sites: Sequence[Site]) -> Site | None:
        if len(sites) < 2:
            return self._innermost(sites[0]) if sites and self._isolation.fails(sites) else None
        first, second = sites[: len(sites) // 2], sites[len(sites) // 2 :]
        return (self._among(first) if self._isolation.fails(first) else None) or self._among(second)

    def _innermost(self, site: Site) -> Site | None:
        return self._within(list(site.inner.values()), site.share) or (site if self._is_at_fault(site) else None)

    def _is_at_fault(self, site: Site) -> bool:
        return self._is_converted(site) and self._isolation.attempt(site).is_telling and self._isolation.fails([site])

    def _is_converted(self, site: Site) -> bool:
        """As one piece, which a module that is kept or that holds a kept one is not."""
        selection = self._selection
        return selection.conversion_of(site) is not None and not (selection.keeps(site) or selection.divides(site))

    def _has_control(self, suspect: Site) -> bool:
        leaves = (site for site in self._sites.values() if not site.inner and self._is_converted(site))
        others = [site for site in leaves if not names.is_within(site.path, suspect.path)]
        for site in others[: -_MOST_CONTROLS - 1 : -1]:
            if not self._isolation.has_cleared_any():
                self._isolation.fails([site])
        return self._isolation.has_cleared_any()

    def _inputs_of(self, site: Site) -> BuildInputs:
        whole, calls, conversion = self._loaded.inputs, self._calls_of(site), self._selection.conversion_of(site)
        assert conversion is not None
        # A part that runs in a loop takes more shapes than the whole.
        dynamic = whole.settings.dynamic_shapes or len(workload.group(calls)) > len(workload.group(self._given))
        own = {"steps": conversion.steps, "calibration": (), "deadline": self._deadline}
        return whole.for_calls(f"site-{next(self._numbers)}", calls, dynamic=dynamic, **own)

    def _calls_of(self, site: Site) -> list[Call]:
        """Recorded a level at a time, since the inputs of all modules may not fit into memory."""
        if site.name not in self._calls:
            level = next((outer.inner for outer in self._sites.values() if site.name in outer.inner), [site.name])
            most = min(len(self._given), _MOST_CALLS) + 1
            for wanted in (level, [site.name]):
                found = recording.record(self._function, self._given, wanted=partial(_is_in, wanted), most_calls=most)
                self._calls |= {name: one.calls for name, one in found.sites.items() if one.calls}
                if site.name in self._calls:
                    break
        return self._calls[site.name]

    def _check(self) -> Check:
        """Labels or texts may have stayed the same around a broken part."""
        assert self._eager
        if self._part and self._of_the_part:
            return self._of_the_part.check(self._part.function, self._eager.tolerance())
        return self._eager.check(None)

    def _fault(self, site: Site, clue: Clue | None) -> Fault:
        raised_at = self._isolation.attempt(site).line if site is not self._root else None
        line = (clue.line if clue and clue.cause else None) or raised_at or _definition(site) or (clue and clue.line)
        glob = re.sub(r"\b\d+\b", "*", site.path)
        alike = [one for one in self._sites.values() if fnmatchcase(one.path, glob) and one.path != site.path]
        is_kind = all(type(one.module) is type(site.module) or not _is_beside(one, site) for one in alike)
        own, total = (sum(weight.numel() for weight in one.parameters()) for one in (site.module, self._model))
        return Fault(
            site.path,
            type(site.module).__name__,
            str(line) if line else None,
            (clue.cause if clue else None) or clues.in_the_message(self._failure),
            is_certain=bool(clue and clue.is_origin),
            alike=glob if alike and is_kind else None,
            weight=own / (total or 1),
        )


def _is_in(wanted: Collection[str], site: Site) -> bool:
    return site.name in wanted


def _is_beside(one: Site, other: Site) -> bool:
    return one.path.count(".") == other.path.count(".")


def _definition(site: Site) -> Line | None:
    code = getattr(inspect.unwrap(site.function), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code and lines.is_the_models(code.co_filename) else None
