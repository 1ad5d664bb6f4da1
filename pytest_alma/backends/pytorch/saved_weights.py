"""Cast or quantised weights as safetensors. To run them, the user's own model is edited as it was, and filled."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from ...conversions.step import Backend
from ...errors import UsageError
from ...saved.forms import Names, Opening, SavedForm
from ...scenarios.generation.generating import Generating
from ...worker import models
from ...worker.context import Context
from . import packed_int4, plain_tensors
from .casts import Autocast

# Each takes a model and the rest of what a step gave to `context.record_edit`, and returns the model.
_EDITS = {
    "cast": Backend("pytorch.casts", "cast_weights"),
    "autocast": Backend("pytorch.casts", "under_autocast"),
    "channels_last": Backend("pytorch.casts", "reorder_weights"),
    "torchao": Backend("torchao.quantizer", "quantize_layers"),
    "quanto": Backend("quanto.quantizer", "quantize_layers"),
}


def form_of(model: Any, context: Context) -> SavedForm:
    module, _ = models.as_module(model)
    original = _original(module)
    if context.brief(Generating):  # its containers hold the caches of earlier prompts
        held = plain_tensors.held_by(original, nested=False)
    else:
        held = plain_tensors.lasting(original, lambda: context.calls[0].on(model))
    attributes = plain_tensors.by_key(original, held)

    def write(path: Path, _: Names) -> None:
        parts = {name: part.stored() for name, part in _parts(module).items()} | attributes
        dense = {name: part.detach().to("cpu", copy=True).contiguous() for name, part in parts.items()}
        safetensors.torch.save_file(dense, path)
        path.chmod(path.parent.stat().st_mode & 0o666)  # the library leaves it to its owner alone

    function = models.unwrapped(original)
    options = {
        "edits": context.edits,
        "is_module": module is model,
        "method": function.__name__ if inspect.ismethod(function) else None,
        "attributes": list(attributes),
        "int4_in_rows": True,
    }
    return SavedForm("safetensors", write, options, flat=False)


def open_file(path: Path, opening: Opening) -> Callable[..., Any]:
    model = models.unwrapped(filled(path, opening))

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return model(*args, **kwargs)

    return call


def filled(path: Path, opening: Opening) -> nn.Module:
    if opening.model is None:
        raise UsageError(
            f"{path.parent} holds only weights, so it needs the model's code: pass the unconverted model,"
            " with any weights, as in load(path, model)."
        )
    module = models.as_module(_measured_callable(path, opening))[0].to(opening.device)
    with suppress(NotImplementedError):  # an exported module refuses
        module.eval()
    with torch.no_grad():
        for edit in opening.options["edits"]:
            module = _EDITS[edit["edit"]].load()(module, **{name: edit[name] for name in edit if name != "edit"})
        stored = safetensors.torch.load_file(path)
        attributes = {key: stored.pop(key) for key in opening.options.get("attributes", ())}
        _fill(_parts(module), stored, path, in_rows=opening.options.get("int4_in_rows", False))
        plain_tensors.fill(_original(module), attributes, opening.device)
    return module


def _measured_callable(path: Path, opening: Opening) -> Any:
    """If a method was measured, the object that has it stands for it."""
    model, name = opening.model, opening.options.get("method")
    if not name or inspect.ismethod(models.unwrapped(model)):
        return model
    if not callable(getattr(model, name, None)):
        raise UsageError(f"the model is not the one in {path}: it has no method {name}.")
    return getattr(model, name)


class _Part(NamedTuple):
    tensor: torch.Tensor
    is_packed: bool = False

    def stored(self) -> torch.Tensor:
        return packed_int4.in_rows(self.tensor) if self.is_packed else self.tensor


def _fill(own: dict[str, _Part], stored: dict[str, torch.Tensor], path: Path, *, in_rows: bool) -> None:
    def kind(tensor: torch.Tensor | None) -> str:
        return "missing" if tensor is None else f"{list(tensor.shape)} {tensor.dtype}"

    for name in [*own, *stored]:
        if (given := kind(own[name].tensor if name in own else None)) != (saved := kind(stored.get(name))):
            raise UsageError(f"the model is not the one in {path}: {name} is {given}, and {saved} in the file.")
    for name, (tensor, is_packed) in own.items():
        tensor.copy_(packed_int4.for_this_processor(stored[name]) if is_packed and in_rows else stored[name])


def _original(module: nn.Module) -> nn.Module:
    while isinstance(module, Autocast):
        module = module.model
    return module


def _parts(module: nn.Module) -> dict[str, _Part]:
    """Every plain tensor of the weights, by the original's names. A quantised weight has several."""
    held = (*_original(module).named_parameters(), *_original(module).named_buffers())
    return {name: part for owner, tensor in held for name, part in _plain(owner, tensor)}


def _plain(name: str, tensor: Any, *, is_packed: bool = False) -> Iterator[tuple[str, _Part]]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield name, _Part(tensor, is_packed)
        return
    for inner in tensor.__tensor_flatten__()[0]:
        yield from _plain(f"{name}.{inner}", getattr(tensor, inner), is_packed=packed_int4.is_packed(tensor, inner))
