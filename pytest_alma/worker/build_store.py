"""Where steps keep the files that they build."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ..checking.capture.record import Record
from ..errors import ConversionError


@dataclass(frozen=True)
class BuildStore:
    """The job's later workers reuse what is in `folder`, and later runs what is in `cache_root`."""

    folder: Path
    cache_root: Path

    def below(self, name: str) -> BuildStore:
        """That of another build of the same job."""
        return replace(self, folder=self.folder / name)

    @property
    def record(self) -> Record:
        """Where a step that captures a graph leaves what that took for granted."""
        return Record(self.folder)

    def artifact(self, name: str, build: Callable[[Path], object]) -> Path:
        """A file that `build(path)` writes once per job and shape, with any side files in its folder."""
        if Path(name).name != name or name in ("", ".."):
            raise ConversionError(f"an artifact's name is a file name, such as model.onnx, and {name!r} is not one")
        folder = self.folder / name
        if not folder.exists():
            draft = folder.with_name(f"draft-{name}")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            build(draft / name)
            if not (draft / name).exists():
                raise ConversionError(f"the function that builds the artifact {name} wrote nothing to its path")
            draft.rename(folder)
        return folder / name

    def cache(self, name: str) -> Path:
        """A folder that outlives the run and is shared between processes; empty under `cold_cache`."""
        (self.cache_root / name).mkdir(parents=True, exist_ok=True)
        return self.cache_root / name
