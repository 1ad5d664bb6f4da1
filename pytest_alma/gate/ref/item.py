"""Compare one measured item with the job that a commit's pytest offers for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ...conversions.selectors import parse
from ...errors import AlmaError, UsageError
from ...jobs.job import Job
from ...measure.measuring import Bench
from ...processes.environment import start_up_state
from ...results import Comparison, FigureChange
from ...session.judging import Judgement, Measured
from ...session.trial import Trial
from ...system import source
from .. import causes, figures
from ..checkout.provenance import SharedCode
from ..commits.protocol import Request
from ..commits.tests import CommitTests
from ..identity.check import Identity
from ..reruns import Reruns
from . import advice, limits
from .comparing import PairedComparison
from .figures import Earlier
from .pairs import Incomparable

# These say how a model is run and counted, and must not pass for a change in the code.
_SAME_ON_BOTH_SIDES = ("device", "threads", "callers", "processes", "samples_per_call", "timer", "warmup", "max_time")


def compare(
    measured: Measured,
    ref: CommitTests,
    nodeid: str,
    blank: Comparison,
    items: int,
    identity: Identity,
    former: Job | None = None,
) -> Judgement:
    """`nodeid` is the item's name at the ref. `former` has the ref's limits, if `ref` does not run its own tests."""
    request = Request(nodeid, _common_settings(measured))
    with ref.process.offer(request, measured.bench.deadline) as offer:
        if isinstance(offer, str):
            reason = f"at {blank.reference}, {offer}"
            return Judgement("incomparable", replace(blank, reason=reason, advice=advice.for_failure(offer)))
        earlier = Earlier(former or offer.job, Reruns(ref.rerunner, request, measured.bench))
        measured, blank = limits.under(earlier.former.settings, measured, blank, had_metric=earlier.former.has_metric)
        job, reference, provenance = measured.trial.candidate.job, offer.job, ref.tree.provenance
        if reference.settings.batch_size == "auto":
            reference = reference.with_settings(batch_size=measured.result.batch_size)
        versions = causes.changed_values(offer.versions, measured.result.versions)
        blank = replace(blank, notes=(*versions, *_changed_variables(reference, job)))
        in_tests = _layers_in_tests(measured, ref)
        shared = set(in_tests)

        def vet(ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
            provenance.require(theirs, ref.tree.redirect.checkout)
            provenance.require(ours, ref.tree.redirect.live)
            shared.update(provenance.generated_code(theirs.values()))

        try:
            vet(source.module_files(), offer.modules)
            cause = f"{min(in_tests)} differs" if in_tests else identity.difference(job, ref, reference, earlier.reruns)
            if cause is None:
                return Judgement("unchanged", _identical(measured, blank))
            measured, blank = identity.watched(measured), replace(blank, timed_because=cause)
            paired = PairedComparison(measured, reference, vet, items, earlier)
            verdict, comparison = paired.run(blank)
        except Incomparable as error:
            reason = f"against {blank.reference}, {error}"
            return Judgement("incomparable", replace(blank, reason=reason, advice=error.advice))
        except SharedCode as error:
            failure = UsageError(f"--alma-against={blank.reference}: {error}")
            return Judgement("incomparable", replace(blank, reason=str(error)), error=failure)
        comparison = replace(comparison, shared=tuple(sorted(shared)))
        return Judgement(verdict, paired.with_causes(comparison) if verdict == "slower" else comparison)


def passes(job: Job, bench: Bench) -> bool:
    """Whether the ref's job converts and gives the right outputs. A skip or xfail on both sides is no loss."""
    if job.settings.batch_size == "auto":
        job = job.with_settings(batch_size=None)
    try:
        Trial.take(job, bench, paired=not parse(job.conversion).is_eager, timed=False).succeeded()
    except AlmaError:
        return False
    return True


def _common_settings(measured: Measured) -> dict[str, object]:
    job = measured.trial.candidate.job
    common = {name: getattr(job.settings, name) for name in _SAME_ON_BOTH_SIDES} | {"device": job.device}
    searched = measured.experiment.settings.batch_size == "auto"
    return common | ({"batch_size": job.settings.batch_size} if searched else {})


def _identical(measured: Measured, blank: Comparison) -> Comparison:
    """Each figure of `gate_on` that the item has is within its limit."""
    found: list[FigureChange | None] = []
    for name, limit in (measured.experiment.settings.gate_on or {}).items():
        value = figures.value_of(name, measured.result)
        same = FigureChange(name, "within", limit, change=0.0)
        found.append(same if name == "outputs" else figures.from_values(name, value, value, limit))
    return replace(blank, identical=True, figures=tuple(filter(None, found)))


def _layers_in_tests(measured: Measured, ref: CommitTests) -> set[str]:
    """The changed test files that define a part of the model, and that the ref was given."""
    loaded = measured.trial.candidate.loaded
    files = {Path(file).resolve() for file in loaded.code_files} if loaded else set()
    return {name for name in ref.tree.overlaid if ref.tree.redirect.live / name in files}


def _changed_variables(reference: Job, candidate: Job) -> list[str]:
    """Names only, since a value may be a token."""
    before, after = (start_up_state(job.origin.environment) for job in (reference, candidate))
    names = sorted({name for name, _ in before ^ after})
    return [f"the two sides start with different values of {', '.join(names)}"] if names else []
