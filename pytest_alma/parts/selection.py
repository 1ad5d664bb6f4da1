"""What the settings `parts` and `keep` say about each module."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from ..conversions.chain import Conversion
from ..errors import UsageError, suggestion
from ..settings import Settings
from . import names
from .recording import Site

_MOST_LISTED = 12


class Selection:
    """A name or a glob covers all that lies below what it matches. `keep` wins, and then the innermost match.

    With `is_auto`, a module that fails gives way to those inside it, unless it was named.
    """

    def __init__(self, settings: Settings, conversion: Conversion, *, is_pipeline: bool) -> None:
        given = settings.parts
        self._keep = [*(settings.keep or ()), *(name for name, own in conversion.of_parts if own.is_eager)]
        self._named = {name: own for name, own in conversion.of_parts if not own.is_eager}
        self._others: Conversion | None = conversion
        if isinstance(given, tuple):
            self._named, self._others = dict.fromkeys(given, conversion), None
        self.is_auto = given == "auto" or isinstance(given, Mapping) or (given is None and is_pipeline)
        self.is_open = not (self._keep or self._named)
        self._kept_modules: list[str] = []

    def require_matches(self, modules: Collection[str], sites: Mapping[str, Site]) -> None:
        known = [name for name in dict.fromkeys([*sites, *modules]) if name]
        for setting, pattern in [*(("keep", one) for one in self._keep), *(("parts", one) for one in self._named)]:
            if not any(_match(name, [pattern]) for name in known):
                top = sorted(known, key=lambda name: name.count("."))[:_MOST_LISTED]
                raise UsageError(
                    f"{setting} names {pattern!r}, which is no module of this model.{suggestion(pattern, known)}"
                    f" Its outermost are: {', '.join(top) or 'none'}."
                )
            if setting == "parts" and not any(_match(name, [pattern]) for name in sites):
                raise UsageError(f"parts names {pattern!r}, which these calls never run.")
        self._kept_modules = [name for name in modules if _match(name, self._keep)]

    def keeps(self, site: Site) -> bool:
        return bool(_match(site.name, self._keep))

    def pattern_of(self, site: Site) -> str | None:
        """The entry of `parts` that covers it."""
        return _match(site.name, self._named)

    def is_named(self, site: Site) -> bool:
        """Itself, and not only as a piece of something else."""
        return any(fnmatchcase(name, pattern) for pattern in self._named for name in (site.name, site.path))

    def conversion_of(self, site: Site) -> Conversion | None:
        pattern = self.pattern_of(site)
        return self._others if pattern is None else self._named[pattern]

    def divides(self, site: Site) -> bool:
        """Whether something inside it is to be treated otherwise. A module may use a child's weights without a call."""
        own = self.conversion_of(site)
        if own and any(names.is_within(name, site.path) for name in self._kept_modules):
            return True
        return any((own and self.keeps(inner)) or self.conversion_of(inner) != own for inner in below(site))

    def patterns(self) -> list[str]:
        return list(self._named)


def below(site: Site) -> Iterator[Site]:
    """Each site that it called, at any depth."""
    seen, waiting = {site}, [site]
    while waiting:
        new = [inner for inner in waiting.pop().inner.values() if inner not in seen]
        seen.update(new)
        waiting += new
        yield from new


def _match(name: str, patterns: Iterable[str]) -> str | None:
    words = name.split(".")
    starts = (".".join(words[:length]) for length in range(len(words), 0, -1))
    return next((pattern for start in starts for pattern in patterns if fnmatchcase(start, pattern)), None)
