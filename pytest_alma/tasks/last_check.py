"""Try a winner's folder as it will be served: on unseen samples, and on the sizes that the data did not have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import UnsupportedInput
from ..jobs import trees
from ..jobs.calls import Call
from ..saved import loading, manifest
from ..session.experiment import Finding, LastCheck
from .agreement import Agreement

# The extremes are too few and too odd to judge rounding by. Only a file that has lost the answer is below this.
_LEAST_AT_EXTREMES = 0.5


@dataclass(frozen=True)
class OnUnseenData(LastCheck):
    unseen: Agreement
    least: float
    extremes: Agreement
    seconds: float

    def finding(self, folder: Path, original: Any) -> Finding:
        loaded = loading.load(folder, original if loading.needs_the_original(folder) else None)
        served = _from_the_cpu(loaded, torch.device(manifest.read(folder).device))
        try:
            value = self.unseen(served)
            if value < self.least - 1e-9:
                return Finding(value, f"it has only {self.unseen.measure.in_words(value, 'the unseen samples')}")
            if self.extremes.calls and self.extremes(served) < _LEAST_AT_EXTREMES:
                return Finding(value, "its outputs are far off for the longest or shortest input, or the largest batch")
        except UnsupportedInput as error:
            return Finding(0.0, f"its file refuses an input that the model takes: {error}")
        return Finding(value)


def _from_the_cpu(model: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The data and the original's answers are there. Not yet run on a GPU."""

    def answer(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs).to(device)
        return trees.map_tensors(torch.Tensor.cpu, model(*call.args, **call.kwargs))

    return answer
