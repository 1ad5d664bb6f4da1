"""Find the limits that a change has loosened for itself."""

from __future__ import annotations

from ...results.gated import GATED
from ...settings import Settings


def loosened(before: Settings, after: Settings) -> tuple[str, ...]:
    found = []
    if after.max_regression > before.max_regression:
        found.append(f"max_regression {before.max_regression:g} -> {after.max_regression:g}")
    for name in GATED:
        old, new = ((settings.gate_on or {}).get(name) for settings in (before, after))
        if GATED[name].phase and (old, new) != (None, None):
            old, new = before.max_regression if old is None else old, after.max_regression if new is None else new
        if old is not None and (new is None or new > old):
            found.append(f"gate_on {name} {old:g} -> {'none' if new is None else format(new, 'g')}")
    return tuple(found)
