"""What passes between the search for the module at fault and the process that asks for it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """What went wrong with the whole model. `error` is that of a mismatch's worst output, if it has a size.

    `part` names the site whose outputs were wrong, if it was not the whole call's.
    """

    message: str
    log: str
    is_mismatch: bool
    error: float | None = None
    part: str | None = None


@dataclass(frozen=True)
class Fault:
    """A module that brings the failure back when only it is converted. An empty `name` is the model's own code.

    One that `is_certain` is at fault whether or not others are. `alike` is a glob for it and the modules that have
    its place in the other blocks, if there are any. `weight` is its share of the model's parameters.
    """

    name: str
    kind: str
    line: str | None
    cause: str | None
    is_certain: bool = False
    alike: str | None = None
    weight: float = 0.0

    def __str__(self) -> str:
        details = ", ".join(filter(None, [self.kind, self.line]))
        return f"{self.name or 'the outermost module'} ({details}) is at fault{': ' + self.cause if self.cause else ''}"


@dataclass(frozen=True)
class Finding:
    """`has_parts` says that the model runs modules that could be converted in its place."""

    fault: Fault | None = None
    has_parts: bool = False
