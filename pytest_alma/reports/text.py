"""Make ids, parameters and error messages safe to show. Different ids stay different."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# A backslash that would look like one of our escapes is escaped too.
_NOT_PLAIN_ASCII = re.compile(r"[^ -~]|\\(?=u\{)")


def printable(text: str) -> str:
    """One line, with control, invisible and direction-changing characters spelt out."""
    return _NOT_PLAIN_ASCII.sub(lambda m: m[0] if m[0] != "\\" and m[0].isprintable() else _spelt(m), text)


def ascii_only(text: str) -> str:
    return _NOT_PLAIN_ASCII.sub(_spelt, text)


def block(text: str) -> str:
    """A log or a piece of code: it keeps its lines and loses its colours."""
    return "\n".join(printable(line.expandtabs()) for line in _COLOUR.sub("", text).rstrip().splitlines())


def sentence(text: str | None, limit: int = 400) -> str:
    """A message on one line, cut at `limit`."""
    line = " ".join(_COLOUR.sub("", text or "").split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _spelt(match: re.Match[str]) -> str:
    return f"\\u{{{ord(match[0]):x}}}"
