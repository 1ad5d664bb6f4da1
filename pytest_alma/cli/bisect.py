"""`pytest-alma bisect GOOD [BAD] -- PYTEST_ARGS`."""

from __future__ import annotations

import argparse

from ..errors import UsageError
from ..reports.text import printable

HELP = "Find the commit that made a benchmark slower."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] GOOD [BAD] [-- PYTEST_ARGS]"
    parser.epilog = "PYTEST_ARGS select this checkout's benchmarks, and may set --alma-max-regression and the like."
    parser.add_argument("good", metavar="GOOD", help="a commit at which the benchmark is fast")
    parser.add_argument("bad", metavar="BAD", nargs="?", default="HEAD", help="a later, slow one (default: HEAD)")
    parser.set_defaults(passed_on=[])


def run(arguments: argparse.Namespace) -> int:
    import pytest

    from ..gate.bisect.plugin import Bisection

    bisection = Bisection(arguments.good, arguments.bad)
    # pytest would warn that this package is imported already, and no assertion runs here.
    status = pytest.main([*arguments.passed_on, "--assert=plain"], plugins=[bisection])
    if bisection.error:
        raise bisection.error
    if status != pytest.ExitCode.OK or bisection.answer is None:
        raise UsageError(f"the search did not reach its end, since pytest exited with status {int(status)}.")
    print(*map(printable, bisection.answer.lines), sep="\n")
    return 0 if bisection.answer.commit else 1
