"""Cast or quantised weights as safetensors. To run them, the user's own model is edited as it was, and filled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ...conversions.step import Backend
from ...errors import UsageError
from ...saved.forms import Names, Opening, SavedForm
from ...worker import models
from ...worker.context import Context
from .precision import Autocast

# Each takes a model and the rest of what a step gave to `context.record_edit`, and returns the model.
_EDITS = {
    "cast": Backend("pytorch.precision", "cast_weights"),
    "autocast": Backend("pytorch.precision", "under_autocast"),
    "channels_last": Backend("pytorch.layout", "reorder_weights"),
    "torchao": Backend("torchao.quantizing", "quantize_layers"),
    "quanto": Backend("quanto.quantizing", "quantize_layers"),
}


def form_of(model: Any, context: Context) -> SavedForm:
    module, _ = models.as_module(model)

    def write(path: Path, _: Names) -> None:
        dense = {name: part.detach().to("cpu", copy=True).contiguous() for name, part in _parts(module).items()}
        safetensors.torch.save_file(dense, path)
        path.chmod(path.parent.stat().st_mode & 0o666)  # the library leaves it to its owner alone

    return SavedForm("safetensors", write, {"edits": context.edits, "is_module": module is model}, flat=False)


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
    module = models.as_module(opening.model)[0].to(opening.device)
    with suppress(NotImplementedError):  # an exported module refuses
        module.eval()
    with torch.no_grad():
        for edit in opening.options["edits"]:
            module = _EDITS[edit["edit"]].load()(module, **{name: edit[name] for name in edit if name != "edit"})
        _fill(_parts(module), safetensors.torch.load_file(path), path)
    return module


def _fill(own: dict[str, torch.Tensor], stored: dict[str, torch.Tensor], path: Path) -> None:
    def kind(tensor: torch.Tensor | None) -> str:
        return "missing" if tensor is None else f"{list(tensor.shape)} {tensor.dtype}"

    for name in own | stored:
        if (given := kind(own.get(name))) != (saved := kind(stored.get(name))):
            raise UsageError(f"the model is not the one in {path}: {name} is {given}, and {saved} in the file.")
    for name, tensor in own.items():
        tensor.copy_(stored[name])


def _parts(module: nn.Module) -> dict[str, torch.Tensor]:
    """Every plain tensor of the model. A quantised weight has several."""
    while isinstance(module, Autocast):  # so that the names are the original's
        module = module.model
    held = (*module.named_parameters(), *module.named_buffers())
    return {name: part for owner, tensor in held for name, part in _plain(owner, tensor)}


def _plain(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield name, tensor
        return
    for inner in tensor.__tensor_flatten__()[0]:
        yield from _plain(f"{name}.{inner}", getattr(tensor, inner))
