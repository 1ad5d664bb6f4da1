"""Keep the values of text arguments, which may be secrets, out of what is stored and shown."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import pbkdf2_hmac
from itertools import takewhile
from operator import eq

# In a job's folder, the spellings of its texts.
FILE = "texts.json"
# A short text can be found by trying, so each try is made slow.
_ROUNDS = 20_000
_LITERAL = re.compile(r"""=(?=(?:np\.(?:str|bytes)_\()?(b?['"].*['"])\)?$)""")
# Anything shorter is a text's value only where it stands in quotes.
_LEAST_BARE = 4
# From this length, the start of a text is enough to know it by, as in a message that was cut short.
_TELLING = 12


@lru_cache(1024)
def digest(value: str | bytes, salt: str = "") -> str:
    data = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
    return pbkdf2_hmac("sha256", data, salt.encode(errors="surrogatepass"), _ROUNDS).hex()


def concealed(name: str, value: str | bytes) -> str:
    """An entry of `Result.arguments` that is equal for equal values."""
    return f"{name}=({'bytes' if isinstance(value, bytes) else 'text'} {digest(value, name)[:8]})"


def as_concealed(argument: str) -> str:
    """Stored results may hold a short text whole, as in `mode='fast'`."""
    for found in _LITERAL.finditer(argument):
        with suppress(ValueError, SyntaxError):
            if isinstance(value := ast.literal_eval(found[1]), str | bytes):
                return concealed(argument[: found.start()], value)
    return argument


def spellings(value: str | bytes) -> set[str]:
    """How a message may show the value, line by line."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str.__str__(value)
    literal = bytes.__repr__(value)[2:-1] if isinstance(value, bytes) else repr(text)[1:-1]
    return {literal, ascii(text)[1:-1], *map(str.strip, text.splitlines())} - {""}


def masked(message: str, names: Mapping[str, str], *, words: bool = True) -> str:
    """The message with each spelling in `names` replaced by its argument's name.

    Without `words`, which suits this package's own sentences, a word such as `dynamic` is replaced only in quotes.
    """
    spans = []
    for text, name in names.items():
        start = re.escape(text[:_TELLING])
        if len(text) >= _TELLING:
            pattern = start
        elif len(text) < _LEAST_BARE or (text.isalpha() and text.islower() and not words):
            pattern = rf"""(?<=['"]){start}(?=\\?['"])"""
        else:
            pattern = rf"(?<![A-Za-z0-9]){start}(?![A-Za-z0-9])"
        for found in re.finditer(pattern, message) if text[:_TELLING] in message else ():
            at = found.start()
            same = sum(1 for _ in takewhile(bool, map(eq, text, message[at : at + len(text)])))
            spans.append((at, at + same, name))
    parts, done = [], 0
    for at, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        if at >= done:
            parts += [message[done:at], f"<{name}>"]
        done = max(done, end)
    return "".join(parts) + message[done:]
