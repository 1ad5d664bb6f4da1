"""Tell a benchmark that a change renamed or moved from one that it removed."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, partial
from pathlib import Path

from ...errors import UsageError
from ...system import git

# The text of the file that a node id is in, or "" if it is unknown.
Source = Callable[[str], str]


def files_under(root: Path) -> Source:
    def read(nodeid: str) -> str:
        file = root / nodeid.partition("::")[0]
        return file.read_text(errors="replace") if file.is_file() else ""

    return read


def files_at(root: Path, commit_of: Callable[[str], str | None]) -> Source:
    def read(nodeid: str) -> str:
        with suppress(UsageError):
            if commit := commit_of(nodeid):
                return git.run(root, "cat-file", "blob", "--", f"{commit}:./{nodeid.partition('::')[0]}")
        return ""

    return read


def matched(added: Mapping[str, str], gone: Mapping[str, str], now: Source, before: Source) -> dict[str, str]:
    """The former node id of each added one that has any. `added` and `gone` give each node id's conversion."""
    new_words, old_words = (cache(partial(_words, source)) for source in (now, before))

    def continues(new: str, old: str) -> bool:
        if not _parameters(old) <= _parameters(new):
            return False
        if _function(new) == _function(old):
            return True
        words = old_words(old)
        return _name(new) == _name(old) if words is None else words <= (new_words(new) or set())

    found: dict[str, str] = {}
    pairs = [(new, old) for new in added for old in gone if added[new] == gone[old] and continues(new, old)]
    # The most alike go first, or a benchmark that is really new would take a renamed one's place.
    for new, old in sorted(pairs, key=lambda pair: -SequenceMatcher(None, *pair).ratio()):
        if new not in found and old not in found.values():
            found[new] = old
    return found


def is_rewritten(new: str, old: str, now: Source, before: Source) -> bool:
    trees = _definition(now, new), _definition(before, old)
    return len({tuple(map(ast.dump, tree.body)) if tree else None for tree in trees}) > 1


def _function(nodeid: str) -> str:
    return nodeid.partition("[")[0]


def _parameters(nodeid: str) -> set[str]:
    """Without sizes, such as 128 and bs8."""
    parts = nodeid.partition("[")[2].removesuffix("]").split("-")
    return {part for part in parts if not re.fullmatch(r"(bs|callers|rate|ranks)?([\d.x]*|auto)", part)}


def _name(nodeid: str) -> str:
    return _function(nodeid).rpartition("::")[2]


def _definition(source: Source, nodeid: str) -> ast.FunctionDef | None:
    try:
        node: ast.AST | None = ast.parse(source(nodeid).removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return None
    for name in _function(nodeid).split("::")[1:]:
        inside = ast.walk(node) if node else ()
        node = next(
            (one for one in inside if isinstance(one, ast.ClassDef | ast.FunctionDef) and one.name == name), None
        )
    return node if isinstance(node, ast.FunctionDef) else None


def _words(source: Source, nodeid: str) -> set[str] | None:
    """The fixtures, names and texts that a test uses. Another model has other ones, and another size does not."""
    if (function := _definition(source, nodeid)) is None:
        return None
    nodes = [node for part in function.body[ast.get_docstring(function) is not None :] for node in ast.walk(part)]
    local = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return {
        *(node.id for node in nodes if isinstance(node, ast.Name) and node.id not in local),
        *(node.attr for node in nodes if isinstance(node, ast.Attribute)),
        *(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)),
    }
