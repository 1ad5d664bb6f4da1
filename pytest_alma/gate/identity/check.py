"""Spare an item its pairs if it used the very same things at both commits. Any doubt means timing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import pytest

from ...errors import one_line
from ...measure.rounds import Until
from ...settings import Settings
from ..checkout.provenance import SharedCode
from ..commits.tests import CommitTests
from ..stopping import UntilRough, UntilRoughlyWatched
from .files import Files
from .usage import USAGE

if TYPE_CHECKING:
    from ...jobs.job import Job
    from ...session.judging import Measured
    from ...session.session import Session
    from ..reruns import Reruns


class Identity:
    def __init__(self, config: pytest.Config, *, same_environment: bool) -> None:
        self._ref: CommitTests | None = None
        self._usage = config.stash.get(USAGE, None)
        self._files: dict[CommitTests, Files] = {}
        self._was_watched = True
        self._obstacle = None
        if config.option.alma_measure_all:
            self._obstacle = "--alma-measure-all times every item"
        elif not same_environment:
            self._obstacle = "the ref runs in another Python environment"
        elif self._usage is None:
            self._obstacle = "pytest loaded this plugin too late to trace the conftest files"
        if self._usage and self._obstacle:
            self._usage.ledger.close()
            self._usage = None

    def prepare(self, ref: CommitTests, session: Session) -> None:
        """`ref` is the one that items are compared with first."""
        self._ref, session.pool.witness = ref, self._usage
        if self._usage:
            session.source = self._usage.source

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """For the gate's own work."""
        with self._usage.ledger.paused() if self._usage else nullcontext():
            yield

    def rule(self, settings: Settings) -> Until:
        """Stalls are only watched for in an item that looks set to be timed in pairs."""
        with self.untraced():
            self._was_watched = self._ref is None or self._in_files(self._ref) is not None
        return UntilRoughlyWatched(settings) if self._was_watched else UntilRough(settings)

    def difference(self, job: Job, ref: CommitTests, reference: Job, reruns: Reruns) -> str | None:
        """None if the running item is identical to the ref's."""
        return self._in_files(ref) or self._in_jobs(job, ref, reference, reruns)

    def watched(self, measured: Measured) -> Measured:
        """With the calls in which stalls would show, for an item that turned out to need pairs after all."""
        from ...measure.measurement import raise_any_error
        from ...measure.measuring import measure

        if self._was_watched:
            return measured
        first = measured.trial.candidate
        job = first.job.with_settings(request_rate=None, n_samples=None)
        (side,) = measure([job], UntilRoughlyWatched(job.settings), measured.bench)
        raise_any_error([side])
        return replace(measured, trial=replace(measured.trial, candidate=replace(first, timing=side.timing)))

    def _in_files(self, ref: CommitTests) -> str | None:
        if self._usage is None:
            return self._obstacle
        uses, redirect = self._usage.of_item(), ref.tree.redirect
        if found := self._files_of(ref).difference(uses):
            return found
        try:
            ref.tree.provenance.require(self._usage.modules, redirect.live)
        except SharedCode as error:
            return str(error)
        code = [use.subject for use in uses if use.kind == "read" and use.subject.endswith(".py")]
        generated = ref.tree.provenance.generated_code([*code, *(str(redirect.moved(file)) for file in code)])
        return f"git ignores {min(generated)}, whose sources are not known" if generated else None

    def _in_jobs(self, job: Job, ref: CommitTests, reference: Job, reruns: Reruns) -> str | None:
        from .jobs import Packed

        assert self._usage is not None
        ours, theirs = (Packed(one, ref.tree.redirect) for one in (job, reference))
        try:
            if (found := ours.difference(theirs)) or ours.has_arrays_of(theirs):
                return found
        except Exception as error:  # the user's objects are pickled as they see fit
            return f"the two commits' objects cannot be compared: {one_line(error)}"
        if name := ours.unlike_draws(theirs):
            return f"{name} has other values"
        # Only chance is left, unless changed code ran for another test and left something behind.
        if self._files_of(ref).difference(self._usage.ledger.everything()) is None:
            return None
        with reruns.job() as again:
            if again is None or (repeated := Packed(again, ref.tree.redirect)).difference(theirs):
                return "its values differ, and a second run of the ref's test did not show that they are random"
            name = ours.unexplained(theirs, repeated)
        return name and f"{name} has other values"

    def _files_of(self, ref: CommitTests) -> Files:
        assert self._usage is not None
        if ref not in self._files:
            self._files[ref] = Files(ref.tree.redirect, ref.tree.provenance.caches(), self._usage.ledger.links)
        return self._files[ref]
