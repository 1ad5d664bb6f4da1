"""What `alma.train` is given, as one module that turns a batch into its loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...errors import UsageError
from ...jobs.lazyload import LazyModel
from ...jobs.reachable import modules_used_by
from ...settings import Settings

Loss = Callable[[Any, Any], torch.Tensor]
MakeOptimizer = Callable[[Any], torch.optim.Optimizer]


@dataclass(frozen=True)
class TrainingBrief:
    """Tells the steps that the model will be trained. `batches_of_ranks` is the job's."""

    batches_of_ranks: list[int]


class Objective(nn.Module):
    """The steps convert this, so they cover the loss as well as the model.

    It is packed as one value, so functions that refer to the model get the worker's copy of it.
    """

    def __init__(self, model: nn.Module, loss: Loss | None, optimizer: MakeOptimizer) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self.make_optimizer = optimizer
        # Such as a teacher or a criterion with class weights, which must move to the device too.
        own = set(model.modules())
        self.used = nn.ModuleList(module for module in dict.fromkeys(modules_used_by(loss)) if module not in own)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.loss is not None:
            return self.loss(self.model, args[0])
        output = self.model(*args, **kwargs)
        if isinstance(output, torch.Tensor):
            return output
        return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


@dataclass(frozen=True)
class Trainee:
    """The arguments as the user gave them."""

    model: Any
    loss: Any
    optimizer: Any

    def objective(self, settings: Settings) -> Objective | LazyModel:
        if self.loss is not None and settings.inputs is not None:
            raise UsageError("loss gets the loader's batch and calls the model itself, so inputs has no use. Drop one.")
        if isinstance(self.loss, nn.modules.loss._Loss) or not (self.loss is None or callable(self.loss)):
            raise UsageError(
                f"loss must be a function of the model and a batch, not a {type(self.loss).__name__}."
                " Write loss=lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        if not (self.optimizer is None or callable(self.optimizer)):
            raise UsageError(
                f"optimizer must be a class or a function of the parameters, not a {type(self.optimizer).__name__}"
                " instance, since a copy is trained. Write optimizer=lambda parameters: SGD(parameters, lr=0.1)."
            )
        parts = (self.model, self.loss, self.optimizer or torch.optim.AdamW)
        return LazyModel(_built, parts, {}) if isinstance(self.model, LazyModel) else _built(*parts)


def _built(model: Any, loss: Loss | None, optimizer: MakeOptimizer) -> Objective:
    module = model.build() if isinstance(model, LazyModel) else model
    if not isinstance(module, nn.Module):
        raise UsageError(
            f"alma.train takes an nn.Module or lazyload(factory), not a {type(module).__name__}."
            " To train through another method than forward, call it in loss=."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UsageError("the model has no parameter that requires a gradient, so there is nothing to train.")
    return Objective(module, loss, optimizer)
