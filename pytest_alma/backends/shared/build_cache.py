"""Files built from models, kept between runs under a key of everything that shapes them."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from hashlib import sha256
from pathlib import Path, PurePath
from zlib import crc32

import torch
from torch import fx, nn

from ...jobs import trees
from ...system import atomic
from ...worker.context import Context

# Most builds hold a model's weights, so each change of those adds one.
_KEPT_BYTES = 2 * 2**30
# Language models are larger, and should not push the other builds out, so they have a folder of their own.
_KEPT_ENGINE_BYTES = 8 * 2**30
_INDEX = "index"
# A graph names any other operator without showing its code, which a build may inline and the user may change.
_FOREIGN_OPERATOR = re.compile(
    r"torch\.ops\.(?!(aten|prims|quantized_decomposed)\."
    r"|higher_order\.(cond|while_loop|wrap_with_autocast|wrap_with_set_grad_enabled)\b)"
)
_PLAIN = (str, bytes, int, float, type(None), Enum, PurePath, torch.dtype, torch.device)


def reuse_or_build(
    context: Context, key: str | None, path: Path, build: Callable[[], object], *, for_engine: bool = False
) -> None:
    """Fill the folder of `path`, from an earlier run if one had this key. A build without a key is not kept."""
    if key is None or context.inputs.own_steps:
        build()
        return
    cache, room = ("engines", _KEPT_ENGINE_BYTES) if for_engine else ("graphs", _KEPT_BYTES)
    entry = context.store.cache(cache) / key
    if _fetch(entry, path.parent):
        return
    build()
    with suppress(OSError):  # a full disk, or another process was first
        _store(path.parent, entry, room)
        _prune(entry.parent, room)


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _fetch(entry: Path, folder: Path) -> bool:
    """Whether the entry was there and whole. If not, nothing is left of it or in the folder."""
    if not entry.exists():
        return False
    with suppress(OSError):
        os.utime(entry)
        for file in entry.iterdir():
            if file.name != _INDEX:
                atomic.link(file, folder / file.name)
        if (entry / _INDEX).read_bytes() == _index_of(folder):
            return True
    for partial in folder.iterdir():
        partial.unlink()
    with suppress(OSError):
        _discard(entry)
    return False


def _store(folder: Path, entry: Path, room: int) -> None:
    if size_of(folder) > room:
        return
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as scratch:
        draft = Path(scratch, "entry")
        draft.mkdir()
        for file in folder.iterdir():
            atomic.link(file, draft / file.name)
        (draft / _INDEX).write_bytes(_index_of(folder))
        draft.rename(entry)


def _index_of(folder: Path) -> bytes:
    return repr([(file.name, _checksum(file)) for file in sorted(folder.iterdir())]).encode()


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = crc32(block, checksum)
    return checksum


def _discard(entry: Path) -> None:
    """Renamed first, so that its name is free at once for a whole entry."""
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as doomed:
        entry.rename(Path(doomed, "entry"))


def _prune(cache: Path, room: int) -> None:
    total = 0
    for entry in sorted(cache.glob("[!.]*"), key=lambda entry: entry.stat().st_mtime, reverse=True):
        total += size_of(entry)
        if total > room:
            _discard(entry)


def key_of(program: torch.export.ExportedProgram, *ingredients: object) -> str | None:
    """None if the build depends on something that a key cannot follow, such as the user's own code."""
    weights = {**program.state_dict, **program.constants}
    if not all(map(_is_dense, weights.values())) or calls_foreign_code(program.graph_module):
        return None
    # Compilers tune even a dynamic graph to its example's sizes.
    described: list[object] = [program.range_constraints, [one.shape for one in trees.tensors(program.example_inputs)]]
    for module in _graphs_in(program.graph_module):
        inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        described += module.code, inputs, [value.stride() for value in inputs if isinstance(value, torch.Tensor)]
    return key_of_weights(weights, torch.__version__, repr(described), ingredients)


def key_of_weights(weights: Mapping[str, torch.Tensor], *ingredients: object) -> str | None:
    """For a build that reads nothing of a model but its weights and the ingredients."""
    if not _is_plain(ingredients):
        return None
    digest = sha256(repr(ingredients).encode())
    for name, tensor in weights.items():
        digest.update(repr((name, tensor.shape, tensor.dtype)).encode())
        digest.update(_bytes_of(tensor).numpy().data)
    return digest.hexdigest()


def calls_foreign_code(module: fx.GraphModule) -> bool:
    return any(_FOREIGN_OPERATOR.search(graph.code) for graph in _graphs_in(module))


def _graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # `contiguous` would leave odd strides on a short tensor, and a conjugate unresolved.
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8)


def _is_plain(value: object) -> bool:
    """Whether `repr` tells all there is to know of it."""
    if isinstance(value, Mapping):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


def _is_dense(value: torch.Tensor) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized
