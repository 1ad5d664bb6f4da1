"""Batches from a file of saved tensors, or made up for a model of which nothing else is known."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import UsageError, one_line
from ..jobs import trees

SUFFIXES = (".pt", ".pth", ".safetensors", ".npy", ".npz")
_FORMS = "Save a list of batches, or one tensor or a dictionary of tensors with a row for each sample."
_SIZES = {nn.Conv1d: (256,), nn.Conv2d: (224, 224), nn.Conv3d: (16, 64, 64)}


def read(path: Path, batch_size: int) -> list[Any]:
    """A list holds batches, which stay as they are. Anything else holds rows, which are cut into batches."""
    stored = _stored(path)
    if isinstance(stored, list):
        if not all(map(trees.tensors, stored)):
            raise UsageError(f"{path} holds a batch without any tensor. {_FORMS}")
        return stored
    sizes = {len(tensor) if tensor.ndim else 0 for tensor in trees.tensors(stored)}
    if len(sizes) != 1 or 0 in sizes:
        raise UsageError(f"the tensors in {path} do not all have the same number of rows. {_FORMS}")
    if isinstance(stored, Mapping) and len(stored) == 1 and path.suffix.lower() in (".safetensors", ".npz"):
        (stored,) = stored.values()  # these formats need a name, which need not be the argument's
    starts = range(0, max(sizes.pop() - batch_size, 0) + 1, batch_size)
    return [trees.map_tensors(lambda rows, at=at: rows[at : at + batch_size].clone(), stored) for at in starts]  # type: ignore[misc]


def guessed(model: Any, batch_size: int) -> torch.Tensor:
    """An input that suits the model's first layer."""
    generator = torch.Generator().manual_seed(0)
    layers = (*_SIZES, nn.Linear, nn.Embedding)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    first: Any = next((module for module in modules if isinstance(module, layers)), None)
    if first is None:
        raise UsageError("the model's input is unknown. Pass --data, or let its function return (model, example).")
    if isinstance(first, nn.Embedding):
        return torch.randint(first.num_embeddings, (batch_size, 32), generator=generator)
    sizes = next((sizes for kind, sizes in _SIZES.items() if isinstance(first, kind)), ())
    width = first.in_channels if sizes else first.in_features
    return torch.randn(batch_size, width, *sizes, generator=generator).to(first.weight.dtype)


def _stored(path: Path) -> Any:
    """No format may run code as it is read."""
    from safetensors.torch import load_file

    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        if path.suffix.lower() not in (".npy", ".npz"):
            return torch.load(path, map_location="cpu", weights_only=True)
        arrays = np.load(path)
        return _tensor(arrays) if isinstance(arrays, np.ndarray) else {name: _tensor(arrays[name]) for name in arrays}
    except Exception as error:
        cause = "it holds other objects than tensors" if "weights_only" in str(error) else one_line(error)
        raise UsageError(f"{path} cannot be read: {cause.removesuffix('.')}. {_FORMS}") from None


def _tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """NumPy's default is float64, and that of a model is float32."""
    return torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
