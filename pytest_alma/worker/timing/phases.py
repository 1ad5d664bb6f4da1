"""How long the parts of each call took, as the timed callable itself reports them."""

from __future__ import annotations

import threading


class Phases:
    def __init__(self) -> None:
        self._calls: list[dict[str, float]] = []
        self._by_thread: dict[int, dict[str, float]] = {}

    def record(self, **seconds: float) -> None:
        """Once for each call, from any thread."""
        self._calls.append(seconds)
        self._by_thread[threading.get_ident()] = seconds

    def of_last_call(self) -> dict[str, float]:
        """Of the one that this thread made."""
        return self._by_thread.get(threading.get_ident(), {})

    def taken(self) -> dict[str, list[float]]:
        """Each part's seconds in the calls since this was last asked."""
        calls, self._calls = self._calls, []
        names = dict.fromkeys(name for call in calls for name in call)
        return {name: [call[name] for call in calls if name in call] for name in names}
