"""One page that needs no network. Its script draws only what is in view, so any number of results stays usable."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from . import page_data, terminal
from .contents import Contents
from .text import printable

_SCRIPTS = (
    "elements.js",
    "charts.js",
    "crowds.js",
    "trade_offs.js",
    "tests.js",
    "request_rates.js",
    "table.js",
    "page.js",
)


def render(contents: Contents) -> str:
    style, script = _asset("page.css"), '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    data = json.dumps(page_data.build(contents), separators=(",", ":"))
    as_text = [*map(printable, contents.notices), *terminal.render_comparison(contents.results, 100), ""]
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src '{_hash(style)}'; script-src '{_hash(script)}'",
        style=style,
        script=script,
        data=data.replace("<", "\\u003c"),
        text=html.escape("\n".join(as_text + terminal.render(contents.results, 100))),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
