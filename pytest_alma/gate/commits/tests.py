"""Run this pytest's benchmarks at another commit, as far as their `alma` calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pytest

from ...plugin import options
from ...processes.deadline import Deadline
from ...processes.pool import Pool
from ...settings import Settings
from ...system.git import HOOK_VARIABLES
from ..checkout import creating, same_tests
from ..checkout.creating import Build
from ..checkout.provenance import Provenance
from ..checkout.redirect import Redirect
from ..checkout.repository import Repository
from ..selection import Selection
from . import arguments
from .client import RefProcess, Rerunner
from .protocol import Plan


@dataclass(frozen=True)
class Tree:
    """A commit's checkout. `overlaid` names the files in it that are as in the work tree, and not as committed."""

    redirect: Redirect
    commit: str
    overlaid: tuple[str, ...] = ()

    @classmethod
    def of(cls, repository: Repository, commit: str, folder: Path, config: pytest.Config, pool: Pool) -> Tree:
        command, build = config.option.alma_against_build, None
        if command.strip():
            if config.option.alma_against_python is None:
                creating.refuse_installing(command)
            build = Build(command, config.rootpath, original_variables(config), _timeout(config), pool)
        share = [glob for one in config.option.alma_share for glob in _from_root(one, repository.root, config)]
        return cls(creating.create(repository, commit, folder, share, build), commit)

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.redirect)

    def differing_tests(self, config: pytest.Config) -> list[str]:
        named = [path for path, _ in Selection(config).targets()] + [config.inipath]
        files = {path.resolve() for path in named if path}
        return same_tests.differing(self.commit, self.redirect, config.getini("python_files"), files)

    def with_files(self, names: Sequence[str]) -> Tree:
        same_tests.overlay(self.redirect, names)
        return replace(self, overlaid=tuple(names))


class CommitTests:
    """`process` is the pytest that runs in the tree. It starts at once, and collects in the background."""

    def __init__(
        self, config: pytest.Config, pool: Pool, tree: Tree, python: str, variables: Mapping[str, str]
    ) -> None:
        self.tree = tree
        self._config = config
        redirect, words = tree.redirect, arguments.command_line(config, variables)
        shared = (redirect.live / name for name in tree.provenance.untracked.shared)
        plan = _plan(config, redirect, list(map(redirect.moved_word, words)))
        plan = replace(plan, writable=(redirect.checkout.parents[2], *shared))
        variables = redirect.moved_variables(variables)
        self.process = RefProcess(pool, python, plan, variables, self.patience())
        self.rerunner = Rerunner(pool, python, plan, variables, _timeout(config))
        config.add_cleanup(self.kill)

    def finish(self) -> None:
        self.rerunner.finish()
        self.process.finish()

    def kill(self) -> None:
        self.rerunner.kill()
        self.process.kill()

    def patience(self) -> Deadline:
        return Deadline(_timeout(self._config))


def rerunner_of_the_work_tree(config: pytest.Config, pool: Pool) -> Rerunner:
    variables = original_variables(config)
    root = config.rootpath.resolve()
    plan = _plan(config, Redirect(root, root), arguments.command_line(config, variables))
    return Rerunner(pool, sys.executable, plan, variables, _timeout(config))


def _plan(config: pytest.Config, redirect: Redirect, words: Sequence[str]) -> Plan:
    root, folder = redirect.moved(config.rootpath), redirect.moved(config.invocation_params.dir)
    for needed in (root, folder):
        needed.mkdir(parents=True, exist_ok=True)  # the ref may be older than the project's folder
    ours = [str(redirect.moved(entry)) for entry in sys.path if redirect.moved(entry) != Path(entry)]
    return Plan(
        replace(redirect, roots=(*ours, str(root), str(root / "src"))),
        root,
        folder,
        (f"--rootdir={root}", *arguments.for_pytest(words, redirect, config), *_targets(config, redirect)),
        tuple(words),
        # `python -m pytest` puts the current folder first.
        folder_on_path=any(entry in ("", str(config.invocation_params.dir)) for entry in sys.path),
    )


def _targets(config: pytest.Config, redirect: Redirect) -> list[str]:
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        return []
    found = []
    for argument, (path, _) in zip(config.args, Selection(config).targets(), strict=True):
        moved = redirect.moved(path)
        nearest = next(place for place in (moved, *moved.parents) if place.exists())
        found.append(str(nearest) if path.exists() else argument.partition("::")[0])
    return list(dict.fromkeys(found))


def _timeout(config: pytest.Config) -> float:
    layers = config.stash[options.LAYERS]
    return float({**layers.ini, **layers.command_line}.get("timeout", Settings.timeout))


def _from_root(glob: str, root: Path, config: pytest.Config) -> set[str]:
    """A glob may start at the repository, at pytest's rootdir or at the current folder."""
    starts = (root, config.rootpath.resolve(), config.invocation_params.dir.resolve())
    return {Path(os.path.relpath(start / glob, root)).as_posix() for start in starts if glob}


def original_variables(config: pytest.Config, given: Mapping[str, str] | None = None) -> dict[str, str]:
    """As they were before this commit's conftest files ran. An xdist worker is `given` the controller's."""
    original = given or config.stash.get(options.ENVIRONMENT, os.environ)
    xdist = {name: value for name, value in os.environ.items() if name.startswith("PYTEST_XDIST_")}
    return {name: value for name, value in {**original, **xdist}.items() if name not in HOOK_VARIABLES}
