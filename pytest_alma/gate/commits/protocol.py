"""What passes between pytest and the ref's pytest.

After the `Plan` and its `Inventory`, each `Request` gets an `Offer` or the reason why there is none. An offer
holds until the next message, None, which is answered once the test's fixtures are torn down.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...jobs.job import Job
from ..checkout.redirect import Redirect


@dataclass(frozen=True)
class Plan:
    """`arguments` are for pytest. `words` is the user's command line, which may hold the project's own options.

    `writable` has the places in the work tree that the tests may write to, besides libraries' caches.
    """

    redirect: Redirect
    root: Path
    folder: Path
    arguments: tuple[str, ...]
    words: tuple[str, ...]
    folder_on_path: bool
    writable: tuple[Path, ...] = ()
    reseeds: bool = False


@dataclass(frozen=True)
class Inventory:
    """Each benchmark's conversion and marks, and why a file or folder was not collected, by node id.

    `opened` has the node ids of the files that were searched for tests, and `functions` the file and the
    name of each test that was found, benchmark or not. `addopts` are those of its ini file.
    `dropped` has the benchmarks that its conftest files deselect.
    """

    benchmarks: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)
    functions: set[tuple[str, str]] = field(default_factory=set)
    addopts: list[str] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)


def function_of(nodeid: str) -> tuple[str, str]:
    file, _, inside = nodeid.partition("::")
    return file, inside.partition("[")[0].rpartition("::")[2]


@dataclass(frozen=True)
class Request:
    nodeid: str
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Offer:
    job: Job
    versions: dict[str, str]
    modules: dict[str, str]
