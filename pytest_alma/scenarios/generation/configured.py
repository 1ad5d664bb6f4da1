"""Agreement on the text that the model writes under its own generation_config, by the way that `load` writes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...saved import generation_settings
from ...saved.engine_as_model import as_model
from .requests import RunnableEngine

# What would make the text a matter of chance, of time or of a search, or change the form in which it comes back.
_SET_ASIDE = (
    *("do_sample", "num_beams", "num_return_sequences", "max_length", "max_time", "stop_strings", "token_healing"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "guidance_scale"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
    *("return_dict_in_generate", "output_attentions", "output_hidden_states", "output_scores", "output_logits"),
)

# For each step of a batch and each row, the tokens that share the top. A row has none after its end.
Picks = list[list[list[int]]]


def expected(runnable: RunnableEngine, configs: tuple[Any, Any], positions: int) -> list[Picks]:
    entries = _greedy(configs[1])
    if not generation_settings.beyond_greedy(entries):
        return []
    ends = generation_settings.ends(entries)

    def picks(position: int) -> Picks:
        steps, ended = Picks(), set[int]()

        def record(scores: torch.Tensor) -> torch.Tensor:
            tops = [(row == row.max()).nonzero()[:, 0].tolist() for row in scores]
            steps.append([[] if row in ended else top for row, top in enumerate(tops)])
            ended.update(row for row, top in enumerate(tops) if top[0] in ends)
            return scores

        _generate(runnable, configs, position, positions, record)
        return steps

    return list(map(picks, range(len(runnable.timed))))


def agreement(runnable: RunnableEngine, configs: tuple[Any, Any], right: list[Picks], positions: int) -> float:
    agreeing: list[bool] = []

    def compare(position: int) -> None:
        steps = iter(right[position])

        def force(scores: torch.Tensor) -> torch.Tensor:
            tops: list[list[int]] = next(steps, [[]] * len(scores))
            agreeing.extend(own in top for own, top in zip(scores.argmax(1).tolist(), tops, strict=True) if top)
            wanted = torch.tensor([top[:1] or [0] for top in tops], device=scores.device)
            return torch.zeros_like(scores).scatter_(1, wanted, 1)

        _generate(runnable, configs, position, positions, force)

    for position in range(len(right)):
        compare(position)
    return sum(agreeing) / len(agreeing)


def _greedy(generation_config: Any) -> dict[str, Any]:
    entries = generation_settings.stored(generation_config)
    return {name: value for name, value in entries.items() if name not in _SET_ASIDE}


def _generate(
    runnable: RunnableEngine,
    configs: tuple[Any, Any],
    position: int,
    new_tokens: int,
    last: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """`last` gets each step's scores after all of the configuration's own changes."""
    call = runnable.timed[position].call
    model = as_model(runnable.engine, configs[0], generation_settings.restored(_greedy(configs[1])))
    with runnable.explained(call):
        model.generate(
            call.kwargs["input_ids"],
            attention_mask=call.kwargs["attention_mask"],
            max_new_tokens=new_tokens,
            logits_processor=[lambda _, scores: last(scores)],
        )
