"""What a saved folder says about itself."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import msgspec

from .. import backends
from ..conversions.step import Backend
from ..errors import UsageError
from .domain import Domain
from .formats import Format

FORMATS: dict[str, Format] = {
    name: one for backend in backends.declarations() for name, one in getattr(backend, "FORMATS", {}).items()
}
FILE = "manifest.json"
# Each build of such a folder is the manifest of a part, and its options say where that goes. It has no opener.
OF_PARTS = "parts"
FORMATS[OF_PARTS] = Format(FILE, Backend("", ""), lambda _: None, ())
VERSION = 2
SAVE_AGAIN = "Copy the folder again, or save it again with --alma-save."
# git may change the line endings of these, which their readers do not mind.
_TEXT_SUFFIXES = (".json", ".xml", ".txt", ".jinja")

Plain = bool | int | float | str | None


class Node(msgspec.Struct, frozen=True, omit_defaults=True):
    """A part of an argument or of the outputs. A tensor's `value` is its name, and a container's its class."""

    kind: Literal["tensor", "value", "float", "dtype", "device", "code", "digest", "tuple", "list", "dict", "object"]
    value: Plain = None
    keys: tuple[Plain, ...] = ()
    children: tuple[Node, ...] = ()


class Parameter(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of the original model's. `kind` is as `inspect` names it."""

    name: str
    kind: Literal["POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"] = (
        "POSITIONAL_OR_KEYWORD"
    )
    default: Node | None = None


class Port(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor that goes in or comes out. A size of None varies. `position` is its place among the file's own.

    An input is changed to `cast`, and to `layout` or `strides`, before the file gets it.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    position: int | None = None
    cast: str | None = None
    layout: Literal["contiguous_format", "channels_last", "channels_last_3d"] = "contiguous_format"
    strides: tuple[int, ...] | None = None


class Build(msgspec.Struct, frozen=True, omit_defaults=True):
    """One file. With `arguments` it takes flat tensors, and without them whatever the original model does.

    `ignored` names the inputs that the file lacks. With `in_float32` it takes and gives float32 for a half type.
    `example` shows the measured call of a file that has no `arguments`.
    A model that generates text has no ports, and its transformers configuration under `generation` in `options`.
    """

    file: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    options: dict[str, Any] = {}
    ignored: tuple[str, ...] = ()
    in_float32: bool = False
    arguments: dict[str, Node] | None = None
    returns: Node | None = None
    example: Node | None = None
    domain: Domain | None = None

    @property
    def shapes(self) -> str:
        return ", ".join(f"{port.name} {shown(port.shape)}" for port in self.inputs)


class Host(msgspec.Struct, frozen=True, omit_defaults=True):
    """What chooses a runtime's kernels. `limits` are the variables that hide instructions from a library."""

    system: str
    cpu: str
    instructions: tuple[str, ...]
    limits: dict[str, str] = {}
    gpu: str | None = None
    compute_capability: str | None = None


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """`files` holds each file's SHA-256, and `checksum` that of the fields here which shape the outputs.

    `instructions` names the processor's architecture and torch's vector instructions. Version 1 has no `host`.
    `attributes` are the original's plain ones.
    """

    pytest_alma_manifest: int = VERSION
    nodeid: str = ""
    conversion: str
    format: str
    device: str
    threads: int
    instructions: tuple[str, str]
    host: Host | None = None
    versions: dict[str, str] = {}
    measured: dict[str, Any] = {}
    checksum: str = ""
    files: dict[str, str]
    builds: tuple[Build, ...]
    parameters: tuple[Parameter, ...]
    attributes: dict[str, Node] = {}

    @property
    def file_format(self) -> Format:
        return FORMATS[self.format]

    @property
    def needs_exact_sums(self) -> bool:
        """Whether its int8 weights were checked only on a processor whose sums of 8-bit products cannot overflow."""
        is_x86 = self.instructions[0].lower() in ("x86_64", "amd64")
        had_vnni = "vnni" in self.host.instructions if self.host else self.instructions[1] == "AVX512"
        return self.measured.get("precision") == "int8" and self.device == "cpu" and (had_vnni or not is_x86)


def shown(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"


def sealed(manifest: Manifest) -> Manifest:
    """The checksum is of values, so it outlasts other line endings and layouts."""
    described = (manifest.format, manifest.device, manifest.files, manifest.builds, manifest.parameters)
    digest = hashlib.sha256(msgspec.json.encode(described, order="sorted"))
    return msgspec.structs.replace(manifest, checksum=digest.hexdigest())


def write(folder: Path, manifest: Manifest) -> None:
    (folder / FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")


def read(folder: Path) -> Manifest:
    path = folder / FILE
    try:
        document = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
        version = document.get("pytest_alma_manifest")
        if version is None:
            raise UsageError(f"{path} was not written by pytest-alma. Pass a folder that --alma-save wrote.")
        if type(version) is int and not 1 <= version <= VERSION:
            raise UsageError(f"{path} has version {version}, and this pytest-alma reads 1 to {VERSION}. Upgrade it.")
        manifest = msgspec.convert(document, Manifest)
    except OSError as error:
        raise UsageError(_why_unreadable(folder, error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}. {SAVE_AGAIN}") from None
    if manifest.format not in FORMATS:
        raise UsageError(f"{path} names the format {manifest.format!r}, which this pytest-alma lacks. Upgrade it.")
    if not manifest.builds or any(build.file not in manifest.files for build in manifest.builds):
        raise UsageError(f"{path} is damaged: it does not list the model's file. {SAVE_AGAIN}")
    if outside := [name for name in manifest.files if Path(name).anchor or ".." in Path(name).parts]:
        raise UsageError(f"{path} is damaged: {outside[0]} is not in its folder. {SAVE_AGAIN}")
    return manifest


def checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / FILE)
    return {str(PurePosixPath(path.relative_to(folder))): checksum_of(path) for path in files}


def require_whole(folder: Path, manifest: Manifest) -> None:
    if sealed(manifest).checksum != manifest.checksum:
        raise UsageError(f"{folder} is damaged: {FILE} has been changed since it was saved. {SAVE_AGAIN}")
    for name, checksum in manifest.files.items():
        try:
            if not is_intact(folder / name, checksum):
                raise UsageError(f"{folder} is damaged: {name} is not the file that was saved. {SAVE_AGAIN}")
        except OSError as error:
            raise UsageError(f"{folder} is damaged: {name} cannot be read: {error.strerror}. {SAVE_AGAIN}") from None


def is_intact(path: Path, checksum: str) -> bool:
    """A text file may have other line endings than it was saved with."""
    if checksum_of(path) == checksum:
        return True
    if path.suffix not in _TEXT_SUFFIXES:
        return False
    unix = path.read_bytes().replace(b"\r\n", b"\n")
    return any(hashlib.sha256(text).hexdigest() == checksum for text in (unix, unix.replace(b"\n", b"\r\n")))


def checksum_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _why_unreadable(folder: Path, error: OSError) -> str:
    if folder.is_file():
        return f"{folder} is a file. Pass the folder that holds {FILE}."
    if not folder.is_dir():
        return f"{folder} does not exist. Pass a folder that --alma-save wrote, as in Result.artifact."
    if inside := sorted(path.parent.name for path in folder.glob(f"[!.]*/{FILE}")):
        return f"{folder} holds a folder for each saved model. Pass one of them, such as {folder / inside[0]}."
    return f"{folder} is no saved model, or is damaged: {FILE} cannot be read: {error.strerror}. {SAVE_AGAIN}"
