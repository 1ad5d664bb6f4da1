"""A commit's files in a scratch folder, with copies of the work tree's untracked data beside them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import UsageError
from ...system.git import GitError
from . import links
from .building import Build
from .redirect import Redirect
from .repository import Repository
from .untracked import Copier


def create(
    repository: Repository, commit: str, folder: Path, share: Sequence[str] = (), build: Build | None = None
) -> Redirect:
    # Under the same name, for code that finds its files by it.
    redirect = Redirect(repository.root, folder / "tree" / repository.root.name)
    try:
        repositories = list(_written(repository, commit, redirect, folder / "index"))
        copier = Copier(redirect, share, builds=build is not None)
        copier.copy_data(repositories)
        links.bend_back(redirect, copier.record.shared)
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
        links.repoint_committed(repository.root / name, redirect)
    yield repository
    for path, pinned in repository.submodules(commit).items():
        submodule = Repository(repository.root / path)
        try:
            submodule.commit(pinned)
        except UsageError:
            raise GitError(f"its submodule {path} lacks {pinned[:10]}. Run `git -C {path} fetch`.") from None
        yield from _written(submodule, pinned, redirect, index)
