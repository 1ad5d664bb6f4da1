"""Cast or quantised weights as safetensors. To run them, the user's own model is edited as it was, and filled."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from ...conversions.step import Backend
from ...errors import UsageError
from ...jobs import trees
from ...saved.forms import Names, Opening, SavedForm
from ...scenarios.generation.generating import Generating
from ...worker import models
from ...worker.context import Context
from .casts import Autocast

# Each takes a model and the rest of what a step gave to `context.record_edit`, and returns the model.
_EDITS = {
    "cast": Backend("pytorch.casts", "cast_weights"),
    "autocast": Backend("pytorch.casts", "under_autocast"),
    "channels_last": Backend("pytorch.casts", "reorder_weights"),
    "torchao": Backend("torchao.quantizer", "quantize_layers"),
    "quanto": Backend("quanto.quantizer", "quantize_layers"),
}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def form_of(model: Any, context: Context) -> SavedForm:
    module, _ = models.as_module(model)
    original = _original(module)
    if context.brief(Generating):  # its containers hold the caches of earlier prompts
        held = _attribute_tensors(original, nested=False)
    else:
        held = _lasting(original, lambda: context.calls[0].on(model))
    attributes = _by_key(original, held)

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
    models.set_mode(module, training=False)
    with torch.no_grad():
        for edit in opening.options["edits"]:
            module = _EDITS[edit["edit"]].load()(module, **{name: edit[name] for name in edit if name != "edit"})
        stored = safetensors.torch.load_file(path)
        attributes = {key: stored.pop(key) for key in opening.options.get("attributes", ())}
        _fill(_parts(module), stored, path, in_rows=opening.options.get("int4_in_rows", False))
        _fill_attributes(_original(module), attributes, opening.device)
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
        return int4_in_rows(self.tensor) if self.is_packed else self.tensor


def _fill(own: dict[str, _Part], stored: dict[str, torch.Tensor], path: Path, *, in_rows: bool) -> None:
    def kind(tensor: torch.Tensor | None) -> str:
        return "missing" if tensor is None else f"{list(tensor.shape)} {tensor.dtype}"

    for name in [*own, *stored]:
        if (given := kind(own[name].tensor if name in own else None)) != (saved := kind(stored.get(name))):
            raise UsageError(f"the model is not the one in {path}: {name} is {given}, and {saved} in the file.")
    for name, (tensor, is_packed) in own.items():
        tensor.copy_(int4_for_this_processor(stored[name]) if is_packed and in_rows else stored[name])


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
        yield from _plain(f"{name}.{inner}", getattr(tensor, inner), is_packed=_is_packed_int4(tensor, inner))


def _is_packed_int4(owner: torch.Tensor, part: str) -> bool:
    """Whether this inner tensor of torchao's or quanto's weight is in the processor's order."""
    known = (("Int4OpaqueTensor", "qdata"), ("TinyGemmPackedTensor", "_data"))
    return owner.device.type == "cpu" and (type(owner).__name__, part) in known


def int4_in_rows(packed: torch.Tensor) -> torch.Tensor:
    """torch orders int4 weights for the processor's vector width. A file holds them row by row, two to a byte."""
    rows, columns = packed.shape[0], 2 * packed.shape[1]
    values = packed.new_empty(rows * columns)
    values[_origins(rows, columns)] = _halves(packed).flatten()
    return (values[::2] | values[1::2] << 4).reshape(packed.shape)


def int4_for_this_processor(stored: torch.Tensor) -> torch.Tensor:
    return _packed(_halves(stored))


@lru_cache(maxsize=1)
def _origins(rows: int, columns: int) -> torch.Tensor:
    """Where each packed value came from. torch cannot unpack, so it packs the positions, a hex digit at a time."""
    positions = torch.arange(rows * columns).reshape(rows, columns)
    origins = torch.zeros_like(positions)
    for shift in range(0, math.ceil(math.log2(rows * columns)), 4):
        origins |= _halves(_packed(positions >> shift & 15)).long() << shift
    return origins.flatten()


def _packed(values: torch.Tensor) -> torch.Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(values.int(), 1)


def _halves(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def _attribute_tensors(model: nn.Module, *, nested: bool = True) -> dict[str, list[torch.Tensor]]:
    """The tensors in ordinary attributes, which a state_dict leaves out, by the attribute's dotted name.

    `nested` looks into containers, and into modules that were not registered.
    """
    registered = set(model.modules())
    weights = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def within(value: Any) -> Iterator[torch.Tensor]:
        for _, leaf in trees.leaves(value) if nested else [("", value)]:
            if nested and isinstance(leaf, nn.Module) and leaf not in registered:
                yield from (*leaf.parameters(), *leaf.buffers())
            elif type(leaf) in (torch.Tensor, nn.Parameter) and id(leaf) not in weights and not leaf.is_meta:
                yield leaf

    found = {
        f"{path}.{name}".removeprefix("."): [one for one in within(value) if one.layout is torch.strided]
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
    }
    return {name: tensors for name, tensors in found.items() if tensors}


def _lasting(model: nn.Module, call: Callable[[], object]) -> dict[str, list[torch.Tensor]]:
    """Without those that a call replaces, such as the last attention weights, which come from the user's data."""
    if before := _attribute_tensors(model):
        call()
    after = _attribute_tensors(model) if before else {}
    return {name: held for name, held in after.items() if list(map(id, held)) == list(map(id, before.get(name, ())))}


def _by_key(model: nn.Module, held: Mapping[str, Sequence[torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Those in a container go by their position, since its keys may be the user's data."""
    direct = _attribute_tensors(model, nested=False)
    return {
        name if name in direct else f"{name}#{position}/{len(tensors)}": tensor
        for name, tensors in held.items()
        for position, tensor in enumerate(tensors)
    }


def _fill_attributes(model: nn.Module, stored: Mapping[str, torch.Tensor], device: torch.device) -> None:
    """A container with another number of tensors is a cache, and stays as it is."""
    own, modules = _by_key(model, _attribute_tensors(model)), dict(model.named_modules())
    for key, tensor in stored.items():
        path, _, name = key.rpartition(".")
        if key in own:
            own[key].data = tensor.to(own[key].device, copy=True)
        elif "#" not in name and path in modules:  # the model makes it in its first call
            setattr(modules[path], name, tensor.to(device, copy=True))
