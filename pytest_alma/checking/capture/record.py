"""What capturing a graph took for granted. It lies beside the build, since later workers reuse that unconverted."""

from __future__ import annotations

from pathlib import Path

import msgspec

from ...errors import ConversionError
from ...saved import domain
from ...saved.domain import Condition
from ...system import atomic


class Assumptions(msgspec.Struct, frozen=True):
    """`sizes` are torch.export's, and `decisions` those that a traced graph checks for itself."""

    is_exported: bool = False
    is_traced: bool = False
    sizes: tuple[Condition, ...] = ()
    decisions: tuple[Condition, ...] = ()


class Record:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "assumptions.json"

    def read(self) -> Assumptions:
        return msgspec.json.decode(self._file.read_bytes(), type=Assumptions) if self._file.exists() else Assumptions()

    def add_export(self, sizes: list[Condition]) -> None:
        """A chain may export several times, and only the first export sees the model's own lines."""
        known = self.read()
        new = (one for one in sizes if one.test not in {old.test for old in known.sizes})
        self._write(msgspec.structs.replace(known, is_exported=True, sizes=(*known.sizes, *new)))

    def add_trace(self, decisions: list[Condition]) -> None:
        self._write(msgspec.structs.replace(self.read(), is_traced=True, decisions=tuple(decisions)))

    def refusal(self, error: Exception) -> ConversionError | None:
        """For an error of the graph, if it refused the call."""
        broken = domain.broken_decision(error, self.read().decisions)
        if broken is None:
            return None
        return ConversionError(
            f"{broken.line}: tracing baked in a value of its example batch, for which {broken.test}, and another batch"
            " differs there. Use torch.where there, or a COMPILE_ conversion"
        )

    def _write(self, assumptions: Assumptions) -> None:
        atomic.write_text(self._file, msgspec.json.encode(assumptions).decode())
