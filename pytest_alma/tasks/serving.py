"""Make the winner's folder ready to serve, and write the lines that run it."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from ..errors import UsageError
from ..saved import loading, manifest, originals
from ..saved.snippets import literal
from ..system import atomic
from . import media
from .preparing import Prepared


def require_free(folder: Path) -> None:
    """Only a saved model may be replaced."""
    atomic.ensure_writable_folder(folder)
    atomic.ensure_writable_folder(folder.absolute().parent)
    if folder.is_dir() and any(folder.iterdir()):
        try:
            manifest.read(folder)
        except UsageError:
            raise UsageError(f"{folder} holds other files than a saved model. Give --save a new folder.") from None
    if os.path.ismount(folder.resolve()):
        raise UsageError(f"{folder} is a mount point, so it cannot appear whole. Give --save a folder inside it.")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise UsageError(f"this command runs inside {folder}, which would be replaced. Give --save a new folder.")


def complete(folder: Path, prepared: Prepared, measured: dict[str, Any]) -> None:
    """Add the processor, and the original if the model's files need it. The manifest covers them as it does those."""
    source, saved = prepared.source, manifest.read(folder)
    with tempfile.TemporaryDirectory() as scratch:
        for companion in (source.config, source.processor):
            if hasattr(companion, "save_pretrained"):
                companion.save_pretrained(scratch)
        for name in os.listdir(scratch):
            if not (folder / name).exists():  # an engine has files of its own with such names
                shutil.move(Path(scratch, name), folder / name)
    if source.is_stock and loading.needs_the_original(folder):
        originals.write(folder, source.model)
    completed = msgspec.structs.replace(saved, files=manifest.checksums(folder), measured=saved.measured | measured)
    manifest.write(folder, manifest.sealed(completed))


def shapes(folder: Path) -> str:
    """Without a processor, only the data shows which sizes vary, so the user has to know."""
    return " or ".join(build.shapes for build in manifest.read(folder).builds if build.arguments)


def lines(shown: Path, folder: Path, prepared: Prepared) -> list[str]:
    """`shown` is the folder as the user named it."""
    source, quoted = prepared.source, literal(shown.as_posix())
    needs_original = loading.needs_the_original(folder)
    if not hasattr(source.processor, "save_pretrained") or isinstance(prepared.medium, media.Tensors):
        named = ", ".join(f"{name}={name}" for name in manifest.read(folder).builds[0].arguments or ())
        imports, calling = "pytest_alma", [f"outputs = model({named or '...'})  # as you call the original"]
    elif prepared.generates:
        imports, calling = "pytest_alma, transformers", _generating(quoted, prepared)
    else:
        reading = prepared.medium.lines(quoted, prepared.samples[0])
        imports, calling = "pytest_alma, transformers", [*reading, *prepared.measure.lines()]
    loaded = (
        f"model = pytest_alma.load({quoted}, original)" if needs_original else f"model = pytest_alma.load({quoted})"
    )
    return [f"import {imports}", *(_original(prepared) if needs_original else ()), loaded, *calling]


def _original(prepared: Prepared) -> list[str]:
    source = prepared.source
    if source.factory is None:
        return [f"original = pytest_alma.prepare({literal(source.name)}, trust_remote_code=True).model"]
    has_companion = source.processor is not None or source.example is not None
    made = f"runpy.run_path({literal(str(source.factory.file))})[{literal(source.factory.function)}]()"
    return ["import runpy", f"original = {made}{'[0]' * has_companion}"]


def _generating(folder: str, prepared: Prepared) -> list[str]:
    encoding = ['inputs = tokenizer("The old bridge was", return_tensors="pt")']
    if getattr(prepared.tokenizer, "chat_template", None):
        encoding = [
            'chat = [{"role": "user", "content": "What is a ferry?"}]',
            'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")',
        ]
    start = "" if prepared.source.config.is_encoder_decoder else ', inputs["input_ids"].shape[1]:'
    return [
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({folder})",
        *encoding,
        "tokens = model.generate(**inputs, max_new_tokens=64)",
        f"text = tokenizer.decode(tokens[0{start}], skip_special_tokens=True)",
    ]
