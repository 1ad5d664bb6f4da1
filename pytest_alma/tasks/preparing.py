"""`pytest_alma.prepare`: a model's name and a file of data, as what `alma.run` takes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checking.outputs.reference import Reference
from ..errors import UsageError, one_line, suggestion
from ..jobs import sampling
from ..jobs.calls import Call
from ..probes.metric.examples import varying
from ..system import clock
from . import kinds, media, sources
from .agreement import Agreement, Measure, answers_of, measure_for
from .media import Medium
from .sources import Source


class _Uses(NamedTuple):
    """Of each five samples in a row, by their position."""

    choosing: Sequence[int] = (0, 3)
    unseen: Sequence[int] = (1, 4)
    calibrating: Sequence[int] = (2,)


# A recording has many words to judge by, and tuning transcribes those that choose again for each graph.
_USES_OF_RECORDINGS = _Uses(choosing=(0,), unseen=(1, 3, 4))
_CYCLE = 5
CHOOSING_PROMPTS = 2
_MOST_BATCHES = 32
# Noise can make a transcriber go on until its limit.
_MOST_HEARD_TOKENS = {True: 128, False: 8}


@dataclass(frozen=True)
class Prepared:
    """A model with its data, divided by use. Pass `model`, `batches`, `calibration` and `agreement` to `alma.run`.

    A model that generates text has `prompts` and `tokenizer` instead, for `alma.generate`.
    """

    source: Source
    medium: Medium
    samples: list[Any]
    has_data: bool

    @property
    def model(self) -> Any:
        """The model, or its `generate` method if it transcribes with one."""
        return self.source.model.generate if self.transcribes else self.source.model

    @property
    def tokenizer(self) -> Any:
        return self.source.processor

    @property
    def prompts(self) -> list[Any]:
        """Each text is a user's message, if the tokenizer has a chat template."""
        return self._as_prompts(self.samples[CHOOSING_PROMPTS:] or self.samples)

    @property
    def prompts_to_choose_by(self) -> list[Any]:
        return self._as_prompts(self.samples[:CHOOSING_PROMPTS])

    @property
    def generates(self) -> bool:
        return self.source.task is kinds.TEXT_GENERATION

    @cached_property
    def batches(self) -> list[Call]:
        """Those to check and time."""
        return self._batches(self._uses.choosing)

    @property
    def calibration(self) -> list[Call]:
        """Batches of other samples."""
        return self._batches(self._uses.calibrating)

    @cached_property
    def agreement(self) -> Agreement:
        """A metric from 0 to 1: how far a model answers as the original does."""
        calls = self._for_a_metric(self._uses.choosing)
        # A build takes any size only in the dimensions that it has seen to vary.
        for call in sorted((one.calls[0] for one in self.extremes), key=sampling.size_of):
            seen = [*calls, self.batches[0]]
            if varying([*seen, call]) != varying(seen):
                calls.append(call)
        return self._agreement(calls)

    @cached_property
    def unseen(self) -> Agreement:
        """The same metric, on samples that nothing else here holds."""
        return self._agreement(self._for_a_metric(self._uses.unseen))

    @cached_property
    def measure(self) -> Measure:
        return measure_for(self.source, lambda: self._agreement([self._call(self.samples[:1])], _AsItIs()).answers[0])

    @property
    def unseen_count(self) -> int:
        return len(self._share(self._uses.unseen))

    @cached_property
    def extremes(self) -> list[Reference]:
        """The outputs for the smallest and largest inputs, as far as the original takes them."""
        found = []
        # Generated ids go their own way after one difference, and have no length to get wrong.
        with suppress(Exception):  # the user's own processor need not take them either
            for call in () if self.transcribes else self.medium.extremes(self.samples):
                with suppress(Exception), torch.no_grad():
                    found.append(Reference(self.model, [call]))
        return found

    def seconds_to_generate(self, prompt: Sequence[int], new_tokens: int) -> float:
        """Estimated from a few tokens. The first call is slow, and does not count."""

        def seconds(row: Sequence[int], count: int) -> float:
            ids, start = torch.tensor([row], device=self.model.device), clock.now()
            options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "num_beams": 1}
            self.model.generate(ids, attention_mask=torch.ones_like(ids), num_return_sequences=1, **options)
            return clock.now() - start

        try:
            seconds(prompt[:1], 1)
            return seconds(prompt, 1) + seconds(prompt[:1], 4) / 4 * (new_tokens - 1)
        except Exception as error:
            raise UsageError(f"the unconverted model cannot generate: {one_line(error)}") from error

    def seconds_per_sample(self) -> float:
        """From the second call, since the first one is slow."""
        some = self.samples[: self.medium.together]
        self._agreement([self._call(some[:1])])
        start = clock.now()
        self._agreement([self._call(some)])
        return (clock.now() - start) / len(some)

    @property
    def transcribes(self) -> bool:
        return self.source.task is kinds.SPEECH and bool(self.source.config.is_encoder_decoder)

    @property
    def _uses(self) -> _Uses:
        return _USES_OF_RECORDINGS if self.source.task is kinds.SPEECH else _Uses()

    def _as_prompts(self, samples: list[Any]) -> list[Any]:
        is_chat = bool(getattr(self.tokenizer, "chat_template", None))
        return [[{"role": "user", "content": one}] if is_chat and isinstance(one, str) else one for one in samples]

    def _share(self, positions: Sequence[int]) -> list[Any]:
        return [one for at, one in enumerate(self.samples) if at % _CYCLE in positions] or self.samples

    def _batches(self, positions: Sequence[int]) -> list[Call]:
        share, size = self._share(positions), self.medium.batch_size
        starts = range(0, max(len(share) - size, 0) + 1, size)[:_MOST_BATCHES]
        return [self._call([share[at % len(share)] for at in range(start, start + size)]) for start in starts]

    def _for_a_metric(self, positions: Sequence[int]) -> list[Call]:
        share, size = self._share(positions), self.medium.together
        if isinstance(self.medium, media.Text):
            share = sorted(share, key=lambda sample: len(repr(sample)))  # less padding takes less time
        if self.transcribes and len(share) < size:
            share = share * size  # or no call would show that the batch size varies
        return [self._call(share[start : start + size]) for start in range(0, len(share), size)]

    def _call(self, samples: Sequence[Any]) -> Call:
        try:
            return self._completed(self.medium.call(samples))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"the model's tokenizer or processor raised {one_line(error)}") from error

    def _completed(self, call: Call) -> Call:
        limit = {"max_new_tokens": _MOST_HEARD_TOKENS[self.has_data]} if self.transcribes else {}
        return Call(call.args, call.kwargs | limit)

    def _agreement(self, calls: list[Call], measure: Measure | None = None) -> Agreement:
        model, measure = self.model, measure or self.measure
        try:
            return Agreement(measure, calls, [one for call in calls for one in answers_of(model, measure, call)])
        except Exception as error:
            raise UsageError(
                f"the unconverted model raised {one_line(error)}. {self._what_it_got(calls[0])}"
            ) from error

    def _what_it_got(self, call: Call) -> str:
        if not self.has_data and self.source.example is None:
            return "Its input was made up. Pass --data, or let a function return (model, example)."
        if call.arrays() and (self.tokenizer is not None or isinstance(self.medium, media.Tensors)):
            return f"It was called on {call.shapes()}."
        return (
            f"It was called on a list of {self.medium.plural}. Return (model, function) to make its input from those."
        )


