"""A conversion: steps applied left to right. Its requirements follow from theirs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..errors import UsageError
from ..scenarios import Spec
from . import parallelism
from .step import GENERATION, INFERENCE, TOLERANCES, Backend, Form, Package, Program, Spreading, Step


@dataclass(frozen=True)
class Conversion:
    """`of_parts` gives some modules, by name or glob, a conversion of their own. What those need counts too."""

    name: str
    steps: tuple[Step, ...] = field(compare=False)
    of_parts: tuple[tuple[str, Conversion], ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        problem = parallelism.obstacle(self.steps) or self.refusal(Form.MODULE) or self._repetition()
        if not problem and not self.devices:
            problem = "its steps have no device in common"
        if not problem and not self.scenarios:
            problem = "its steps are for different uses, among inference, generation and training"
        if problem:
            raise UsageError(f"impossible chain {self.name}: {problem}.")

    @property
    def all_steps(self) -> tuple[Step, ...]:
        return *self.steps, *(step for _, own in self.of_parts for step in own.steps)

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(kind for kind in self.steps[0].devices if all(kind in step.devices for step in self.steps))

    @property
    def scenarios(self) -> frozenset[str]:
        return frozenset.intersection(*(step.scenarios for step in self.steps))

    def suits(self, spec: Spec) -> bool:
        return (spec.steps_of or spec.name) in self.scenarios

    @property
    def calibrates(self) -> bool:
        return any(step.calibrates for step in self.all_steps)

    @property
    def spreads(self) -> Spreading | None:
        return next((step.spreads for step in self.steps if step.spreads), None)

    @property
    def is_eager(self) -> bool:
        return all(step.convert is None for step in self.steps)

    @property
    def is_lossless(self) -> bool:
        return self.precision in (None, "fp32", "fp64")

    @property
    def has_file(self) -> bool:
        """Whether --alma-save can write it, for an ordinary model. Of a user's own function, that is not known."""
        steps = [step for step in self.steps if step.convert is not None]
        if self.spreads or not all(isinstance(step.convert, Backend) for step in steps):
            return False
        finished = [step for step in steps if step.produces is Form.FINISHED]
        return any(step.has_file for step in finished or steps)

    @property
    def precision(self) -> str | None:
        return coarsest(step.precision for step in self.all_steps)

    @property
    def environment(self) -> dict[str, str]:
        return {name: value for step in self.all_steps for name, value in step.environment.items()}

    def packages(self, device_type: str) -> tuple[Package, ...]:
        needed = (package for step in self.all_steps for package in step.packages)
        return tuple(dict.fromkeys(p for p in needed if not p.devices or device_type in p.devices))

    def programs(self, device_type: str) -> tuple[Program, ...]:
        needed = (program for step in self.all_steps for program in step.programs)
        return tuple(dict.fromkeys(p for p in needed if not p.devices or device_type in p.devices))

    def refusal(self, form: Form) -> str | None:
        """Why a model of this form cannot go through the chain, if it cannot."""
        origin = ""
        for step in self.steps:
            if form not in step.accepts:
                accepted = " or ".join(known.value for known in Form if known in step.accepts)
                return f"{step.name} takes {accepted}, not {form.value}{origin}"
            if step.produces:
                form, origin = step.produces, f" (which {step.name} gives)"
        return None

    def _repetition(self) -> str | None:
        names = [step.name for step in self.steps]
        return next((f"{name} appears twice" for name in names if names.count(name) > 1), None)


def coarsest(precisions: Iterable[str | None]) -> str | None:
    return max(filter(None, precisions), key=list(TOLERANCES).index, default=None)


# It converts nothing itself: a session searches for the conversion to run in its place, which may calibrate.
AUTO = Conversion("AUTO", (Step("AUTO", None, calibrates=True, scenarios=INFERENCE | GENERATION),))
