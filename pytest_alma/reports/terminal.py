"""The ranked table, as text."""

from collections.abc import Sequence

from ..results import Result


def render(results: Sequence[Result], width: int = 80) -> list[str]:
    return [
        f"{r.nodeid} {r.status} {r.throughput} {r.speedup} {r.output_error} {r.reason} {r.evidence} {r.notes} {r.warnings} {r.peak_memory} {r.total_elapsed_time}"
        for r in results
    ]
