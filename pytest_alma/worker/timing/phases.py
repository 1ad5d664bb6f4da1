"""How long the parts of each call took, as the timed callable itself reports them."""

from __future__ import annotations


class Phases:
    def __init__(self) -> None:
        self._calls: list[dict[str, float]] = []

    def record(self, **seconds: float) -> None:
        """Once for each call, from any thread."""
        self._calls.append(seconds)

    def taken(self) -> dict[str, list[float]]:
        """Each part's seconds in the calls since this was last asked."""
        calls, self._calls = self._calls, []
        names = dict.fromkeys(name for call in calls for name in call)
        return {name: [call[name] for call in calls if name in call] for name in names}
