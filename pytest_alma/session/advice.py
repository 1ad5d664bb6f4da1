"""What an error says beyond itself: the module at fault, and a way around it, which is tried first.

All of it happens in fresh workers and within a share of the timeout, so a crash or a hang here loses only the advice.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..checking.faults.findings import Failure, Fault, Finding
from ..conversions import availability, selectors
from ..conversions.chain import Conversion
from ..errors import AlmaError, ConversionError, ExportFailed, OutputMismatch, SavingError, ran_out_of_memory
from ..jobs import pickling
from ..jobs.job import Job
from ..measure.measurement import Measurement
from ..measure.measuring import Bench
from ..results import Result
from ..saved import relatives
from ..worker.observations import Check
from .experiment import Experiment, placement_of

if TYPE_CHECKING:
    from ..worker.side import ModelSide

T = TypeVar("T")

_SHARE_OF_TIMEOUT = 1 / 3
_MOST_FAULTS = 3
_NO_TIME = Failure("", "", is_mismatch=False)


@dataclass(frozen=True)
class Explanation:
    fault: Fault | None = None
    advice: tuple[str, ...] = ()

    def around(self, message: str) -> str:
        told = f"{self.fault}. The error was: {message}" if self.fault else message
        return ". ".join([told.removesuffix("."), *self.advice]) if self.advice else told


def explain(failed: Measurement, experiment: Experiment, bench: Bench) -> Explanation:
    """For a conversion that failed or gave wrong outputs. Any other error gets an empty explanation."""
    error, job, check = failed.error, failed.job, failed.check
    is_fault = isinstance(error, ConversionError | OutputMismatch) and not isinstance(error, SavingError)
    is_later = check is not None and not check.mismatch
    if not (error and is_fault) or is_later or ran_out_of_memory(error) or experiment.conversion.is_eager:
        return Explanation()
    if job.has_ranks or job.spec.generates:
        return Explanation()
    adviser = _Adviser(job, experiment, bench)
    fault, setting = adviser.about(_failure(error, check))
    other = adviser.other_exporter(fault) if isinstance(error, ExportFailed) else None
    return Explanation(fault, tuple(filter(None, [other, setting])))


def relative_with_a_file(result: Result, job: Job, experiment: Experiment) -> str | None:
    """For a compiled model, which has no file. An item that passed waits for no trial, so its own run has to vouch."""
    if result.graph_breaks != 0 or result.fell_back or job.has_ranks:
        return None
    name = relatives.nearest(experiment.conversion, job.device, generates=job.spec.generates)
    return name if name and _runnable(name, job, experiment) else None


def _runnable(name: str, job: Job, experiment: Experiment) -> Conversion | None:
    """The conversion of this name, if it can run where the job does."""
    with suppress(AlmaError):
        conversion = selectors.parse(name)
        availability.require_scenario(conversion, job.scenario)
        if placement_of(conversion, experiment.settings).device == job.device:
            return conversion
    return None


class _Adviser:
    def __init__(self, job: Job, experiment: Experiment, bench: Bench) -> None:
        self._job, self._experiment, self._pool = job, experiment, bench.pool
        self._deadline = bench.deadline.beside(min(_SHARE_OF_TIMEOUT * bench.deadline.timeout, bench.deadline.left))
        self._builds = count(-2, -1)
        bench.deadline.phase = "looking for the cause"

    def about(self, failure: Failure) -> tuple[Fault | None, str | None]:
        """A module is named if the failure goes away once it is kept, with any others that are at fault too."""
        first = finding = self._located(failure, [])
        if self._job.spec.trains:
            return first.fault, None
        kept, faults = list[str](), list[Fault]()
        while (fault := finding.fault) and fault.name and len(faults) < _MOST_FAULTS:
            faults.append(fault)
            # Where most of the model is at fault without a cause, the conversion is.
            if len(faults) > 1 and not faults[0].cause and sum(one.weight for one in faults) > 0.5:
                break
            for names in filter(None, [fault.name, fault.alike]):
                keep = [*(self._job.settings.keep or ()), *kept, names]
                if (left := self._tried(keep=tuple(keep))) is None:
                    return faults[0], f"To get around it, set keep={json.dumps(keep)}"
                if left is _NO_TIME:
                    untried = f"There was no time to try keep={json.dumps(keep)}"
                    return (faults[0], untried) if faults[0].is_certain else (None, None)
            kept.append(names)
            finding = self._located(left or failure, kept)
        named = first.fault if first.fault and first.fault.is_certain else None
        if first.has_parts and self._job.settings.parts is None and self._tried(parts="auto") is None:
            return named, 'To get around it, set parts="auto"'
        return named, None

    def other_exporter(self, fault: Fault | None) -> str | None:
        steps = self._experiment.conversion.steps
        name = "+".join(step.other_exporter or step.name for step in steps)
        other = _runnable(name, self._job, self._experiment) if any(step.other_exporter for step in steps) else None
        # Most often it fails on the same module, which is far quicker to try alone.
        if other is None or (fault and fault.name and self._tried(other, parts=(fault.name,), keep=None)):
            return None
        return None if self._tried(other) else f"{name} converts this model"

    def _located(self, failure: Failure, kept: list[str]) -> Finding:
        job = self._job.with_settings(keep=(*(self._job.settings.keep or ()), *kept) or None)
        with suppress(Exception):  # nothing may replace the error that is being explained
            return self._in_a_worker(job, _locate, failure)
        return Finding()

    def _tried(self, conversion: Conversion | None = None, **settings: Any) -> Failure | None:
        """What goes wrong with another conversion or other settings, if anything does."""
        job, file = self._job.with_settings(**settings), None
        try:
            if conversion:
                variables = {name: value for step in conversion.steps for name, value in step.environment.items()}
                job, file = replace(job, conversion=conversion.name, environment=variables), job.folder / "advised.pt"
                pickling.save(conversion, file)
            check = self._in_a_worker(job, _convert_and_check, file)
        except Exception as error:  # a user's step may not be one that can be pickled
            return _NO_TIME if self._deadline.expired else _failure(error, None)
        return _failure(OutputMismatch(check.mismatch), check) if check.mismatch else None

    def _in_a_worker(self, job: Job, function: Callable[[ModelSide, Any, float], T], argument: object) -> T:
        deadline = self._deadline
        if deadline.expired:
            raise ConversionError("there is no time left")
        with self._pool.worker(replace(job, build=next(self._builds), saves=False), deadline) as worker:
            return worker.run(function, argument, deadline.left)


def _failure(error: Exception, check: Check | None) -> Failure:
    log = error.log if isinstance(error, AlmaError) else ""
    part = error.part if isinstance(error, OutputMismatch) else None
    return Failure(str(error), log, isinstance(error, OutputMismatch), check.error if check else None, part)


def _locate(side: ModelSide, failure: Failure, seconds: float) -> Finding:
    from ..checking.faults import locating  # only a worker needs all that this imports

    return locating.locate(side.loaded, failure, seconds)


def _convert_and_check(side: ModelSide, conversion: Path | None, seconds: float) -> Check:
    if conversion:
        side.loaded.conversion = pickling.load(conversion)
        side.loaded.steps = side.loaded.conversion.steps
    side.convert(seconds)
    return side.check() if side.job.settings.check else Check(None)
