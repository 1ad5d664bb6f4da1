"""Compare all that the workers of two commits would be given."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import numpy as np

from ...jobs.job import BATCHES_FILE, CONVERSION_FILE, METRIC_FILE, MODEL_FILE, Job
from ...processes.environment import for_fork_server, start_up_state
from ...settings import Settings
from ...system.git import HOOK_VARIABLES
from ..checkout.places import COMPILER_CACHES
from ..checkout.redirect import Redirect
from ..job_contents import Array, Contents

_FILES = {
    MODEL_FILE: "the model",
    BATCHES_FILE: "the data",
    METRIC_FILE: "the metric",
    CONVERSION_FILE: "the conversion",
}
# The gate itself gives these other values in the ref's pytest, or only pytest reads them.
_OUR_VARIABLES = (*HOOK_VARIABLES, "PWD", "PYTEST_ADDOPTS", "PYTEST_CURRENT_TEST", "LINES", "COLUMNS")
# pytest's rewritten asserts name these, and the ref's are not rewritten.
_OF_ASSERTS = ("_pytest.assertion.", "builtins.locals", "builtins.AssertionError")
# Two draws from one distribution pass the Kolmogorov-Smirnov test at this bound in all but one case in a million.
_BOUND = math.sqrt(math.log(2e6) / 2)


class Packed:
    """A job, with every path into the checkout written as the work tree's."""

    def __init__(self, job: Job, redirect: Redirect) -> None:
        self.job = job
        self._redirect = redirect
        self._carried = [one for one in job.carried if not str(one.slot).startswith(_OF_ASSERTS)]

    def difference(self, other: Packed) -> str | None:
        """Whatever differs apart from the values in arrays."""
        modules = self.job.origin.modules.keys() & other.job.origin.modules.keys()
        name = (
            _differing(self._conditions(), other._conditions())
            or _differing(self._places(modules), other._places(modules))
            or _differing(self._outlines(), other._outlines())
        )
        return name and f"{name} differs"

    def has_arrays_of(self, other: Packed) -> bool:
        return all(ours.digest == theirs.digest for _, ours, theirs in self._beside(other))

    def unlike_draws(self, other: Packed) -> str | None:
        """The part with an array whose values are distributed otherwise than the other side's."""
        return next((name for name, ours, theirs in self._beside(other) if not _are_alike(ours, theirs)), None)

    def unexplained(self, other: Packed, rerun: Packed) -> str | None:
        """The part with an array that differs from the other side's, although that side's rerun repeats it."""
        arrays = zip(self._beside(other), rerun._beside(other), strict=True)
        return next(
            (name for (name, ours, one), (_, again, _) in arrays if ours.digest != one.digest == again.digest), None
        )

    def _beside(self, other: Packed) -> list[tuple[str, Array, Array]]:
        return [
            (name, *arrays)
            for name, theirs in other._contents.items()
            for arrays in zip(self._contents[name].arrays, theirs.arrays, strict=True)
        ]

    def _conditions(self) -> Mapping[str, object]:
        job, origin = self.job, self.job.origin
        variables = {
            name: one
            for name, one in for_fork_server(origin.environment).items()
            if name not in _OUR_VARIABLES + COMPILER_CACHES
        }
        searched = (Path(self._placeless(entry)) for entry in origin.path)
        return {
            # The device may be named on one side and chosen on the other.
            **{f"the setting {one.name}": getattr(job.settings, one.name) for one in fields(Settings)},
            "the setting device": job.device,
            "the conversion": (job.conversion, job.environment, job.scenario, job.spread),
            **{f"the variable {name}": self._placeless(value) for name, value in variables.items()},
            # A fork server reads what these lead to before any worker is traced.
            "a variable that is read at start-up": start_up_state(origin.environment),
            **{f"torch's setting {name}": value for name, value in origin.torch_settings.items()},
            "an option of torch.compile": origin.compiler_options,
            "the current folder": self._placeless(origin.folder),
            "the import path": list(dict.fromkeys(filter(self._redirect.is_live, searched))),
            **{f"the value of {one.slot}": one.file is not None or one.fingerprint for one in self._carried},
        }

    def _places(self, modules: Iterable[str]) -> Mapping[str, object]:
        return {f"the file of {name}": self._placeless(repr(self.job.origin.modules[name])) for name in sorted(modules)}

    def _outlines(self) -> Mapping[str, object]:
        return {name: contents.outline for name, contents in self._contents.items()}

    @cached_property
    def _contents(self) -> dict[str, Contents]:
        files = {label: self.job.folder / name for name, label in _FILES.items()}
        files |= {f"the value of {one.slot}": one.file for one in self._carried if one.file}
        return {label: Contents.of(file, self._placeless) for label, file in files.items() if file.exists()}

    def _placeless(self, text: str) -> str:
        return text.replace(str(self._redirect.checkout), str(self._redirect.live))


def _differing(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    return next((name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)), None)


def _are_alike(one: Array, other: Array) -> bool:
    if one.digest == other.digest:
        return True
    first, second = np.sort(one.sample), np.sort(other.sample)
    both = np.concatenate([first, second])
    distance = np.abs(np.searchsorted(first, both, "right") - np.searchsorted(second, both, "right")).max()
    return bool(distance <= _BOUND * math.sqrt(2 * len(first)))