class _AsItIs(Measure):
    def answers(self, outputs: Any, call: Call) -> list[Any]:
        return [outputs]


def prepare(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    columns: Sequence[str] = (),
    batch_size: int = 1,
    samples: int | None = None,
    trust_remote_code: bool = False,
) -> Prepared:
    """Load a model and its data as `pytest-alma optimize` does, whose flags these arguments are.

    At most `samples` of the data are used. They are chosen by their content, so every run takes the same ones.
    """
    if task is not None and task not in kinds.TASKS:
        raise UsageError(f"there is no task {task!r}.{suggestion(task, kinds.TASKS)} Use {', '.join(kinds.TASKS)}.")
    path = None if data is None else Path(data).expanduser()
    if path is not None and not (str(data) and path.exists()):
        raise UsageError(f"there is no file or folder {str(data)!r}. Check the path of the data.")
    if columns and not (path and path.is_file()):
        raise UsageError("--column names a column of a table. Pass that file with --data.")
    source = sources.find(os.fspath(model), kinds.TASKS[task] if task else None, trust_remote_code=trust_remote_code)
    medium = media.of(source, path, batch_size)
    found = medium.read(path, [columns] if isinstance(columns, str) else columns) if path else medium.generated()
    if not found:
        raise UsageError(f"{path} is empty. Give it some samples of what the model gets in use.")
    return Prepared(source, medium, found[: samples or media.MOST_SAMPLES], has_data=path is not None)
