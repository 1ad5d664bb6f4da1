"""A TorchScript file. A traced model gets its inputs' names, and returns a dictionary."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...saved.forms import Names, Opening, SavedForm, copy_of
from ...worker.context import Context


def form_of(model: Any, context: Context) -> SavedForm:
    write = partial(_write, model, context.adapter.names)
    return SavedForm(
        "torchscript", lambda path, _: write(path), {"optimize": False}, flat=context.adapter.names is not None
    )


def form_to_optimize(model: Any, context: Context) -> SavedForm:
    """torch cannot load what `optimize_for_inference` gives, so the file holds the model that it was given.

    It is written at once: to keep that model until later would add to the measured memory.
    """
    path = context.artifact("script.pt", partial(_write, model, context.adapter.names))
    return SavedForm("torchscript", copy_of(path), {"optimize": True}, flat=context.adapter.names is not None)


def open_file(path: Path, opening: Opening) -> Callable[..., Any]:
    model = torch.jit.load(str(path), map_location=opening.device).eval()
    if opening.options["optimize"]:
        model = torch.jit.optimize_for_inference(model)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            outputs = model(*args, **kwargs)
        return outputs if opening.names is None else list(outputs.values())

    return call


def _write(model: Any, names: Names | None, path: Path) -> None:
    torch.jit.save(_named(model, names) if names else model, str(path))


class _Holder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def _named(model: nn.Module, names: Names) -> Any:
    inputs = ", ".join(names.inputs)
    outputs = ", ".join(f'"{name}": flat__[{position}]' for position, name in enumerate(names.outputs))
    holder: Any = torch.jit.script(_Holder(model).eval())
    holder.define(f"def forward(self, {inputs}):\n    flat__ = self.model({inputs})\n    return {{{outputs}}}\n")
    return holder
