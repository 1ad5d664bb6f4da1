"""transformers' `generate` on an engine's logits. Where it would only pick the likeliest token, the engine does."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from ..errors import UnsupportedInput
from .engine import Decoder, Engine, Greedy
from .token_rows import readable

_GENERATION: Any = transformers.GenerationMixin  # its annotations fit only transformers' own models
_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids")
# These only tell transformers how to get the same tokens sooner from a cache of its own.
_OF_ITS_CACHE = (
    *("cache_implementation", "cache_config", "max_cache_len", "compile_config", "prefill_chunk_size"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
)


class _Encoder(nn.Module):
    """The engine runs its own, so the prompt's tokens stand for their encoding."""

    def forward(self, input_ids: torch.Tensor, **_: Any) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=input_ids)  # type: ignore[arg-type]


class Driver(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    """It has no cache, so that each step gets the whole text. `start` is the decoder's start token in the engine."""

    _held: ExitStack
    _decoder: Decoder | None

    def __init__(self, engine: Engine, config: Any, start: int | None) -> None:
        config = copy.deepcopy(config)
        config._attn_implementation = "eager"
        super().__init__(config)
        self._engine, self._start = engine, start
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)

    def generate(self, *args: Any, **options: Any) -> Any:
        if options.get("assistant_model") is not None:
            raise _refusal("assistant_model")
        call = copy.copy(self)  # several callers may be here at once
        call._decoder, call._ends = None, []
        with ExitStack() as call._held:
            return _GENERATION.generate(call, *args, **options)

    def get_encoder(self, *_: Any, **__: Any) -> nn.Module:
        return _Encoder()

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, *_: Any, **kwargs: Any) -> dict[str, Any]:
        return {"text": input_ids, **kwargs}  # transformers looks for that name

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        text: torch.Tensor | None = None,
        encoder_outputs: Any = None,
        **_: Any,
    ) -> CausalLMOutput:
        if text is None:
            raise _refusal("guidance_scale, or anything else that calls the model within a step")
        if self._decoder is None:
            prompts = self._prompts(text, attention_mask, encoder_outputs)
            self._width = 1 if self.config.is_encoder_decoder else text.shape[1]
            ends = self._ends if text.shape[1] == self._width else ()
            decoding = self._engine.decoding(prompts, self._settings.max_length - self._width, ends)
            self._decoder = self._held.enter_context(decoding)
        logits = torch.from_numpy(self._decoder(text[:, self._width :].tolist()))
        return CausalLMOutput(logits=logits[:, None])  # type: ignore[arg-type]

    def _prepare_generation_config(self, *args: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        settings, inputs = _GENERATION._prepare_generation_config(self, *args, **options)
        if self.config.model_type != "gpt2":  # the others have no use for them
            inputs.pop("token_type_ids", None)
        if others := [name for name, value in inputs.items() if name not in _INPUTS and value is not None]:
            raise _refusal(others[0])
        vars(settings).update(dict.fromkeys(_OF_ITS_CACHE), use_cache=False)
        self._settings = settings
        return settings, inputs

    def _sample(  # type: ignore[override]
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        """Greedy decoding comes here too, with all that the call and the configuration ask for made into objects."""
        stops = [one for one in stopping_criteria if type(one) is not transformers.MaxLengthCriteria]
        ends = [token for one in stops if _is_end(one) for token in one.eos_token_id.flatten().tolist()]
        is_watched = streamer is not None or not all(map(_is_end, stops))
        rules = _rules(logits_processor, input_ids, ends)
        if not generation_config.return_dict_in_generate:
            self._ends = ends
        if (
            rules is None
            or generation_config.do_sample
            or generation_config.return_dict_in_generate
            or (is_watched and len(input_ids) > 1)  # an engine's rows need not keep step
            or (self.config.is_encoder_decoder and input_ids.shape[1] > 1)
        ):
            return _GENERATION._sample(
                self, input_ids, logits_processor, stopping_criteria, generation_config, streamer=streamer, **inputs
            )
        text = input_ids

        def watch(token: int) -> bool:
            nonlocal text
            text = torch.cat([text, text.new_tensor([[token]])], dim=1)
            if streamer is not None:
                streamer.put(torch.tensor([token]))
            return bool(stopping_criteria(text, None))

        most = max(stopping_criteria.max_length - input_ids.shape[1], 1)
        greedy = Greedy(most=most, ends=ends, on_token=watch if is_watched else lambda _: False, **rules)
        self._engine.write(
            self._prompts(input_ids, inputs.get("attention_mask"), inputs.get("encoder_outputs")), greedy
        )
        if streamer is not None:
            streamer.end()
        longest, padding = max(map(len, greedy.rows)), generation_config.pad_token_id
        filler = ends[:1] if padding is None else [int(padding)]
        new = torch.tensor([row + filler * (longest - len(row)) for row in greedy.rows], device=input_ids.device)
        return torch.cat([input_ids, new], dim=1)

    def _prompts(self, text: torch.Tensor, mask: torch.Tensor | None, encoded: Any) -> list[list[int]]:
        if self.config.is_encoder_decoder:
            if set(text[:, 0].tolist()) != {self._start}:
                raise UnsupportedInput(
                    f"this model's decoder starts at the token {self._start}. Put other tokens after that one in"
                    " decoder_input_ids, or save the model with another decoder_start_token_id."
                )
            readable(text, None, self.config, "decoder_input_ids")
            return readable(encoded.last_hidden_state, mask, self.config)
        if mask is not None and not bool(mask[:, -1].all()):
            raise UnsupportedInput('attention_mask ends in padding. To generate, pad with padding_side="left".')
        return readable(text, mask, self.config, with_gaps=True)


def _is_end(criterion: Any) -> bool:
    return type(criterion) is transformers.EosTokenCriteria


def _rules(processors: Sequence[Any], input_ids: torch.Tensor, ends: list[int]) -> dict[str, Any] | None:
    """Arguments of `Greedy` that do what these processors do, if there are any."""
    rules: dict[str, Any] = {"seen": [()] * len(input_ids), "least": 0}
    for one in processors:
        if type(one) is transformers.RepetitionPenaltyLogitsProcessor and "penalty" not in rules:
            skipped = torch.as_tensor(0 if one.prompt_ignore_length is None else one.prompt_ignore_length)
            rules["seen"] = [
                row[at:].tolist() for row, at in zip(input_ids, skipped.expand(len(input_ids)), strict=True)
            ]
            rules["penalty"] = one.penalty
        elif type(one) is transformers.MinLengthLogitsProcessor and one.eos_token_id.tolist() == ends:
            rules["least"] = max(rules["least"], one.min_length - input_ids.shape[1])
        elif type(one) is transformers.MinNewTokensLengthLogitsProcessor and one.eos_token_id.tolist() == ends:
            rules["least"] = max(rules["least"], one.prompt_length_to_skip + one.min_new_tokens - input_ids.shape[1])
        else:
            return None
    return rules


def _refusal(what: str) -> UnsupportedInput:
    return UnsupportedInput(
        f"an engine takes token ids and gives logits, so its generate cannot take {what}."
        " A folder of weights can, such as that of TORCHAO_INT8_WEIGHT_ONLY."
    )
