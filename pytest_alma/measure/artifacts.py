"""Give the reported trial's files their figures and their place."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ..errors import UsageError, one_line
from ..results import Result, cautions, results_file
from ..results.cautions import Caution
from ..saved import folders, manifest, snippets
from ..worker.observations import Draft

_FIGURES = (
    *("throughput", "speedup", "latency", "batch_size", "callers", "peak_memory", "peak_device_memory"),
    *("output_error", "metric", "reference_metric", "precision", "notes", "warnings", "machine", "source"),
    "request_rate",
)


@dataclass(frozen=True)
class Destination:
    """`shown` is the folder as the user named it, which is how code in reports names it."""

    root: Path
    shown: Path

    @classmethod
    def of(cls, given: str, start: Path) -> Destination:
        if not given.strip():
            raise UsageError("the path is empty. Name a folder.")
        shown = Path(given).expanduser()
        folders.ensure_writable(start / shown)
        folders.sweep(start / shown)
        return cls(start / shown, shown)

    def keep(self, draft: Draft, result: Result) -> Result:
        if draft.folder is None:
            self.withdraw(result)
            return replace(result, **cautions.as_fields([*result.cautions, Caution(cautions.NOT_SAVED, draft.reason)]))
        completed = msgspec.structs.replace(
            manifest.read(draft.folder), nodeid=result.nodeid, versions=result.versions, measured=_figures(result)
        )
        try:
            manifest.write(draft.folder, completed)
            folder = folders.publish(draft.folder, self.root, result.nodeid)
        except OSError as error:
            raise UsageError(f"the model could not be saved in {self.root}: {one_line(error)}") from None
        shown = self.shown / folder.name
        said = cautions.as_fields([*result.cautions, Caution(cautions.SAVED, _description(shown, completed))])
        return replace(result, artifact=str(folder), snippet=snippets.snippet(shown, completed), **said)

    def withdraw(self, result: Result) -> Result:
        """For an item that did not pass: no folder of its own, from this run or an earlier one, may look current."""
        folders.withdraw(self.root, result.nodeid)
        said = cautions.as_fields(one for one in result.cautions if one.kind != cautions.SAVED)
        return replace(result, artifact=None, snippet=None, **said)


def _description(folder: Path, saved: manifest.Manifest) -> str:
    """A file takes only the sizes that it was built for, which its user has to know before a request fails."""
    if saved.builds[0].arguments is None:
        return f"saved in {folder}"
    several = ", in a file each" if len(saved.builds) > 1 else ""
    return f"saved in {folder}, for {' and for '.join(build.shapes for build in saved.builds)}{several}"


def _figures(result: Result) -> dict[str, object]:
    fields = json.loads(results_file.encode(result))
    if fields["latency"]:
        del fields["latency"]["quantiles"]
    if fields["machine"]:
        del fields["machine"]["host"]  # the folder is made to be handed on
    return {name: fields[name] for name in _FIGURES if fields.get(name) not in (None, [])}
