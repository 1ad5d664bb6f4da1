"""Read a git repository without changing it."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...errors import UsageError
from ...system import git
from ...system.git import GitError

_SUBMODULE_MODE = "160000"
_LINK_MODE = "120000"
_ALL_HISTORY = "all history with `git fetch --unshallow` (fetch-depth: 0 on GitHub Actions, GIT_DEPTH: 0 on GitLab)"
_PIN_LISTS = ("*requirements*.txt", "*requirements*.in", "requirements/*", "constraints*.txt", "environment*.y*ml")
_LOCKS = ("*.lock", "pylock*.toml", "conda-lock.yml", "Pipfile", ".python-version")
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_PIN = re.compile(r"""[\w.\]-]+ *(?:[=<>~!]=|[<>]|= *["'][~^<>=]+) *\d[\w.*+]*""")


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> Repository:
        try:
            return cls(Path(cls(folder).run("rev-parse", "--show-toplevel").rstrip("\n")).resolve())
        except GitError as error:
            raise UsageError(
                f"{folder} is not in a usable git repository ({error}). Run pytest in a clone, with its"
                " rootdir inside the clone, or compare with stored results: --alma-baseline=PATH."
            ) from None

    def run(self, *arguments: str) -> str:
        return git.run(self.root, *arguments)

    def names(self, command: str, *arguments: str) -> list[str]:
        return self.run(command, "-z", *arguments).split("\0")[:-1]

    def commit(self, ref: str) -> str:
        """`A...B` stands for the merge base, as in `git diff`."""
        if not ref.strip():
            raise UsageError("the ref is empty. Name a branch, tag or commit, such as origin/main.")
        if not ref.startswith(":/") and ".." in ref:
            return self._merge_base(ref)
        try:
            # In two steps, since a suffix would become part of a ref such as :/text.
            found = self.run("rev-parse", "--verify", "--quiet", "--end-of-options", ref).strip()
            return self.run("rev-parse", "--verify", "--quiet", f"{found}^{{commit}}").strip()
        except GitError:
            raise UsageError(self._unknown(ref)) from None

    def descends(self, commit: str, ancestor: str) -> bool:
        return self._succeeds("merge-base", "--is-ancestor", ancestor, commit)

    def is_shallow(self) -> bool:
        return self.run("rev-parse", "--is-shallow-repository").strip() == "true"

    def files(self, commit: str) -> list[str]:
        return self.names("ls-tree", "-r", "--name-only", commit)

    def present_files(self) -> list[str]:
        """Those of the work tree that are not ignored."""
        names = self.names("ls-files", "--cached", "--others", "--exclude-standard")
        return [name for name in dict.fromkeys(names) if (self.root / name).is_file()]

    def messages_since(self, commit: str) -> dict[str, str]:
        """By short hash. Without a common ancestor, all of history would count as new, so only HEAD does."""
        reach = [f"{commit}..HEAD"] if self._succeeds("merge-base", commit, "HEAD") else ["-1", "HEAD"]
        entries = self.names("log", "--no-show-signature", "--format=%h %B", *reach, "--")
        return {name: message for name, _, message in (entry.partition(" ") for entry in entries)}

    def matches(self, commit: str) -> bool:
        """Whether the tracked files are just as they are in the commit."""
        same_tree = len(set(self.run("rev-parse", f"{commit}^{{tree}}", "HEAD^{tree}").split())) == 1
        return same_tree and not self.run("status", "--porcelain", "--untracked-files=no")

    def changed_pins(self, commit: str) -> list[str]:
        """The files whose dependencies differ between the commit and the work tree."""
        committed, changed = set(self.files(commit)), []
        for name in sorted({*self.present_files(), *committed}):
            path, file = PurePosixPath(name), self.root / name
            if any(map(path.match, (*_PIN_LISTS, *_LOCKS, *PROJECT_FILES))):
                before = self.run("cat-file", "blob", f"{commit}:{name}") if name in committed else ""
                after = file.read_text(errors="surrogateescape") if file.is_file() else ""
                if _pins(before, path) != _pins(after, path):
                    changed.append(name)
        return changed

    def write_files(self, commit: str, target: Path, index: Path) -> None:
        """Through an index of its own: a worktree would be listed, and an archive obeys export-ignore."""
        target.mkdir(parents=True, exist_ok=True)
        index.unlink(missing_ok=True)
        git.run(self.root, "read-tree", commit, index=index)
        git.run(self.root, f"--work-tree={target}", "checkout-index", "--all", "--force", "--index", index=index)

    def lend_history(self, commit: str, target: Path, index: Path) -> None:
        """Make a folder of the commit's files a repository at that commit, which reads this one's objects."""
        questions = ("--show-object-format", "--git-path", "objects", "--git-path", "shallow")
        hashes, objects, shallow = self.run("rev-parse", *questions).splitlines()
        # The refs below are written as files, whatever format the user prefers.
        git.run(
            target, "-c", "init.defaultRefFormat=files", "init", "--quiet", "--template=", f"--object-format={hashes}"
        )
        own = target / ".git"
        (own / "objects/info/alternates").write_bytes(os.fsencode(self.root / objects))
        if self.is_shallow():
            shutil.copyfile(self.root / shallow, own / "shallow")
        kinds = ("refs/heads", "refs/remotes", "refs/tags")
        (own / "packed-refs").write_bytes(
            os.fsencode(self.run("for-each-ref", "--format=%(objectname) %(refname)", *kinds))
        )
        (own / "HEAD").write_text(f"{commit}\n")
        shutil.move(index, own / "index")

    def submodules(self, commit: str) -> dict[str, str]:
        """The commit of each submodule that is initialised here, by its path."""
        pinned = self._entries(commit, _SUBMODULE_MODE)
        return {path: one for path, one in pinned.items() if (self.root / path / ".git").exists()}

    def links(self, commit: str) -> list[str]:
        return list(self._entries(commit, _LINK_MODE))

    def _entries(self, commit: str, mode: str) -> dict[str, str]:
        lines = (line.partition("\t") for line in self.names("ls-tree", "-r", commit) if line.startswith(mode))
        return {path: head.split()[2] for head, _, path in lines}

    def _merge_base(self, ref: str) -> str:
        left, dots, right = ref.partition("...")
        if not dots:
            name = ref.partition("..")[0]
            raise UsageError(f"{ref!r} is a range of commits. For the commit that HEAD branched from, write {name}...")
        ends = [self.commit(end or "HEAD") for end in (left, right)]
        try:
            return self.run("merge-base", *ends).strip()
        except GitError:
            fix = f"This clone is shallow: fetch {_ALL_HISTORY}." if self.is_shallow() else "Name a commit instead."
            raise UsageError(f"{left or 'HEAD'} and {right or 'HEAD'} have no commit in common. {fix}") from None

    def _has(self, ref: str) -> bool:
        return self._succeeds("rev-parse", "--verify", "--quiet", "--end-of-options", ref)

    def _succeeds(self, *arguments: str) -> bool:
        try:
            self.run(*arguments)
        except GitError:
            return False
        return True

    def _unknown(self, ref: str) -> str:
        name = re.split("[~^]", ref)[0]
        suffix = ref.removeprefix(name)
        steps = sum(int(count or 1) for count in re.findall(r"~(\d*)", suffix)) + suffix.count("^")
        shallow = self.is_shallow()
        missing = f"this shallow clone does not have {ref!r}" if shallow else f"{ref!r} is not a commit in {self.root}"
        if suffix and self._has(name):
            if shallow:
                return f"{missing}. Fetch it with `git fetch --deepen={steps}`, or {_ALL_HISTORY}."
            return f"{missing}. {name} has no such ancestor (`git log {name}`)."
        remotes = self.run("remote").split()
        remote, _, branch = name.partition("/")
        if remote not in remotes:
            remote, branch = next(iter(remotes), "origin"), name
        if self._has(f"refs/remotes/{remote}/{name}"):
            return f"{ref!r} is not a commit in {self.root}. Did you mean '{remote}/{ref}'?"
        depth = f"--depth={steps + 1} " if shallow else ""
        fetch = f"`git fetch {depth}{remote} {branch}:refs/remotes/{remote}/{branch}`"
        if shallow:
            return f"{missing}. Fetch a branch with {fetch} and name it {remote}/{branch}{suffix}, or {_ALL_HISTORY}."
        return f"{missing}. Check its spelling (`git branch --all`), or run {fetch}."


def _pins(text: str, path: PurePosixPath) -> set[str]:
    lines = {line.partition("#")[0].strip() for line in text.splitlines()} - {""}
    return {pin for line in lines for pin in _PIN.findall(line)} if path.name in PROJECT_FILES else lines
