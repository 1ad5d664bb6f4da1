"""Run this pytest's benchmarks at another commit, as far as their `alma` calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ...plugin import options
from ...processes.deadline import Deadline
from ...processes.pool import Pool
from ...settings import Settings
from ...system.git import HOOK_VARIABLES
from ..checkout import building, creating, same_tests, sharing
from ..checkout.building import Build
from ..checkout.path_translation import PathTranslator
from ..checkout.provenance import Provenance
from ..checkout.redirect import Redirect
from ..checkout.repository import Repository
from ..checkout.same_tests import TestFiles
from ..checkout.untracked import Record
from ..selection import Selection
from . import arguments
from .client import RefProcess
from .protocol import Plan
from .rerunner import Twins

if TYPE_CHECKING:
    from ...measure.measuring import Bench
    from ..reruns import Reruns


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
                building.refuse_installing(command)
            build = Build(command, config.rootpath, original_variables(config), _timeout(config), pool)
        share = [glob for one in config.option.alma_share for glob in _from_root(one, repository.root, config)]
        return cls(creating.create(repository, commit, folder, share, build), commit)

    @cached_property
    def untracked(self) -> Record:
        return Record.of(self.redirect)

    def differing_tests(self, config: pytest.Config) -> list[str]:
        named = [path for path, _ in Selection(config).targets()] + [config.inipath] * bool(config.inipath)
        tests = TestFiles(config.getini("python_files"), {path.resolve() for path in named if path})
        return tests.differing(Repository(self.redirect.live), self.commit, self.redirect)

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
        translator = PathTranslator(tree.redirect)
        plan = _plan(config, tree.redirect, list(map(translator.word, arguments.command_line(config, variables))))
        shared = (tree.redirect.live / name for name in tree.untracked.shared)
        plan = replace(plan, writable=(tree.redirect.checkout.parents[2], *shared))
        self.process = RefProcess(pool, python, plan, translator.variables(variables), self.patience())
        self._twins = Twins(pool, python, plan, translator.variables(variables), _timeout(config))
        config.add_cleanup(self.kill)

    @property
    def twin(self) -> RefProcess:
        """A second pytest in the same tree, started when it is first needed."""
        return self._twins.lasting

    def reruns(self, nodeid: str, settings: dict[str, Any], bench: Bench) -> Reruns:
        return self._twins.reruns(nodeid, settings, bench)

    def finish(self) -> None:
        self._twins.finish()
        self.process.finish()

    def kill(self) -> None:
        self._twins.kill()
        self.process.kill()

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.tree.redirect)

    def patience(self) -> Deadline:
        return Deadline(_timeout(self._config))

    def generated_code(self, modules: Mapping[str, str]) -> set[str]:
        return sharing.generated_code(modules.values(), self.tree.redirect, self.tree.untracked)


def twins_of_the_work_tree(config: pytest.Config, pool: Pool) -> Twins:
    variables = original_variables(config)
    root = config.rootpath.resolve()
    plan = _plan(config, Redirect(root, root), arguments.command_line(config, variables))
    return Twins(pool, sys.executable, plan, variables, _timeout(config))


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
