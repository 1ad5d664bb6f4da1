"""The first steps of training, where each rank has a batch of its own and the gradients are their mean."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...jobs.calls import Call
from .first_steps import FirstSteps
from .judging import Seen
from .trainer import Trainer


class AveragedSteps(FirstSteps):
    """This process takes the batches of `ranks`: a rank its own, and the unconverted model all, one after another.

    A loss and batch norm's statistics belong to one batch, so each rank's are compared apart.
    """

    def __init__(self, trainer: Trainer, calls: list[Call], device: torch.device, ranks: Sequence[int]) -> None:
        super().__init__(trainer, calls, device)
        self._ranks = ranks

    def _draws(self, call: Call) -> bool:
        draws = super()._draws
        return any(draws(self._of_rank(rank, call)) for rank in self._ranks)

    def _observed(self, call: Call, *, alike: bool) -> Seen:
        found: Seen = {"loss": {}, "gradients": {}, "buffers": {}}
        means = found["gradients"]
        for rank in self._ranks:
            seen = super()._observed(self._of_rank(rank, call), alike=alike)
            for kind in ("loss", "buffers"):
                found[kind] |= {f"{name} of rank {rank}": value for name, value in seen[kind].items()}
            for name, gradient in seen["gradients"].items():
                share = gradient.div_(len(self._ranks))
                means[name] = means[name] + share if name in means else share
        return found

    def _of_rank(self, rank: int, call: Call) -> Call:
        first = next(position for position, known in enumerate(self._calls) if known is call)
        return self._calls[(first + rank) % len(self._calls)]
