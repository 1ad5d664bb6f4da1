"""What the rest of the package may know of a scenario. Collection and reports read it, so it imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import UsageError

if TYPE_CHECKING:
    from ..measure.measurement import Measurement
    from ..settings import Settings


class Spec:
    """As it stands, it describes a plain call. It also stands in for a scenario that only a later release knows."""

    # That of its folder, whose `worker.py` names the worker's half as `SCENARIO`. Results store it.
    name: ClassVar[str]
    # The scenario whose steps it takes, if steps do not declare it by its own name.
    steps_of: ClassVar[str | None] = None

    entry = "alma and alma.run"
    # What to add to `entry` where a user is sent there, so that nobody goes who would be refused.
    condition = ""
    counted = "samples"
    # What to say of a step that does not suit it, and of one that also spreads a model over ranks.
    inability = inability_of_ranks = "cannot time a plain call"
    # Where a phase's name would not do as a column's heading.
    headings: ClassVar[Mapping[str, str]] = {}

    defaults: ClassVar[Mapping[str, Any]] = {}
    # For each setting that it has no use for, the error.
    refusals: ClassVar[Mapping[str, str]] = {}
    # Limits that other scenarios ignore, since a flag or an ini key reaches every item.
    own_limits: ClassVar[tuple[str, ...]] = ()
    # Modules that it would import late. They are no part of a model's memory or conversion.
    imports: ClassVar[tuple[str, ...]] = ()

    runs_on_ranks = True
    converts_parts = False
    # The model is in train mode, and each call changes its weights.
    trains = False
    # Each call is many passes through the model, by its `generate`.
    generates = False

    def vet(self, settings: Settings) -> None:
        for name, refusal in self.refusals.items():
            if getattr(settings, name) is not None:
                raise UsageError(refusal)

    def packed(self, model: Any, batches: Any, settings: Settings, *, calibrates: bool) -> tuple[Any, Any]:
        """From an experiment's model and batches, the model to pack and either a loader or finished `Data`."""
        return model, batches

    def figures(self, side: Measurement) -> dict[str, Any]:
        """The fields of a result that are its own."""
        return {}
