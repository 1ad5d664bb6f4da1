"""Feed an engine the unconverted model's tokens, so that one early difference does not spoil the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import torch

from ...results import units
from ...saved import generation_settings
from ...saved.engine_as_model import as_model
from ...worker.observations import Check
from ...worker.timing.timers import Callers
from .batching import prompts_of
from .requests import RunnableEngine

Rows = list[list[int]]
_MOST_LOGITS = 2**27
_LEAST_POSITIONS = 8
# What would make the text a matter of chance, of time or of a search, or change the form in which it comes back.
_SET_ASIDE = (
    *("do_sample", "num_beams", "num_return_sequences", "max_length", "max_time", "stop_strings", "token_healing"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "guidance_scale"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
    *("return_dict_in_generate", "output_attentions", "output_hidden_states", "output_scores", "output_logits"),
)
# For each step of a batch and each row, the tokens that share the top. A row has none after its end.
Picks = list[list[list[int]]]


class Bounds(NamedTuple):
    """The divergence tells a broken trained model. The error tells an untrained one, whose logits are nearly flat."""

    divergence: float
    error: float


# docs/method/checks.md gives the figures on trained models that these lie between.
BOUNDS = {
    "fp64": Bounds(1e-5, 1e-3),
    "fp32": Bounds(1e-5, 1e-3),
    "tf32": Bounds(2e-3, 0.03),
    "fp16": Bounds(2e-3, 0.03),
    "bf16": Bounds(0.05, 0.15),
    "int8-weights": Bounds(0.1, 0.3),
    "int8": Bounds(0.6, 1),
    "fp8": Bounds(0.6, 1),
    "int4": Bounds(0.9, 1),
    "int2": Bounds(math.inf, math.inf),
}


class Expected(TypedDict):
    """For each call, the unconverted model's tokens, and its logits at as many of them as are compared.

    `configured` has its picks under its own generation_config, if that changes any.
    """

    tokens: list[Rows]
    logits: list[torch.Tensor]
    configured: list[Picks]


def bounds(precisions: Iterable[str | None], tolerance: float | None, *, has_judge: bool) -> Bounds:
    """With a judge, the user's own limit on a metric decides what rounding may cost."""
    if tolerance is not None:
        return Bounds(math.inf, tolerance)
    found = max(BOUNDS[precision or "fp32"] for precision in precisions)
    return Bounds(math.inf, max(found.error, 1)) if has_judge and found > BOUNDS["fp32"] else found


