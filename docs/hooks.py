"""MkDocs hooks. The build is strict, so a warning fails it."""

import logging
import re
from pathlib import Path

log = logging.getLogger("mkdocs.hooks")


def on_config(config):
    listed = next(section["Guides"] for section in config.nav if isinstance(section, dict) and "Guides" in section)
    found = [f"guides/{path.name}" for path in sorted(Path(config.docs_dir, "guides").glob("*.md"))]
    listed += [page for page in found if page not in listed]


def on_post_page(output, page, config):
    for address in re.findall(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)', output):
        log.warning("%s loads %s, and the manual must work without a network", page.file.src_uri, address)
