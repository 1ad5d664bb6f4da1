"""Where a `Result` is made, from what is known before the run to what became of its file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..conversions import recipes
from ..errors import AlmaError, LimitExceeded, Unavailable
from ..probes.files import MODEL_FILES
from ..results import DEFAULT_ERROR_BUDGET, Result, Source, Status, cautions
from ..results.cautions import Caution
from ..scenarios import DEFAULT
from ..system import machine

if TYPE_CHECKING:
    from ..settings import Settings
    from ..worker.observations import BuildReport
    from .experiment import Experiment, Finding
    from .judging import Judgement
    from .masking import Mask
    from .trial import Trial


@dataclass(frozen=True)
class Label:
    """Whose a result is. The results of one `test` are ranked together, and differ in conversion or `swept` values."""

    nodeid: str
    test: str | None = None
    swept: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Standing:
    """The trial to report, what to say of how it came about, and what went wrong."""

    trial: Trial | None
    cautions: tuple[Caution, ...] = ()
    error: AlmaError | None = None
    judgement: Judgement | None = None


@dataclass(frozen=True)
class Outcome:
    """With an `error`, the result holds what was measured before it. `finding` is from a search's last check."""

    result: Result
    error: AlmaError | None = None
    trace: str | None = None
    finding: Finding | None = None


def blank(label: Label, conversion: str, source: Source, scenario: str = DEFAULT.name) -> Result:
    """A result with no figure yet."""
    swept = {name: value for name, value in label.swept.items() if value != "auto"}
    known = {"machine": machine.describe(), "source": source, "scenario": scenario, **swept}
    return Result(label.nodeid, conversion, "success", test=label.test, **known)


def lost(label: Label, conversion: str, source: Source, reason: str) -> Result:
    """For an item whose process died, which may have been on another machine."""
    return replace(blank(label, conversion, source), status="error", reason=reason, machine=None)


def of_trial(trial: Trial, start: Result) -> Result:
    """With as many figures as the trial got to, and with its cautions alone."""
    return replace(start, **trial.figures(), cautions=tuple(trial.cautions()))


def of_standing(
    standing: Standing, start: Result, experiment: Experiment, build: BuildReport | None, seconds: float
) -> Result:
    """`build` is the first of the reported job. Later workers reuse it, so they do not show what converting costs."""
    fields = _conditions(experiment)
    trial = standing.trial
    if trial:
        fields |= trial.figures()
        fields["cautions"] = (*fields.get("cautions", ()), *standing.cautions, *trial.cautions())
    if trial and build:
        costs = ("conversion_time", "first_call_time", "conversion_peak_memory")
        fields |= {name: getattr(build, name) for name in costs}
        fields["recipe"] = _recipe(experiment, trial, build)
    if judgement := standing.judgement:
        fields |= {"verdict": judgement.verdict, "comparison": judgement.comparison}
    return replace(start, **fields, total_elapsed_time=seconds)


def masked(result: Result, mask: Mask) -> Result:
    if comparison := result.comparison:
        figures = tuple(replace(one, reason=mask.reason(one.reason)) for one in comparison.figures)
        comparison = replace(comparison, reason=mask.reason(comparison.reason), figures=figures)
    said = tuple(replace(one, text=mask.remark(one.text)) for one in result.cautions)
    parts = tuple(replace(one, reason=mask.reason(one.reason)) for one in result.parts)
    evidence = tuple(map(mask.remark, result.evidence))
    return replace(result, evidence=evidence, comparison=comparison, cautions=said, parts=parts)


def ended_by(error: AlmaError, result: Result) -> Result:
    missed: Status = "failed" if isinstance(error, LimitExceeded) else "error"
    status = "skipped" if isinstance(error, Unavailable) else missed
    return replace(result, status=status, reason=str(error), log=error.log or None)


def ended_as(status: Status, reason: str, result: Result) -> Result:
    """For what the caller did around the run, such as a test's own assertion."""
    return replace(result, status=status, reason=reason)


def noting(result: Result, kind: str, text: str) -> Result:
    return replace(result, cautions=(*result.cautions, Caution(kind, text)))


def with_file(result: Result, folder: str, snippet: str, description: str) -> Result:
    return replace(noting(without_file(result), cautions.SAVED, description), artifact=folder, snippet=snippet)


def without_file(result: Result) -> Result:
    said = tuple(one for one in result.cautions if one.kind != cautions.SAVED)
    return replace(result, artifact=None, snippet=None, cautions=said)


def error_budget(settings: Settings) -> float:
    return DEFAULT_ERROR_BUDGET if settings.tolerance is None else min(settings.tolerance, 1e300)


def _conditions(experiment: Experiment) -> dict[str, Any]:
    try:
        placement = experiment.placement
    except Unavailable:
        return {}
    settings = experiment.settings
    return {
        "device": placement.device,
        "callers": settings.callers,
        "processes": settings.processes,
        "versions": experiment.versions(),
        "error_budget": error_budget(settings),
        "cautions": cautions.notes(filter(None, [placement.note])),
    }


def _recipe(experiment: Experiment, trial: Trial, build: BuildReport) -> str | None:
    """Where there is a file, only that is the model which was checked. Saving may find that this model has none."""
    job, loaded, files = trial.candidate.job, trial.candidate.loaded, MODEL_FILES.of(trial.candidate)
    has_file = files.folder is not None if files else experiment.conversion.has_file
    if has_file or not (loaded and loaded.is_module) or build.parts or job.spec.trains:
        return None
    dynamic, generates = job.settings.dynamic_shapes, job.spec.generates
    return recipes.recipe(
        experiment.conversion, job.device, job.threads_per_process, dynamic=dynamic, generates=generates
    )
