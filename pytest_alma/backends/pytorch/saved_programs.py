"""An exported graph as a .pt2 archive, which takes its inputs as keywords and returns a dictionary."""

from __future__ import annotations

import io
import json
import pickle
import threading
import zipfile
from pathlib import Path

import torch
import torch.ao.quantization.fx._decomposed  # registers the operators of simulated int8
from torch import fx
from torch.export.pt2_archive._package import load_pt2

from ...errors import UsageError
from ...saved.forms import Names, NoFile, Opening, SavedForm
from ...worker.context import Context
from ..shared import export
from ..shared.graphs import Runner

# torch keeps the state of its reader in a global variable.
_READING = threading.Lock()


def form_of(module: fx.GraphModule, context: Context) -> SavedForm:
    def write(path: Path, names: Names) -> None:
        program = export.named_program(module, context, names)
        # The archive keeps its example, and the user's data must not travel with it.
        program.example_inputs = (), {name: torch.zeros_like(x) for name, x in program.example_inputs[1].items()}
        torch.export.save(program, path)
        if _pickled_part(path):
            raise NoFile("torch.export would store some of its weights as pickles")

    return SavedForm("export", write)


def open_file(path: Path, opening: Opening) -> Runner:
    assert opening.names is not None
    if part := _pickled_part(path):
        raise UsageError(f"{path} holds pickled objects or code ({part}), which --alma-save never writes.")
    with _READING:
        # torch.export.load would also try an older format, which is all pickles.
        module, names = load_pt2(str(path)).exported_programs["model"].module(), opening.names.inputs
    module.requires_grad_(False)
    return lambda *tensors: list(module(**dict(zip(names, tensors, strict=True))).values())


def _pickled_part(path: Path) -> str | None:
    """torch unpickles whatever an archive's own index marks so, and any tensor file that its safe loader refuses."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.lower()
            if name.endswith("_config.json"):
                entries = json.loads(archive.read(member))["config"].values()
                is_safe = all(
                    not e["use_pickle"] and e["path_name"].startswith(("weight_", "tensor_")) for e in entries
                )
            elif name.endswith(".pt") and member.file_size:
                is_safe = _holds_only_tensors(archive.read(member))
            else:
                is_safe = "/aotinductor/" not in name
            if not is_safe:
                return member.filename
    return None


def _holds_only_tensors(stored: bytes) -> bool:
    try:
        torch.load(io.BytesIO(stored), weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
