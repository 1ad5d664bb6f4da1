"""Quality without labels: how far a model answers as the original does, in the terms of its task."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar

import torch

from ..checking.outputs import comparing
from ..jobs.calls import Call
from ..results import DEFAULT_ERROR_BUDGET, units
from ..search.fitness import DEFAULT_AGREEMENT
from ..system import torch_state
from . import kinds
from .pooling import Pooling
from .sources import Source

_LEAST_FOR_A_MEAN = 8


class Measure:
    """Reads answers from a model's outputs, and compares them. This one takes the outputs as they are.

    `least` is the default limit. At most `most_samples` are worth their time or their memory.
    """

    least: ClassVar[float] = 1 - DEFAULT_ERROR_BUDGET
    most_samples: ClassVar[float] = 60

    def answers(self, outputs: Any, call: Call) -> list[Any]:
        return [comparing.snapshot(outputs)]

    def agreement(self, given: Sequence[Any], right: Sequence[Any]) -> float:
        check = comparing.compare(zip(given, right, strict=True), math.inf)
        return 0.0 if check.mismatch or check.error is None else max(0.0, 1 - check.error)

    def doubt(self, right: Sequence[Any], least: float) -> str | None:
        """Why these answers cannot show that a model is within the limit."""
        return None

    def in_words(self, value: float, samples: str) -> str:
        return f"an output error of {units.error(1 - value)} on {samples}"

    def lines(self) -> list[str]:
        """Code that gets the answers from `model` and `inputs`."""
        return ["outputs = model(**inputs)"]


class Tokens(Measure):
    """The scenario of generation and the last check measure this themselves."""

    least = DEFAULT_AGREEMENT

    def in_words(self, value: float, samples: str, steps: str = "the") -> str:
        return f"the same next token at {_percent(value)} of {steps} steps after {samples}"


@dataclass(frozen=True)
class Labels(Measure):
    """A sample agrees only if all of its labels do, since most tokens and most of `several` labels are just empty."""

    several: bool = False
    per_token: bool = False
    least, most_samples = 0.98, math.inf

    def answers(self, outputs: Any, call: Call) -> list[Any]:
        labels = outputs.logits > 0 if self.several else outputs.logits.argmax(-1)
        if self.per_token and "attention_mask" in call.kwargs:
            labels = [row[mask == 1] for row, mask in zip(labels, call.kwargs["attention_mask"], strict=True)]
        return [tuple(row.flatten().tolist()) for row in labels]

    def agreement(self, given: Sequence[Any], right: Sequence[Any]) -> float:
        return fmean(one == other for one, other in zip(given, right, strict=True))

    def doubt(self, right: Sequence[Any], least: float) -> str | None:
        if too_few := _too_few(len(right), _needed(least), "samples"):
            return too_few
        counts = Counter(map(frozenset, right) if self.per_token else right)
        is_one_sided = max(counts.values()) >= least * len(right)
        return "the original gives nearly all samples the same label" if is_one_sided else None

    def in_words(self, value: float, samples: str) -> str:
        return f"the same label for {_percent(value)} of {samples}"

    def lines(self) -> list[str]:
        if self.several:
            return ["chosen = model(**inputs).logits > 0  # for each of model.config.id2label"]
        return ["labels = model(**inputs).logits.argmax(-1)  # model.config.id2label has their names"]


class Scores(Measure):
    """What a reranker or a regressor gives. Only their differences matter, so the error is relative to their spread."""

    most_samples = 320

    def answers(self, outputs: Any, call: Call) -> list[Any]:
        return list(outputs.logits.double())

    def agreement(self, given: Sequence[Any], right: Sequence[Any]) -> float:
        actual, expected = torch.stack(list(given)), torch.stack(list(right))
        # Equal scores still leave room for float32's rounding.
        spread = max((expected - expected.mean(0)).norm(), 1e-3 * expected.norm())
        return max(0.0, 1 - float(((actual - expected).norm() / spread).nan_to_num(1)))

    def doubt(self, right: Sequence[Any], least: float) -> str | None:
        return _too_few(len(right), _LEAST_FOR_A_MEAN, "samples")

    def in_words(self, value: float, samples: str) -> str:
        return f"an error of {units.error(1 - value)} of the scores' spread for {samples}"

    def lines(self) -> list[str]:
        return ["scores = model(**inputs).logits"]


@dataclass(frozen=True)
class Cosine(Measure):
    """Without a `pooling`, the model has its own."""

    pooling: Pooling | None
    least, most_samples = 0.99, 320

    def answers(self, outputs: Any, call: Call) -> list[Any]:
        if self.pooling is None:
            return list(outputs.pooler_output.flatten(1).clone())
        states = outputs.last_hidden_state
        return list(self.pooling(states, call.kwargs.get("attention_mask", torch.ones(states.shape[:2]))).clone())

    def agreement(self, given: Sequence[Any], right: Sequence[Any]) -> float:
        cosines = torch.cosine_similarity(torch.stack(list(given)).double(), torch.stack(list(right)).double())
        return float(cosines.nan_to_num(0).mean())

    def doubt(self, right: Sequence[Any], least: float) -> str | None:
        if too_few := _too_few(len(right), _LEAST_FOR_A_MEAN, "samples"):
            return too_few
        is_alike = self.agreement([torch.stack(list(right)).mean(0)] * len(right), right) >= least
        return "the original's embeddings are all within that cosine of their mean" if is_alike else None

    def in_words(self, value: float, samples: str) -> str:
        return f"a mean cosine of {math.floor(value * 1e4 + 1e-3) / 1e4:g} for {samples}"

    def lines(self) -> list[str]:
        return self.pooling.lines() if self.pooling else ["embeddings = model(**inputs).pooler_output.flatten(1)"]


@dataclass(frozen=True)
class Words(Measure):
    """One minus the word error rate, with the original's text as the truth. Case and punctuation do not count."""

    processor: Any
    generates: bool
    least, most_samples = 0.98, math.inf

    def answers(self, outputs: Any, call: Call) -> list[Any]:
        ids = getattr(outputs, "sequences", outputs) if self.generates else outputs.logits.argmax(-1)
        texts = self.processor.batch_decode(ids, skip_special_tokens=self.generates)
        return [re.findall(r"[\u3040-\u9fff]|[\w']+", text.casefold()) for text in texts]

    def agreement(self, given: Sequence[Any], right: Sequence[Any]) -> float:
        return max(0.0, 1 - sum(map(_edits, given, right)) / max(1, sum(map(len, right))))

    def doubt(self, right: Sequence[Any], least: float) -> str | None:
        return _too_few(sum(map(len, right)), _needed(least), "words")

    def in_words(self, value: float, samples: str) -> str:
        return f"the same words for {_percent(value)} of those in {samples}"

    def lines(self) -> list[str]:
        if self.generates:
            return ["texts = processor.batch_decode(model.generate(**inputs), skip_special_tokens=True)"]
        return ["texts = processor.batch_decode(model(**inputs).logits.argmax(-1))"]


