"""Keep each use of a file with the part of the run that made it, such as a test, a fixture or an import."""

from __future__ import annotations

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import resolve_name
from pathlib import Path

from ...system import source
from .native import Opens
from .tracing import Tracer, Use

_WHOLE_RUN = "the whole run"


class Ledger:
    """It traces from its creation. What happens outside any `part` counts for every item."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._uses: dict[Hashable, set[Use]] = defaultdict(set)
        self._parts: list[Hashable] = []
        self._is_paused = False
        self._written: set[str] = set()
        self._names: dict[str, list[str]] = {}
        self._tracer = Tracer(root, self.add)
        self._opens: Opens | None = None
        try:
            self._opens = Opens(root)
        except OSError as error:
            self.add(Use("doubt", f"the files that are opened in the work tree cannot be traced: {error}"))
            return
        self.add_modules(source.module_files().values())
        self._tracer.start()

    @property
    def is_tracing(self) -> bool:
        return self._opens is not None and not self._is_paused

    @property
    def links(self) -> set[str]:
        return self._opens.links if self._opens else set()

    def close(self) -> None:
        self._tracer.stop()
        if self._opens:
            self._opens.close()
        self._opens = None

    @contextmanager
    def part(self, key: Hashable, *, anew: bool = False) -> Iterator[None]:
        self.catch_up()
        if anew:
            self._uses[key].clear()
        self._parts.append(key)
        try:
            yield
        finally:
            self.catch_up()
            self._parts.pop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the gate's own reading of the work tree."""
        self.catch_up()
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self.catch_up()
            self._is_paused = before

    def add(self, use: Use, importing: Sequence[str] = ()) -> None:
        if use.kind == "written":
            self._written.add(use.subject)
        elif not self._is_paused:
            for key in (*(self._parts or [_WHOLE_RUN]), *importing):
                self._uses[key].add(use)

    def add_modules(self, files: Iterable[str]) -> None:
        for file in filter(None, map(self._tracer.in_project, files)):
            self.add(Use("read", file))

    def catch_up(self) -> None:
        """Linux does not say who opened a file, so it goes to the parts that are running."""
        written, self._written = self._written, set()
        for use in self._opens.taken() if self._opens else ():
            if use.subject not in written:
                self.add(use)

    def used_by(self, keys: Iterable[Hashable]) -> set[Use]:
        """With all that their modules import and read, although another part may have loaded those first."""
        found = {use for key in (_WHOLE_RUN, *keys) for use in self._uses.get(key, ())}
        waiting = list(found)
        while waiting:
            kind, file = waiting.pop()
            if kind == "read" and file.endswith(".py"):
                new = {*self._uses.get(file, ()), *(Use("read", one) for one in self._imported_by(file))} - found
                found |= new
                waiting += new
        return found

    def everything(self) -> set[Use]:
        return set[Use]().union(*list(self._uses.values()))

    def _imported_by(self, file: str) -> Iterator[str]:
        if file not in self._names:
            self._names[file] = _names_imported_by(file)
        for name in self._names[file]:
            with suppress(AttributeError):
                namespace = object.__getattribute__(sys.modules.get(name), "__dict__")
                if imported := self._tracer.in_project(namespace.get("__file__")):
                    yield imported


def _names_imported_by(file: str) -> list[str]:
    """What its top level names, with the packages above. A function's imports are seen when they load something."""
    try:
        nodes: list[ast.AST] = [ast.parse(Path(file).read_bytes())]
    except (OSError, SyntaxError, ValueError):
        return []
    own = (one for one in source.module_namespaces().values() if one.get("__file__") == file)
    package = next(own, {}).get("__package__") or os.path.basename(os.path.dirname(file))
    names = [package]
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            nodes += ast.iter_child_nodes(node)
    return [name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)]
