"""What the gate says about items that are identical to the ref's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...results import Comparison, FigureChange, Result
from ...results.gated import GATED
from ...settings import Settings
from .. import figures


def comparison(blank: Comparison, result: Result, settings: Settings) -> Comparison:
    """Each figure of `gate_on` that the item has is within its limit."""
    found = (_figure(name, limit, result) for name, limit in (settings.gate_on or {}).items())
    return replace(blank, identical=True, figures=tuple(filter(None, found)))


def notices(results: Sequence[Result], reference: str) -> Iterator[str]:
    judged = [result.comparison for result in results if result.comparison]
    if count := sum(one.identical for one in judged):
        which = f"{count} of {len(judged)} items are" if count < len(judged) else "every item is"
        yield (
            f"{which} identical to {reference}, and needed no timing against it."
            " --alma-measure-all times identical items too."
        )


def _figure(name: str, limit: float, result: Result) -> FigureChange | None:
    if name == "outputs":
        return FigureChange(name, "within", limit, change=0.0)
    value = None if name == "conversion_time" and not result.conversion_time else GATED[name].figure.of(result)
    return figures.from_values(name, value, value, limit)