def expected(runnable: RunnableEngine, configs: tuple[Any, Any]) -> Expected:
    vocabulary = configs[0].get_text_config().vocab_size
    rows = (runnable.workload.batch_size or 1) * len(runnable.timed)
    positions = max(_LEAST_POSITIONS, _MOST_LOGITS // (rows * vocabulary))
    tokens = [_generated(runnable, position) for position in range(len(runnable.timed))]
    logits = [_followed(runnable, at, [row[:positions] for row in made]) for at, made in enumerate(tokens)]
    return Expected(tokens=tokens, logits=logits, configured=_configured_picks(runnable, configs, logits[0].shape[1]))


def check(runnable: RunnableEngine, right: Expected, limits: Bounds, callers: Callers | None, *, own: bool) -> Check:
    """`own` says that the engine is the unconverted model itself."""
    positions = right["logits"][0].shape[1]
    wanted = [[row[:positions] for row in rows] for rows in right["tokens"]]
    logits = right["logits"] if own else [_followed(runnable, at, rows) for at, rows in enumerate(wanted)]
    found = replace(compare(logits, right["logits"], limits), notes=tuple(_weaknesses(right, runnable.new_tokens)))
    if found.mismatch:
        return found
    known = {(at, repr(rows)): one for at, (rows, one) in enumerate(zip(wanted, logits, strict=True))}
    for at, made, how in _timed_answers(runnable, right["tokens"] if own else None, callers):
        rows = [row[:positions] for row in made]
        if (at, repr(rows)) not in known:
            known[at, repr(rows)] = _followed(runnable, at, rows)
        # A batch and a lone row round differently, by about as much as the engine differs from the original.
        allowed = min(limits.error, 0.5, 4 * (found.error or 0) + 0.05)
        if regret(known[at, repr(rows)], rows) > max(allowed, BOUNDS["fp32"].error):
            fault = "the tokens that were generated are not the likeliest by the model's own logits"
            return replace(found, mismatch=f"{how}{fault}")
    return found


def compare(actual: Sequence[torch.Tensor], right: Sequence[torch.Tensor], limits: Bounds) -> Check:
    """Each tensor has the logits of a batch. Adding a number to all of a position's logits changes nothing."""
    totals = torch.zeros(5, dtype=torch.float64)
    for given, wanted in zip(actual, right, strict=True):
        if given.shape != wanted.shape:
            return Check(None, f"the logits have the shape {tuple(given.shape)}, and not {tuple(wanted.shape)}")
        for one, other in zip(given.flatten(0, 1), wanted.flatten(0, 1), strict=True):
            if not all(logits.softmax(0).isfinite().all() for logits in (one, other)):
                side = "the" if other.softmax(0).isfinite().all() else "the unconverted model's"
                return Check(None, f"{side} logits hold NaN or infinity")
            totals += _at_one_position(one.double(), other.double())
    count, agreeing, divergence, distance, size = totals.tolist()
    error, divergence = math.sqrt(distance / max(size, 1e-300)), max(divergence / count, 0)
    if not math.isfinite(error + divergence):
        return Check(None, "the logits rule out tokens that the unconverted model allows")
    found = Check(error, None, (), "logits" if error else None, agreeing / count, divergence)
    if divergence > limits.divergence:
        fault = f"a KL divergence of {units.error(divergence)}, above the {limits.divergence:g} of this precision"
    elif error > limits.error:
        fault = f"an error of {units.error(error)} in the logits, above the tolerance of {limits.error:g}"
    else:
        return found
    return replace(
        found,
        mismatch=f"fed the unconverted model's tokens, it predicts {agreeing / count:.0%} of them, with {fault}."
        f" To accept that, set tolerance above its error of {units.error(error)}, or judge it by a metric",
    )


def regret(logits: torch.Tensor, tokens: Rows) -> float:
    """How far the worst row's tokens lie below the likeliest ones on average, in standard deviations of the logits."""
    chosen = logits.gather(2, torch.tensor(tokens)[..., None])[..., 0]
    spread = logits.where(logits.isfinite(), chosen[..., None]).std(dim=2).clamp(min=1e-30)
    return float(((logits.amax(dim=2) - chosen) / spread).nan_to_num(math.inf).mean(dim=1).max())


def _at_one_position(given: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    allowed = wanted > torch.finfo(torch.float16).min  # a model may mask part of its vocabulary
    agrees = wanted[given.argmax()] == wanted.max()  # in bfloat16, two tokens often share the top
    log_q, log_p = given.log_softmax(0)[allowed], wanted.log_softmax(0)[allowed]
    centred, difference = log_p - log_p.mean(), log_q - log_p
    distance = (difference - difference.mean()).square().sum()
    return torch.stack([torch.ones(()), agrees, -(log_p.exp() * difference).sum(), distance, centred.square().sum()])


def _timed_answers(
    runnable: RunnableEngine, alone: list[Rows] | None, callers: Callers | None
) -> Iterator[tuple[int, Rows, str]]:
    """What the very calls that are timed give, since `follow` may take another path."""
    count = len(runnable.timed)
    for at in range(count):
        yield at, alone[at] if alone else _generated(runnable, at), ""
    if callers:
        answers = callers.together(lambda caller: _generated(runnable, caller % count))
        yield from ((at % count, made, f"with {callers.count} callers at once, ") for at, made in enumerate(answers))


def _weaknesses(right: Expected, new_tokens: int) -> Iterator[str]:
    if (positions := right["logits"][0].shape[1]) < new_tokens:
        yield f"only the first {positions} new tokens of each prompt were checked"
    rows = [row for made in right["tokens"] for row in made]
    if new_tokens >= _LEAST_POSITIONS and all(len(set(row)) <= 2 for row in rows):
        yield "the model repeats itself after these prompts, so the agreement says little; use other prompts"


def _generated(runnable: RunnableEngine, position: int) -> Rows:
    request = runnable.timed[position]
    with runnable.explained(request.call):
        rows: Rows = request.ready()()
    return rows


def _followed(runnable: RunnableEngine, position: int, rows: Rows) -> torch.Tensor:
    with runnable.explained():
        return torch.stack(runnable.engine.follow_all(prompts_of(runnable.timed[position].call), rows))


def _configured_picks(runnable: RunnableEngine, configs: tuple[Any, Any], positions: int) -> list[Picks]:
    """For the text that the model writes under its own generation_config, by the way that `load` writes it."""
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


def configured_agreement(runnable: RunnableEngine, configs: tuple[Any, Any], expected: Expected) -> float:
    right, positions = expected["configured"], expected["logits"][0].shape[1]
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
