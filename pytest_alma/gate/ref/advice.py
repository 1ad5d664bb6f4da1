"""What to do about a benchmark that could not be compared, by its cause."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

SAME_TESTS = "To measure the ref's code with this checkout's tests, add --alma-same-tests."
ACCEPT = "To merge this change without a comparison, add --alma-accept='*'."
BUILD = (
    "Name the command that builds it with --alma-against-build. If no commit changes it, as with a downloaded"
    " library, name it with --alma-share."
)
BUILD_IN_PLACE = (
    "Build it inside the work tree, and name that command with --alma-against-build. Or compare builds through"
    " stored results: --alma-baseline=PATH."
)
NO_WRITING = "the ref's tests may not write to the work tree"

_BY_CAUSE = {
    NO_WRITING: "Let the test write to tmp_path, or to a path relative to the project's files.",
    r"timed out after": "Raise the timeout setting.",
    r"No module named|ModuleNotFoundError": (
        "The ref runs in this Python environment. If that module is a package that it needs, install it, or name"
        " an environment that has it with --alma-against-python. If it is new in this change, the ref cannot run it."
    ),
    r"ImportError|AttributeError|unexpected keyword|positional argument": (
        "The ref's code does not offer what is called there. If a library changed, name the ref's own environment"
        " with --alma-against-python. If this change adds it, let the test work without it too."
    ),
    r"FileNotFoundError|No such file": (
        "The ref has its own committed files, and copies of the work tree's untracked ones. Create that file before"
        " pytest starts. If it is too large to copy, name it with --alma-share."
    ),
    r"\bgit\b.*exit status": (
        "The ref's folder is a git repository with this clone's history, branches and tags, and no remotes."
        " In a shallow clone, fetch what the command needs: `git fetch --unshallow --tags`."
    ),
    r"is skipped|Skipped|leaves it out|does not collect": (
        f"Meet the condition under which the ref leaves the test out. {SAME_TESTS}"
    ),
    r"exit code|was killed|exited with": "The ref crashes. Compare with a commit that runs.",
}


def for_left_out(left_out: Mapping[str, str]) -> str:
    """`left_out` says why each untracked path was not copied."""
    name, reason = next(iter(left_out.items()))
    return (
        f"The ref's checkout lacks {name} ({reason}). If its tests only read that, let them use it in place with"
        f" --alma-share={shlex.quote(name)}."
    )


def for_failure(reason: str) -> str:
    """The reason is all that is known: it is the last line of the ref's own error, in another process."""
    fitting = (text for pattern, text in _BY_CAUSE.items() if re.search(pattern, reason))
    return next(
        fitting, "The test is broken at the ref. Run it there to see why, or compare with a commit where it passes."
    )
