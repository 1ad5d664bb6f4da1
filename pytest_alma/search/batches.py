"""Divide an item's batches, so that `AUTO` checks its winner on some that neither calibrated nor chose it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..jobs import fingerprints, sampling
from ..jobs.calls import Call
from ..jobs.data import Data, Drawn
from ..results.units import counted
from ..scenarios.generation.prompts import PromptData

# For each use: calibrating, choosing, and the last check.
LEAST = 2
CALIBRATING = 16
# Enough to rank engines, of which each is timed beside an eager model that takes seconds for a prompt.
_SCREENING_TOKENS = 32


@dataclass(frozen=True)
class Division:
    """With a `shortage`, nothing is held out. Confirming takes `ratio` times the calls' time of screening.

    A graph is built for its timed batches, so both sets are the same there, and screening `holds_back` every second
    one from its check. An engine takes any prompt, so each set has its own.
    """

    screening: Data
    confirming: Data
    shortage: str | None = None
    holds_back: bool = False
    ratio: float = 1.0
    screened_tokens: int = 0


def first_only(data: Data) -> Data:
    return replace(data, timing=_at(data.timing, sampling.spread(data.timing.sizes, 3)[1:2] or [0]), calibration=None)


def are_alike(data: Data) -> bool:
    """Whether all batches have the same shapes."""
    every = [*data.timing.batches, *(data.calibration.batches if data.calibration else ())]
    return len({Call((batch,), {}).signature() for batch in every}) == 1


def divided(data: Data, max_batches: int, affordable: int, *, has_metric: bool = False) -> Division:
    """At most `max_batches` are timed, and fewer if not so many are `affordable`. A metric needs none held back."""
    drawn = _distinct(data.timing)
    if isinstance(data, PromptData):
        return _of_prompts(data, drawn, min(max_batches, max(LEAST, affordable)))
    most, count = min(max_batches, max(1 if has_metric else 2 * LEAST, affordable)), len(drawn.batches)
    needed = (2 if data.calibration else 3) * LEAST
    if count < needed or data.calibration:
        used = replace(data, timing=_split(drawn, most)[0])
    else:
        used = Data(*_split(drawn, min(most, count - max(LEAST, count // 3))))
    shortage = _shortage(needed, count, "batches") or _seen_in_calibration(used)
    return Division(used, used, shortage, holds_back=True)


def _of_prompts(data: PromptData, drawn: Drawn, most: int) -> Division:
    if data.choosing:
        shortage, choosing, held_out = None, data.choosing, drawn
    else:
        shortage = _shortage(2 * LEAST, len(drawn.batches), "prompts")
        choosing, rest = _split(drawn, LEAST)
        held_out = _split(drawn if shortage else rest, most)[0]
    screening = replace(data, timing=choosing, new_tokens=min(data.new_tokens, _SCREENING_TOKENS))
    tokens = len(choosing.batches) * screening.new_tokens
    ratio = len(held_out.batches) * data.new_tokens / tokens
    return Division(screening, replace(data, timing=held_out), shortage, ratio=ratio, screened_tokens=tokens)


def _shortage(needed: int, count: int, what: str) -> str | None:
    return f"{needed} different {what}, and this has {count}" if count < needed else None


def _seen_in_calibration(data: Data) -> str | None:
    calibrating = set(map(fingerprints.of, data.calibration.batches if data.calibration else ()))
    both = sum(fingerprints.of(batch) in calibrating for batch in data.timing.batches)
    return f"batches that do not calibrate, and calibration holds {counted(both, 'timed one')}" if both else None


def _distinct(drawn: Drawn) -> Drawn:
    """A copy of a batch that was seen is not unseen."""
    positions = {fingerprints.of(batch): position for position, batch in enumerate(drawn.batches)}
    return _at(drawn, sorted(positions.values()))


def _split(drawn: Drawn, count: int) -> tuple[Drawn, Drawn]:
    """Some of all sizes, and the rest."""
    chosen = sampling.spread(drawn.sizes, count)
    return _at(drawn, chosen), _at(drawn, [one for one in range(len(drawn.batches)) if one not in chosen])


def _at(drawn: Drawn, positions: Sequence[int]) -> Drawn:
    return replace(drawn, batches=[drawn.batches[at] for at in positions], sizes=[drawn.sizes[at] for at in positions])
