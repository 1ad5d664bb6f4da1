"""A few calls that show an exporter every dimension that varies among many."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ...jobs import sampling
from ...jobs.calls import Call


class Examples:
    """For each structure of arguments: the first call, the largest, and each that varies a further dimension."""

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self._telling: dict[Hashable, list[Call]] = {}
        self._largest: dict[Hashable, Call] = {}
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> None:
        structure = call.signature(sizes=False)
        kept = self._telling.setdefault(structure, [])
        if not kept or varying([*kept, call]) != varying(kept):
            kept.append(call.clone())
        if sampling.size_of(call) > sampling.size_of(self._largest.get(structure)):
            self._largest[structure] = call.clone()

    def calls(self) -> list[Call]:
        found = [*(call for kept in self._telling.values() for call in kept), *self._largest.values()]
        return list({call.signature(): call for call in found}.values())


def varying(calls: list[Call]) -> list[bool]:
    sizes = ([size for array in call.arrays() for size in array.shape] for call in calls)
    return [len(set(same)) > 1 for same in zip(*sizes, strict=True)]
