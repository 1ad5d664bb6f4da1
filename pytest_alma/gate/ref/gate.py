"""--alma-against: time each benchmark in turns with the same benchmark at a git ref."""

from __future__ import annotations

import filecmp
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ...plugin import collection, options
from ...results import Comparison, Result
from ...results.units import listed
from ..base import Gate
from ..checkout.provenance import SharedCode
from ..checkout.redirect import Redirect
from ..checkout.repository import Repository
from ..commits import client, tests
from ..commits.protocol import Request
from ..commits.tests import CommitTests, Tree
from ..identity.check import Identity
from ..outcome import Outcome
from . import advice, renames

if TYPE_CHECKING:
    from ...session.judging import Judgement, Measured

_SHARED = "alma_against"


class RefGate(Gate):
    """The ref's own tests always run, to show what was lost or loosened. With --alma-same-tests, ours run too."""

    def __init__(self, config: pytest.Config) -> None:
        self._python = client.interpreter_named(config.option.alma_against_python)
        self._repository = Repository.around(config.rootpath)
        self._shared: Mapping[str, Any] = getattr(config, "workerinput", {}).get(_SHARED, {})
        self._commit: str = self._shared.get("commit") or self._repository.commit(config.option.alma_against)
        self._refs: list[CommitTests] = []
        self._source = renames.files_at(config.rootpath, lambda _: self._commit)
        self._same_environment = client.is_this_environment(self._python)
        self._identity = Identity(config, same_environment=self._same_environment)
        messages = self._repository.messages_since(self._commit)
        super().__init__(config, config.option.alma_against, messages, self._identity.rule)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SHARED] = {"commit": self._commit}
        if node.gateway.spec.popen and not node.gateway.spec.chdir:
            trees = [(str(tree.redirect.checkout), tree.overlaid) for tree in self._trees]
            node.workerinput[_SHARED] |= {"trees": trees, "variables": tests.original_variables(self.config)}

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        # They collect side by side with this process. An xdist controller collects nothing.
        if not self.config.pluginmanager.has_plugin("dsession"):
            variables = tests.original_variables(self.config, self._shared.get("variables"))
            pool = self.session.pool
            with self._identity.untraced():
                self._refs = [CommitTests(self.config, pool, tree, self._python, variables) for tree in self._trees]
                self._identity.prepare(self._refs[-1], self.session)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except KeyboardInterrupt:
            for ref in self._refs:
                ref.kill()
            raise
        finally:
            for ref in self._refs:
                ref.finish()

    def compare(self, measured: Measured, blank: Comparison) -> Judgement:
        with self._identity.untraced():
            judgement = self._compare(measured, blank)
        found, untracked = judgement.comparison, self._trees[0].provenance.untracked
        if judgement.error or judgement.verdict not in ("incomparable", "new"):
            return judgement
        # The ref may have failed for want of a file that was not copied.
        if fix := untracked.advice_on(found.reason or ""):
            error = SharedCode(f"{found.reason}. {fix}") if fix == advice.BUILD else None
            return replace(judgement, comparison=replace(found, advice=fix), error=error)
        if found.advice and self.config.option.alma_same_tests:
            found = replace(found, advice=found.advice.replace(advice.SAME_TESTS, advice.ACCEPT))
        return replace(judgement, comparison=found)

    def _compare(self, measured: Measured, blank: Comparison) -> Judgement:
        from ...session.judging import Judgement
        from . import item

        own, nodeid = self._refs[0], measured.result.nodeid
        former = self.former_names.get(nodeid, nodeid)
        obstacle = None
        if len(self._refs) > 1:
            with own.process.offer(Request(former), measured.bench.deadline) as offer:
                with_limits = None if isinstance(offer, str) else offer.job
            judgement = item.compare(measured, self._refs[1], nodeid, blank, self.items, self._identity, with_limits)
            if judgement.verdict != "incomparable" or judgement.error:
                return judgement
            obstacle = judgement.comparison
        if own.process.lacks(former):
            why = f", and cannot run this one: {obstacle.reason}" if obstacle else ""
            return Judgement("new", replace(blank, reason=f"{self.reference} has no such benchmark{why}"))
        judgement = item.compare(measured, own, former, blank, self.items, self._identity)
        found = judgement.comparison
        if obstacle and judgement.verdict == "incomparable":
            found = replace(found, reason=obstacle.reason, advice=obstacle.advice)
        elif obstacle:
            self.notices.append(f"{nodeid} was compared with the ref's own test, since ours fails: {obstacle.reason}")
        return replace(judgement, comparison=found)

    def vanished(self, selected: Sequence[pytest.Item]) -> list[str]:
        own, selection = self._refs[0].process, self.selection
        inventory = own.inventory
        then = selection.options_with(inventory.addopts, self.command_line)
        gone = {
            nodeid: conversion
            for nodeid, (conversion, marks) in inventory.benchmarks.items()
            if self._was_in_reach(nodeid)
            and (
                selection.misses(nodeid, conversion, marks, then)
                or (nodeid not in inventory.dropped and selection.is_newly_dropped(nodeid, marks, self._is_changed))
            )
        }
        nodeids = [collection.stable_id(one) for one in selected if collection.case_of(one)]
        self._note_left_out()
        lost = self.find_renamed(own.lacks, gone, self._source)
        # What a file holds that does not import is unknown, so a run without it cannot count as the first.
        unknown = [name for name in inventory.broken if self._was_in_reach(name) and own.mentions(name, r"\balma\b")]
        self.overlaps = not all(map(own.lacks, nodeids)) or bool(unknown)
        return lost + [name for name in unknown if not selection.file_of(name).exists()]

    def _is_changed(self, file: Path) -> bool:
        former = self._trees[0].redirect.moved(file)
        return not (former.exists() and filecmp.cmp(file, former, shallow=False))

    def _note_left_out(self) -> None:
        left_out = self._trees[0].provenance.untracked.left_out
        if large := sorted(name for name, why in left_out.items() if why == "too large"):
            self.notices.append(
                f"the ref's tests ran without {listed(large)}, which is beyond the limit for copies. If they read"
                " that, name it with --alma-share."
            )

    def is_rewritten(self, nodeid: str) -> bool:
        now = renames.files_under(self.config.rootpath)
        return renames.is_rewritten(nodeid, self.former_names.get(nodeid, nodeid), now, self._source)

    def ran_at_reference(self, result: Result) -> bool:
        from ...measure.measuring import Bench
        from . import item

        own, nodeid = self._refs[0].process, self.former_names.get(result.nodeid, result.nodeid)
        if own.lacks(nodeid):
            return False
        bench = Bench(self.session.pool, self._refs[0].patience())
        with own.offer(Request(nodeid), bench.deadline) as offer:
            return not isinstance(offer, str) and item.passes(offer.job, bench)

    def conclude(self, results: Sequence[Result], found: Outcome) -> None:
        same_tests = self.config.option.alma_same_tests
        if self.config.option.alma_baseline is not None:
            found.notices.append("--alma-baseline was not used, since --alma-against takes its place")
        verdicts = {result.verdict for result in results} - {None}
        if verdicts == {"new"} and not self.lost and not self.overlaps:
            found.notices.append(
                f"first run: {self.reference} has none of the selected benchmarks, so nothing was compared."
                + ("" if same_tests else f" {advice.SAME_TESTS}")
            )
            return
        renamed = "new" in verdicts and not same_tests
        fix = f"Select a benchmark that runs on both sides. {advice.SAME_TESTS if renamed else advice.ACCEPT}"
        found.require_comparison(results, self.lost, self.reference, fix)
        judged = [result.comparison for result in results if result.comparison]
        if count := sum(one.identical for one in judged):
            which = f"{count} of {len(judged)} items are" if count < len(judged) else "every item is"
            found.notices.append(
                f"{which} identical to {self.reference}, and needed no timing against it."
                " --alma-measure-all times identical items too."
            )
        found.notices += self._about_the_ref()

    def _about_the_ref(self) -> Generator[str]:
        repository, name = self._repository, self.reference
        if not repository.descends("HEAD", self._commit):
            yield (
                f"{name} is not an ancestor of HEAD{' in this shallow clone' * repository.is_shallow()}, so what it"
                f" gained since counts against this change. For their merge base, use --alma-against={name}..."
            )
        if not self._same_environment:
            return
        if repository.matches(self._commit):
            yield (
                f"{name} is the same code as the work tree, so commit {self._commit[:10]} was compared"
                " with itself. To gate a change, name the commit before it."
            )
        elif pins := repository.changed_pins(self._commit):
            yield (
                f"the dependencies in {listed(pins)} changed, but both sides shared the packages that are installed"
                " here. To compare those too, name the ref's own environment with --alma-against-python."
            )

    def _was_in_reach(self, nodeid: str) -> bool:
        if self.config.args_source is not pytest.Config.ArgsSource.ARGS or self.config.option.pyargs:
            return True
        # A file or folder that the ref lacks may be one of its own under a new name.
        renamed = any(not self._trees[0].redirect.moved(path).exists() for path, _ in self.selection.targets())
        return self.selection.is_targeted(nodeid) or (renamed and not self.selection.file_of(nodeid).exists())

    @cached_property
    def _trees(self) -> list[Tree]:
        """The ref as it is and, if we have other tests and were asked to, the ref with those."""
        root, commit = self._repository.root, self._commit
        if "trees" in self._shared:
            return [Tree(Redirect(root, Path(place)), commit, tuple(names)) for place, names in self._shared["trees"]]
        with options.as_usage_error("--alma-against: "):
            own = self._check_out()
            if self.config.option.alma_same_tests and (names := own.differing_tests(self.config)):
                return [own, self._check_out().with_files(names)]
        return [own]

    def _check_out(self) -> Tree:
        pool = self.session.pool
        return Tree.of(self._repository, self._commit, pool.new_folder("ref"), self.config, pool)
