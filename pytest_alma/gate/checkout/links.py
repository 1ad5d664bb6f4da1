"""Make a checkout's symbolic links lead where they would in the work tree, but never into it."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from .redirect import Redirect


def repoint_committed(place: Path, redirect: Redirect) -> None:
    """A relative link that leaves the repository would lead nowhere from the checkout."""
    link = redirect.checkout / place.relative_to(redirect.live)
    if link.is_symlink() and not link.readlink().is_absolute():
        target = Path(os.path.normpath(place.parent / link.readlink()))
        if not target.is_relative_to(redirect.live):
            _point(link, target)


def bend_back(redirect: Redirect, shared: Collection[str]) -> None:
    """Give each link that ends in the work tree, or in a folder that holds it, the checkout's version of that."""
    checkout, kept = redirect.checkout, {redirect.checkout / name for name in shared}
    found = (Path(folder, name) for folder, folders, files in os.walk(checkout) for name in (*folders, *files))
    links = [path for path in found if path.is_symlink() and path not in kept]
    # Those that name the work tree outright go first, since others may only lead there through them.
    for link in sorted(links, key=lambda link: not link.readlink().is_absolute()):
        real = Path(os.path.realpath(link))
        if real.is_relative_to(checkout):
            continue
        if real.is_relative_to(redirect.live):
            _point(link, checkout / real.relative_to(redirect.live))
        elif redirect.live.is_relative_to(real):
            _point(link, _stand_in(real, redirect))


def _stand_in(outer: Path, redirect: Redirect) -> Path:
    """A folder like `outer`, in which the checkout has the place of the work tree."""
    if outer == redirect.live:
        return redirect.checkout
    folder = redirect.checkout.parents[1] / f"outside-{len(outer.parts)}"
    if not folder.exists():
        folder.mkdir()
        for child in outer.iterdir():
            target = _stand_in(child, redirect) if redirect.live.is_relative_to(child) else child
            (folder / child.name).symlink_to(target, os.path.isdir(target))
    return folder


def _point(link: Path, target: Path) -> None:
    link.unlink()
    link.symlink_to(target, os.path.isdir(target))
