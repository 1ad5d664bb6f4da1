"""A commit's files in a scratch folder, with copies of the work tree's untracked data and a build of its own."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import UsageError
from ...processes.fork_server import kill_tree
from ...processes.pool import Pool
from ...system.git import GitError
from .redirect import Redirect
from .repository import Repository
from .untracked import Copier

_SHOWN_LINES = 20
_INSTALLS = re.compile(
    r"\bpip[\d.]* +install\b(?![^;&|]* (-t|--target|--prefix|--root)\b)[^;&|]* ['\"]?(-\w*e\b|--editable|\.(?![\w.]))"
    r"|setup\.py +(develop|install)\b|maturin +develop\b"
)


def create(
    repository: Repository, commit: str, folder: Path, share: Sequence[str] = (), build: Build | None = None
) -> Redirect:
    # Under the same name, for code that finds its files by it.
    redirect = Redirect(repository.root, folder / "tree" / repository.root.name)
    try:
        repositories = list(_written(repository, commit, redirect, folder / "index"))
        copier = Copier(redirect, share, builds=build is not None)
        copier.copy_data(repositories)
        _bend_back(redirect, copier.record.shared)
        if build:
            build.run(commit, redirect)
        copier.copy_libraries()
        copier.record.keep(redirect)
    except (GitError, OSError) as error:
        raise UsageError(f"{commit[:10]} cannot be checked out into {folder}: {error}") from None
    return redirect


def _written(repository: Repository, commit: str, redirect: Redirect, index: Path) -> Iterator[Repository]:
    """Write the files of the repository, and then those of each submodule."""
    repository.write_files(commit, redirect.moved(repository.root), index)
    repository.lend_history(commit, redirect.moved(repository.root), index)
    for name in repository.links(commit):
        _repoint_committed(repository.root / name, redirect)
    yield repository
    for path, pinned in repository.submodules(commit).items():
        submodule = Repository(repository.root / path)
        try:
            submodule.commit(pinned)
        except UsageError:
            raise GitError(f"its submodule {path} lacks {pinned[:10]}. Run `git -C {path} fetch`.") from None
        yield from _written(submodule, pinned, redirect, index)


class BuildFailed(UsageError):
    """The first line says what failed, and the others are the end of its output."""


def refuse_installing(command: str) -> None:
    if found := _INSTALLS.search(command):
        raise UsageError(
            f"`{found[0]}` in --alma-against-build would replace your own install of the project with the ref's."
            " Build in place, as `python setup.py build_ext --inplace` or `make` does."
        )


@dataclass(frozen=True)
class Build:
    """--alma-against-build. `folder` is the place in the work tree whose counterpart the command runs in."""

    command: str
    folder: Path
    variables: Mapping[str, str]
    timeout: float
    pool: Pool

    def run(self, commit: str, redirect: Redirect) -> None:
        folder = redirect.moved(self.folder)
        folder.mkdir(parents=True, exist_ok=True)
        log = redirect.checkout.parents[1] / "build.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                redirect.moved_word(self.command),
                shell=True,
                cwd=folder,
                env={**redirect.moved_variables(self.variables), "PWD": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            self.pool.adopt(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(self.timeout)
        finally:
            if (status := process.poll()) is None:
                kill_tree(process.pid)
                process.wait()
        if status != 0:
            slow = f"took more than {self.timeout:g} s, which --alma-timeout raises"
            ending = slow if status is None else f"exited with status {status}"
            lines = log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:]
            first = f"at {commit[:10]}, the command of --alma-against-build, `{self.command}`, {ending}."
            raise BuildFailed("\n".join([first, *lines]))


def _repoint_committed(place: Path, redirect: Redirect) -> None:
    """A relative link that leaves the repository would lead nowhere from the checkout."""
    link = redirect.checkout / place.relative_to(redirect.live)
    if link.is_symlink() and not link.readlink().is_absolute():
        target = Path(os.path.normpath(place.parent / link.readlink()))
        if not target.is_relative_to(redirect.live):
            _point(link, target)


def _bend_back(redirect: Redirect, shared: Collection[str]) -> None:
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
