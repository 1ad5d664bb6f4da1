"""`alma.train`, whose experiment has a `Trainee` for a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from ...errors import UsageError
from ..spec import Spec

if TYPE_CHECKING:
    from ...settings import Settings

_REFUSAL = "{0} does not apply to alma.train, as {1}. Pass {0}={2}."


class _Training(Spec):
    name = "training"
    entry = "alma.train"
    inability = "cannot train; @training selects the conversions that can"
    inability_of_ranks = "cannot train, as each stage would need its own part of the loss and the optimizer; FSDP can"
    refusals: ClassVar = {
        "request_rate": "training steps do not arrive as requests. Give this test request_rate=None.",
        "metric": _REFUSAL.format("metric", "a few timed steps say nothing about what a model learns", None),
        "outputs": _REFUSAL.format("outputs", "the check compares the loss, the gradients and the weights", None),
    }
    imports = ("torch._dynamo",)  # by an optimizer
    trains = True

    def packed(self, model: Any, batches: Any, settings: Settings, *, calibrates: bool) -> tuple[Any, Any]:
        if settings.callers > 1:
            raise UsageError(_REFUSAL.format("callers", "each step needs the one before", 1))
        return model.objective(settings), batches


TRAINING = _Training()
