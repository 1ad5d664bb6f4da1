"""From tokenised prompts to the batches that are checked and timed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...errors import UsageError
from ...jobs import sampling
from ...jobs.calls import Call
from ...jobs.data import Data, Drawn
from ...results import units
from ...results.cautions import NOTE, QUESTIONABLE, Caution
from ...saved import generation_settings
from ...saved.engine import Tokens
from ...saved.token_rows import decoder_start, padded, visible
from ...settings import Settings
from ...worker.workload import Workload


def workload(data: Data, model: Any, settings: Settings, new_tokens: int) -> Workload:
    """Its calls are those of the model's `forward`, which is what the steps expect."""
    prompts, size = data.timing.batches, settings.batch_size if isinstance(settings.batch_size, int) else 1
    _require_fit([*prompts, *(data.calibration.batches if data.calibration else ())], model, new_tokens)
    starts = range(0, len(prompts), size)
    batches = [[prompts[(start + row) % len(prompts)] for row in range(size)] for start in starts]
    used = [batches[at] for at in sampling.spread([sum(map(len, one)) for one in batches], settings.max_batches)]
    cautions = []
    if len(used) < len(batches) or not data.timing.whole:
        among = f"{len(prompts):,}" if data.timing.whole else f"first {len(prompts):,}"
        cautions.append(Caution(NOTE, f"timed {len(used) * size} of the {among} prompts; max_batches sets how many"))
    if model.generation_config.use_cache is False:
        text = "the model has use_cache=False, so eager reads the whole text again for each token"
        cautions.append(Caution(QUESTIONABLE, f"{text}; set model.generation_config.use_cache = True"))
    if names := generation_settings.beyond_greedy(generation_settings.stored(model.generation_config)):
        text = f"timed without the model's own {', '.join(names)}, which a metric's model and a saved one apply"
        cautions.append(Caution(NOTE, text))
    return Workload(
        calls=[_call(batch, model) for batch in used],
        samples=[size * new_tokens] * len(used),
        batch_size=size,
        calibration=_calibration(data.calibration, model),
        cautions=cautions,
        binding=[],
        by_first_dimension=False,
        labels=tuple(_label(batch, new_tokens) for batch in used),
    )


def prompts_of(call: Call) -> list[list[int]]:
    return visible(call.kwargs["input_ids"], call.kwargs["attention_mask"])


def _call(batch: Sequence[Tokens], model: Any) -> Call:
    inputs = padded(batch, left=not model.config.is_encoder_decoder)
    if model.config.is_encoder_decoder:
        # Some text, so that a step that calibrates sees more of the decoder than its start.
        start = decoder_start(model.config, model.generation_config)
        inputs["decoder_input_ids"] = torch.nn.functional.pad(inputs["input_ids"][:, :-1], (1, 0), value=start)
    return Call((), inputs)


def _calibration(drawn: Drawn | None, model: Any) -> list[Call]:
    return [_call([drawn.batches[at]], model) for at in sampling.spread(drawn.sizes, 32)] if drawn else []


def _label(batch: Sequence[Tokens], new_tokens: int) -> str:
    shortest, longest = min(map(len, batch)), max(map(len, batch))
    lengths = f"{shortest} to {longest}" if shortest < longest else str(longest)
    return f"{units.counted(len(batch), 'prompt')} of {lengths} tokens, {new_tokens} new"


def _require_fit(prompts: Sequence[Tokens], model: Any, new_tokens: int) -> None:
    config = model.config.get_text_config()
    vocabulary = getattr(config, "vocab_size", None)
    if vocabulary and (odd := [token for prompt in prompts for token in prompt if not 0 <= token < vocabulary]):
        raise UsageError(
            f"a prompt has the token {odd[0]}, and the model knows only {vocabulary:,}. Pass the model's own tokenizer."
        )
    room, longest = getattr(config, "max_position_embeddings", None), max(map(len, prompts))
    # The last new token is never read.
    if room and not model.config.is_encoder_decoder and longest + new_tokens - 1 > room:
        raise UsageError(
            f"a prompt of {longest:,} tokens and {new_tokens:,} new ones do not fit the model's {room:,} positions."
            " Shorten the prompt, or lower max_new_tokens."
        )
