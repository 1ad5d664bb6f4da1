"""`alma.generate`, whose experiment has `Prompts` for batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from ...errors import UsageError
from ..spec import Spec

if TYPE_CHECKING:
    from ...measure.measurement import Measurement
    from ...settings import Settings


class _Generation(Spec):
    name = "generation"
    entry = "alma.generate"
    condition = " with a model whose input is text"
    counted = "tokens"
    inability = "cannot generate text; @generation selects the conversions that can"
    inability_of_ranks = "cannot generate text, as alma.generate runs in one process; alma.run times one pass on ranks"
    headings: ClassVar = {"prompt": "first token", "decoding": "per token"}
    defaults: ClassVar = {"max_time": 20.0}  # one call can take seconds
    refusals: ClassVar = {
        "samples_per_call": "alma.generate counts the new tokens itself. Drop samples_per_call.",
        "outputs": "alma.generate compares the logits and nothing else. Drop outputs.",
    }
    own_limits = ("max_time_to_first_token", "min_token_agreement")
    imports = ("transformers.modeling_utils",)
    runs_on_ranks = False
    generates = True

    def vet(self, settings: Settings) -> None:
        super().vet(settings)
        if settings.min_token_agreement is not None and not settings.check:
            raise UsageError("min_token_agreement needs the output check, and check=False turns that off. Drop one.")

    def packed(self, model: Any, batches: Any, settings: Settings, *, calibrates: bool) -> tuple[Any, Any]:
        return model, batches.as_data(settings, calibrates=calibrates)

    def figures(self, side: Measurement) -> dict[str, Any]:
        return {
            # A request waits for its first token, and for no later one.
            "time_to_first_token": side.latency_of("prompt", since_arrival=True),
            "time_per_token": side.latency_of("decoding"),
            "token_agreement": side.check and side.check.token_agreement,
            "kl_divergence": side.check and side.check.kl_divergence,
            "agreement_limit": side.job.settings.min_token_agreement,
        }


GENERATION = _Generation()
