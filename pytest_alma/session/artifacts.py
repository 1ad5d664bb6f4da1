"""Give the reported trial's files their figures, hold them while the test goes on, and put them in their place."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from ..errors import SavingError, UsageError, one_line
from ..results import Result, cautions, results_file, units
from ..saved import folders, manifest, snippets
from ..search import fitness
from ..system import atomic
from ..worker.observations import ModelFiles
from .outcome import noting, with_file, without_file

_FIGURES = (
    *("throughput", "speedup", "latency", "batch_size", "callers", "peak_memory", "peak_device_memory"),
    *("output_error", "metric", "reference_metric", "precision", "notes", "warnings", "machine", "source"),
    "request_rate",
)


@dataclass(frozen=True)
class Destination:
    """`shown` is the folder as the user named it, which is how code in reports names it.

    `nodeids` are those of all items that were collected, whose folders' names may collide.
    """

    root: Path
    shown: Path
    nodeids: set[str] = field(default_factory=set)
    _staged: dict[Path, manifest.Manifest] = field(default_factory=dict)

    @classmethod
    def of(cls, given: str, start: Path) -> Destination:
        if not given.strip():
            raise UsageError("the path is empty. Name a folder.")
        shown = Path(given).expanduser()
        atomic.ensure_writable_folder(start / shown)
        folders.sweep(start / shown)
        return cls(start / shown, shown)

    def stage(self, draft: ModelFiles, result: Result) -> Result:
        """Put a model that could be recommended into a hidden folder, where its test can load it."""
        if draft.folder is None:
            return noting(result, cautions.NOT_SAVED, draft.reason)
        if found := fitness.objection_to_file(result):
            remedy = f"; to save it, set {found.remedy}" if found.remedy else ""
            return noting(result, cautions.NOT_SAVED, f"not saved: {found.reason}{remedy}")
        if result.throughput is None and (earlier := self._timed_folder(result)):
            why = f"--alma-check-only skips the rest of the test, which the model in {earlier} has passed"
            return noting(result, cautions.NOT_SAVED, f"not saved: {why}; to replace it, run without that flag")
        completed = msgspec.structs.replace(
            manifest.read(draft.folder), nodeid=result.nodeid, versions=result.versions, measured=_figures(result)
        )
        try:
            manifest.write(draft.folder, completed)
            folder = folders.scratch(self.root) / folders.name_of(result.nodeid)
            self._staged[folder] = completed
            shutil.move(draft.folder, folder)
        except OSError as error:
            raise self._failure(error) from None
        return self._naming(folder, completed, result)

    def publish(self, result: Result) -> Result:
        """Once the item has passed, put its staged model in place of any earlier one."""
        if result.artifact is None:
            return self.discard(result)
        staged = Path(result.artifact)
        if not all((staged / name).is_file() for name in (manifest.FILE, *self._staged[staged].files)):
            return self.discard(result, "its test moved or removed the files")
        try:
            folder = folders.publish(staged, self.root, result.nodeid, self.nodeids)
        except OSError as error:
            raise self._failure(error) from None
        with suppress(OSError):  # Windows may not allow links
            # A later test may use the path that this one was given.
            staged.symlink_to(folder.absolute(), target_is_directory=True)
        return self._naming(folder, self._staged[staged], result)

    def discard(self, result: Result, why: str = "the item did not pass") -> Result:
        """Drop any staged model. An earlier run's folder stays, and the result names it."""
        if result.artifact:
            shutil.rmtree(Path(result.artifact).parent, ignore_errors=True)
            result = noting(without_file(result), cautions.NOT_SAVED, f"not saved: {why}")
        if result.status != "skipped" and (earlier := folders.own_folder(self.root, result.nodeid)):
            result = noting(result, cautions.NOTE, f"{self.shown / earlier.name} is left from an earlier run")
        return result

    def close(self) -> None:
        for staged in self._staged:
            shutil.rmtree(staged.parent, ignore_errors=True)
        folders.sweep(self.root)

    def _timed_folder(self, result: Result) -> Path | None:
        folder = folders.own_folder(self.root, result.nodeid)
        return self.shown / folder.name if folder and "throughput" in manifest.read(folder).measured else None

    def _naming(self, folder: Path, saved: manifest.Manifest, result: Result) -> Result:
        shown = self.shown / folder.relative_to(self.root)
        doubt = "" if fitness.metric_is_of_file(result) else "; the metric ran on other builds, and is not this file's"
        return with_file(result, str(folder), snippets.snippet(shown, saved), _description(shown, saved) + doubt)

    def _failure(self, error: OSError) -> SavingError:
        return SavingError(f"the model could not be saved in {self.root}: {one_line(error)}")


def _description(folder: Path, saved: manifest.Manifest) -> str:
    """A file takes only the sizes that it was built for, which its user has to know before a request fails."""
    if saved.format == manifest.OF_PARTS:
        parts = [build.options for build in saved.builds]
        takes = [f"{one['name']} for {one['takes']}" if one["takes"] else one["name"] for one in parts]
        return f"saved in {folder}, with {units.listed(takes)}"
    if saved.builds[0].arguments is None:
        return f"saved in {folder}"
    several = ", in a file each" if len(saved.builds) > 1 else ""
    domains = (f"{build.shapes}{build.domain or ''}" for build in saved.builds)
    return f"saved in {folder}, for {' and for '.join(domains)}{several}"


def _figures(result: Result) -> dict[str, object]:
    if not fitness.metric_is_of_file(result):
        result = replace(result, metric=None, reference_metric=None)
    fields = json.loads(results_file.encode(result))
    if fields["latency"]:
        del fields["latency"]["quantiles"]
    if fields["machine"]:
        del fields["machine"]["host"]  # the folder is made to be handed on
    return {name: fields[name] for name in _FIGURES if fields.get(name) not in (None, [])}
