"""Which outputs are compared, and at which positions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from ...conversions.step import TOLERANCES
from ...errors import UsageError, suggestion
from ...jobs import trees
from . import padding
from .comparing import listed
from .snapshots import ROOT, Snapshot

_CACHE = re.compile(r"\.past_key_values\b|\.layers\[\d+\]\.(keys|values)$")


@dataclass
class Selection:
    """`names` is the `outputs` setting. It remembers what it left out, for `notes` to say."""

    names: Sequence[str] | None
    tolerance: float
    axes: padding.Axes = field(default_factory=dict)
    _left_out: dict[str, None] = field(default_factory=dict)
    _trimmed: dict[str, None] = field(default_factory=dict)

    def require_matches(self, snapshots: Iterable[Snapshot]) -> None:
        every = list(dict.fromkeys(path for one in snapshots for path in one))
        for name in self.names or ():
            if not any(_is_within(path, name) for path in every):
                known = list(dict.fromkeys(map(_top, every)))
                raise UsageError(
                    f"outputs names {name!r}, which the model does not return.{suggestion(name, known)}"
                    f" Its outputs are: {listed(known, 30) or 'none'}."
                )

    def of(self, actual: Snapshot, expected: Snapshot, shown: torch.Tensor | None = None) -> tuple[Snapshot, Snapshot]:
        """The parts of a pair that count. `shown` is the call's attention mask."""
        left_out = self._unwanted(expected | actual)
        self._left_out |= dict.fromkeys(map(self._group, left_out))
        actual, expected = ({k: v for k, v in one.items() if k not in left_out} for one in (actual, expected))
        for name in self.axes if shown is not None else ():
            if name in expected and getattr(actual.get(name), "shape", None) == expected[name].shape:
                whole = expected[name]
                for one in (actual, expected):
                    one[name] = padding.without_hidden(one[name], self.axes[name], shown)  # type: ignore[arg-type]
                if expected[name] is not whole:
                    self._trimmed[self._group(name)] = None
        return actual, expected

    def notes(self) -> tuple[str, ...]:
        found = []
        if self._left_out and self.names:
            found.append(f"compared only the outputs {', '.join(self.names)}, and not {listed(list(self._left_out))}")
        elif self._left_out:
            found.append(f"did not compare the key-value cache, {listed(list(self._left_out))}; outputs= can name it")
        if self._trimmed:
            found.append(f"did not compare the positions that attention_mask hides in {listed(list(self._trimmed))}")
        return tuple(found)

    def _unwanted(self, outputs: Snapshot) -> dict[str, None]:
        if self.names:
            return {path: None for path in outputs if not any(_is_within(path, name) for name in self.names)}
        # Rounding harms a cache far more than the outputs that follow from it. At full precision it must be right.
        caches = {_cache_of(path) for path in outputs} - {None} if self.tolerance > TOLERANCES["fp32"] else set()
        within = {path: None for path in outputs if any(_is_within(path, str(cache)) for cache in caches)}
        has_others = any(isinstance(value, torch.Tensor) and path not in within for path, value in outputs.items())
        return within if has_others else {}

    def _group(self, path: str) -> str:
        """A short name for the many leaves of one output, unless that would cover some that were chosen."""
        short = _cache_of(path) or _path(_top(path))
        inner = (inner for name in self.names or () for inner in (name, _path(name)) if inner != short)
        return path if not _is_within(path, short) or any(_is_within(name, short) for name in inner) else short


def _cache_of(path: str) -> str | None:
    match = _CACHE.search(path)
    if match is None:
        return None
    return path[: match.start() if match[1] else match.end()]


def _path(name: str) -> str:
    """`logits`, `0`, `[0]` and `output.logits` all name an output."""
    if name.isdecimal():
        return f"{ROOT}[{name}]"
    return ROOT + name if name.startswith("[") else f"{ROOT}.{name}"


def _is_within(path: str, name: str) -> bool:
    # transformers has renamed `past_key_values`, and still answers to it.
    starts = (name, _path(name), ROOT + trees.label(name), _path(name.replace("past_key_values", "cache")))
    return any(path == start or path.startswith((f"{start}.", f"{start}[")) for start in starts)


def _top(path: str) -> str:
    """The name of the top-level output that holds this leaf, as `outputs` takes it."""
    first = re.match(r"\.(\w+)|\[(\d+)\]|\['(.*?)'\]|\[.*?\]", path[len(ROOT) :])
    return ROOT if first is None else first[1] or first[2] or first[3] or first[0]
