"""A user's step expects the user's model and its arguments, and not the objective around them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ...conversions.step import Step
from ...jobs import trees
from ...jobs.calls import Call
from ...worker import models
from ...worker.context import Context
from .objective import Objective
from .weights import left_unchanged


def on_the_model(step: Step) -> Step:
    assert callable(step.convert)
    return replace(step, convert=partial(_converted, step.convert))


def _converted(convert: Callable[..., Any], given: nn.Module, context: Context, /, **options: Any) -> Any:
    objective = next((part for part in given.modules() if isinstance(part, Objective)), None)
    if objective is None:
        return convert(given, context, **options)
    inner = copy.copy(context)
    inner.adapter = context.adapter.with_calls(_calls_of_the_model(objective, context.calls[0]) or context.calls)
    converted = convert(objective.model, inner, **options)
    if not callable(converted):
        return converted
    objective.model = models.as_module(converted)[0]
    return given


def _calls_of_the_model(objective: Objective, call: Call) -> list[Call]:
    """The first one that the loss makes, if it makes any."""
    found: list[Call] = []
    watching = objective.model.register_forward_pre_hook

    def watch(_: nn.Module, args: Any, kwargs: Any) -> None:
        found.append(Call(*trees.clone((args, kwargs))))

    # A scripted module takes no hooks, and a batch that fails will do so again where that is explained.
    with left_unchanged(objective), suppress(Exception), torch.no_grad(), watching(watch, with_kwargs=True):
        call.on(objective)
    return found[:1]
