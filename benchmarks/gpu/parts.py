"""The parts of `./dev gpu`, most valuable first. Each is one pytest run. docs/gpu.md says how to add one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import ROOT, rows


@dataclass(frozen=True)
class Part:
    """`select(again)` gives pytest's arguments, or none if nothing is left to run.

    A `parallel` part uses xdist. It must not fill the GPU, and may judge speed only through the `alma` fixture, which
    makes the other items wait. A `benchmark` keeps only its latest run, so that a table's figures belong together.
    """

    name: str
    select: Callable[[bool], list[str]]
    parallel: bool = False
    benchmark: bool = False


def _marked(*, backends: bool) -> list[str]:
    """Only the files that have GPU tests, since the others import packages that the machine may lack."""
    files = [path.relative_to(ROOT) for path in sorted(ROOT.glob("tests/**/test_*.py")) if _has_gpu_tests(path)]
    return ["-m", "gpu", *(path.as_posix() for path in files if ("backends" in path.parts) == backends)]


def _has_gpu_tests(path: Path) -> bool:
    return "pytest.mark.gpu" in path.read_text()


def _benchmark(name: str, *, parallel: bool = False) -> Part:
    return Part(name, lambda _: [f"benchmarks/gpu/bench_{name}.py"], parallel=parallel, benchmark=True)


PARTS = {
    part.name: part
    for part in (
        Part("tests", lambda _: _marked(backends=False)),
        Part("backends", lambda _: _marked(backends=True), parallel=True),
        Part("examples", lambda _: ["examples", "--alma-max-time=0.2"], parallel=True),
        Part(rows.PART, rows.arguments, parallel=True),
        _benchmark("fidelity"),
        _benchmark("gate"),
        _benchmark("speedup", parallel=True),
        _benchmark("shipping"),
    )
}
