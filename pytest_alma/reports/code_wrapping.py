"""Fit a recipe to the terminal without changing what it does."""

from __future__ import annotations

import ast
import re

_PIECE = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*|[^ ])+""")
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")


def wrap(code: str, width: int) -> list[str]:
    """Long lines are broken at spaces. Code that this would change, or that is not Python, stays as it is."""
    lines = code.splitlines()
    wrapped = [part for line in lines for part in (_broken(line, width) if len(line) > width else [line])]
    try:
        same = wrapped == lines or ast.dump(ast.parse("\n".join(wrapped))) == ast.dump(ast.parse(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        same = False
    return wrapped if same else lines


def _broken(line: str, width: int) -> list[str]:
    indent = " " * (len(line) - len(line.lstrip(" ")))
    lines, depth = [indent], 0
    for piece in _PIECE.findall(line):
        if lines[-1].strip() and len(lines[-1]) + len(piece) + len(" \\") > width:
            lines[-1] += "\\" * (depth == 0)
            lines.append(f"{indent}    ")
        lines[-1] += f"{piece} "
        bare = _STRING.sub("", piece)
        depth += sum(map(bare.count, "([{")) - sum(map(bare.count, ")]}"))
    return [each.rstrip() for each in lines]
