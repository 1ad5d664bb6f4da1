"""The conversion `AUTO`: find the fastest one within an item's limits, and report that one's figures."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import AlmaError, UsageError
from ..processes.deadline import Progress
from ..results import Result, cautions
from ..results.cautions import Caution
from ..session import outcome
from ..session.experiment import Experiment
from ..session.outcome import Outcome
from ..settings import DEFINITIONS, Settings
from ..system import machine
from . import candidates
from .candidates import EAGER, Candidate, Situation
from .contest import Contest
from .referee import Referee

if TYPE_CHECKING:
    from ..session.session import Session

# Besides the limits, these shape what is built, what it is checked on, and where the limits were met.
_PINNED = ("device", "threads", "batch_size", "dynamic_shapes", "parts", "keep", "outputs")


def search(session: Session, experiment: Experiment, blank: Result, progress: Progress | None) -> Outcome:
    """As `Session.run`. The winner's model is staged."""
    experiment = replace(experiment, settings=replace(experiment.settings, check=True))
    contest: Contest | None = None

    def show(phase: str, seconds: float) -> None:
        if progress:
            progress(contest.status(phase) if contest else phase, seconds)

    with ExitStack() as resources:
        referee = Referee(session, experiment, blank, show, resources)
        try:
            session.require_searching(experiment.settings)
            if experiment.settings.batch_size == "auto":
                raise UsageError("AUTO needs a fixed batch size. Pin its winner, and give that batch_size='auto'.")
            eager = referee.prepare()
            shortage = _shortage(experiment, referee)
            against_loss = "only lossless conversions were asked for" if experiment.lossless_only else shortage
            device, saves = experiment.placement.device, referee.needs_files
            lined_up = candidates.lined_up(
                Situation(
                    experiment.spec, device, referee.survey.features, saves, against_loss, referee.survey.is_pipeline
                )
            )
            has_parts = referee.survey.has_parts and not experiment.settings.parts
            contest = Contest(lined_up, eager, experiment.settings.search_time, referee, has_parts=has_parts)
            winner = contest.winner()
            if referee.misuse and not referee.screened:
                raise referee.misuse
            ended = referee.outcomes[winner]
            result = _as_answer(ended.result, winner, experiment, referee, contest)
            if shortage and not experiment.lossless_only:
                result = outcome.noting(result, cautions.QUESTIONABLE, shortage)
            if error := ended.error:
                error.args = (f"no conversion that was tried meets the limits. Unconverted, {error}",)
                error.result = outcome.ended_by(error, result)
                return replace(ended, result=error.result)
            if session.destination and winner is EAGER:
                result = outcome.noting(result, cautions.NOT_SAVED, "not saved: the search kept the original")
            elif session.destination:
                result = session.destination.stage(referee.files[winner], result)
            return replace(ended, result=result)
        except AlmaError as error:
            referee.mask.error(error)
            error.result = outcome.ended_by(error, blank)
            return Outcome(error.result, error)


def _shortage(experiment: Experiment, referee: Referee) -> str | None:
    """Why the quality of a lossy conversion cannot be known."""
    needed = referee.division.shortage or (
        "2 timed batches: raise max_batches and max_shapes" * (not referee.holds_out)
    )
    return f"lossy conversions need a metric, or {needed}" if needed and not experiment.settings.metric else None


def _as_answer(result: Result, winner: Candidate, experiment: Experiment, referee: Referee, contest: Contest) -> Result:
    said = result.cautions
    if contest.interrupted:
        said += (Caution(cautions.INTERRUPTED, "the search was interrupted, so this is only the best so far"),)
    settings = replace(experiment.settings, parts="auto") if winner.by_parts else experiment.settings
    return replace(
        result,
        conversion=experiment.conversion.name,
        chosen=winner.name,
        pin=marker(winner.name, settings),
        trials=contest.trials(winner),
        total_elapsed_time=referee.now(),
        cautions=said,
    )


def marker(name: str, settings: Settings) -> str:
    """The line that makes an ordinary item of the winner."""
    # Under xdist, the number of a GPU is only that of the worker.
    usual, settings = Settings(), replace(settings, device=settings.device and machine.device_type(settings.device))
    names = [one for one, definition in DEFINITIONS.items() if definition.per_conversion or one in _PINNED]
    given = {one: value for one in names if (value := getattr(settings, one)) != getattr(usual, one)}
    written = (
        f"{one}={value if isinstance(value, int | float) else json.dumps(value)}" for one, value in given.items()
    )
    return f"@pytest.mark.conversions({', '.join([json.dumps(name), *written])})"