@dataclass(frozen=True)
class Agreement:
    """A metric: how far a model gives the original's `answers` to these `calls`, from 0 to 1."""

    measure: Measure
    calls: list[Call]
    answers: list[Any]

    def __call__(self, model: Callable[..., Any]) -> float:
        given = [answer for call in self.calls for answer in answers_of(model, self.measure, call)]
        return self.measure.agreement(given, self.answers)


def answers_of(model: Callable[..., Any], measure: Measure, call: Call) -> list[Any]:
    with torch.no_grad(), torch_state.random_state_kept():
        torch_state.seed()
        return measure.answers(call.on(model), call)


def measure_for(source: Source, first_outputs: Callable[[], Any]) -> Measure:
    task, config = source.task, source.config
    if task is kinds.TEXT_GENERATION:
        return Tokens()
    if task is kinds.SPEECH:
        return Words(source.processor, config.is_encoder_decoder)
    if task is kinds.EMBEDDINGS and source.medium == kinds.TEXT:
        return Cosine(source.pooling or Pooling())
    if task is kinds.EMBEDDINGS:
        is_pooled = getattr(first_outputs(), "pooler_output", None) is not None
        return Cosine(None) if is_pooled and not any("pooler" in name for name in source.untrained) else Measure()
    if task is kinds.OTHER:
        return Measure()
    if config.num_labels < 2 or config.problem_type == "regression":
        return Measure() if task is kinds.TOKEN_CLASSIFICATION else Scores()
    return Labels(config.problem_type == "multi_label_classification", task is kinds.TOKEN_CLASSIFICATION)


def _needed(least: float) -> int:
    """With fewer answers, not even one may differ, and having none says little."""
    return math.ceil(round(1 / max(1 - least, 0.01), 6))


def _too_few(count: int, needed: int, what: str) -> str | None:
    return f"the last check has {count} {what}, and needs {needed}" if count < needed else None


def _edits(given: Sequence[str], right: Sequence[str]) -> int:
    """Levenshtein's distance."""
    row = list(range(len(right) + 1))
    for count, word in enumerate(given, start=1):
        above, row = row, [count]
        for at, other in enumerate(right):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def _percent(share: float) -> str:
    """Rounded down, so that a miss never looks like the limit or like all."""
    return f"{math.floor(share * 1000 + 1e-6) / 10:g}%"
