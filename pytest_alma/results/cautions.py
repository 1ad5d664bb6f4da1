"""What a reader should know about a result. Decisions go by a caution's kind, and never by its words."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

# The timings' own spread, which the intervals already allow for.
NOISY = "noisy"
UNSTABLE = "unstable"
# Something besides the model took the machine's time.
DISTURBED = "disturbed"
# A search chose the batch size.
SEARCHED_BATCH_SIZE = "searched-batch-size"
# Ctrl-C ended the search for a conversion.
INTERRUPTED = "interrupted"
# The figure may not be the one that the user expects, for a reason that the user can remove.
QUESTIONABLE = "questionable"
# An error or a metric was measured on data that also shaped the conversion.
OPTIMISTIC = "optimistic"
# The model's own generation_config makes the saved model several times slower than the greedy decoding that was timed.
SLOWER_IN_USE = "slower-in-use"
# Some of the metric's calls went to other builds than the one that was checked, timed and saved.
FURTHER_BUILDS = "further-builds"
# The conversion that the row is named after runs under half of the call.
PARTIAL = "partial"
# Where --alma-save put the model and what it takes, or why it has no file.
SAVED = "saved"
NOT_SAVED = "not-saved"
ABOUT_FILES = (SAVED, NOT_SAVED)
DOUBTS = (QUESTIONABLE, OPTIMISTIC, SLOWER_IN_USE, PARTIAL, INTERRUPTED)
# Anything else that is worth knowing, such as a step's remark.
NOTE = "note"

WARNINGS = (NOISY, UNSTABLE, DISTURBED)


@dataclass(frozen=True)
class Caution:
    """`kind` is plain text, so that a file may hold kinds that this release does not know."""

    kind: str
    text: str


def notes(texts: Iterable[str]) -> tuple[Caution, ...]:
    return tuple(Caution(NOTE, text) for text in texts)


def of_kind(found: Iterable[Caution], kind: str) -> list[str]:
    """The words of those that have this kind."""
    return [caution.text for caution in found if caution.kind == kind]


def from_words(warnings: Iterable[str], stored_notes: Iterable[str]) -> tuple[Caution, ...]:
    """The cautions of a stored result that has only their words. These openings are those of released files."""
    return (
        *(Caution(SEARCHED_BATCH_SIZE if n.startswith("chose batch size") else NOTE, n) for n in stored_notes),
        *(Caution(next((k for k in (NOISY, UNSTABLE) if w.startswith(k)), DISTURBED), w) for w in warnings),
    )
