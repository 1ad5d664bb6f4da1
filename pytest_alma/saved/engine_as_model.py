"""An engine in the shape of a transformers model, for a metric and for `load`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..errors import UsageError
from .engine import Engine
from .token_rows import decoder_start, visible

_IGNORED_LABEL = -100
# The arguments of `generate` that greedy decoding allows, each with the values that ask for nothing else.
_GREEDY: dict[str, tuple[Any, ...]] = {
    "do_sample": (False, None),
    "num_beams": (1, None),
    "num_return_sequences": (1, None),
    "repetition_penalty": (1, None),
    "return_dict_in_generate": (False, None),
}
_WITHOUT_EFFECT = ("temperature", "top_k", "top_p", "use_cache", "token_type_ids")


class AsModel(nn.Module):
    """An engine with the greedy `generate` and the logits of a transformers model. `calls_made` counts both."""

    def __init__(self, engine: Engine, config: Any, generation_config: Any) -> None:
        super().__init__()
        self.engine, self.config, self.generation_config = engine, config, generation_config
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self.training = False
        self.calls_made = 0
        # For loops that ask a parameter for the model's device.
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)

    def generate(
        self, input_ids: torch.Tensor | None = None, attention_mask: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        """A row ends after its end token, and is padded from there."""
        self.calls_made += 1
        input_ids = options.pop("inputs", input_ids)
        if input_ids is None:
            raise UsageError("generate needs input_ids.")
        count = self._new_tokens(input_ids, options)
        ends = self._option("eos_token_id", options)
        ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
        padding = self._option("pad_token_id", options)
        if options.get("min_new_tokens") in (0, None, count):
            ends = [] if options.pop("min_new_tokens", None) else ends
        for name, value in options.items():
            if name not in _WITHOUT_EFFECT and value not in _GREEDY.get(name, ()):
                raise UsageError(
                    f"a converted model decodes greedily, so its generate cannot take {name}={value!r:.40}."
                )
        with torch.inference_mode(False), torch.no_grad():
            rows = self.engine.generate(visible(input_ids, attention_mask), count, lambda: None)
        rows = [row[: next((at + 1 for at, token in enumerate(row) if token in ends), count)] for row in rows]
        filler = next(iter(ends), 0) if padding is None else padding
        new = input_ids.new_tensor([row + [filler] * (max(map(len, rows)) - len(row)) for row in rows])
        start = torch.full_like(input_ids[:, :1], self._start) if self.config.is_encoder_decoder else input_ids
        return torch.cat([start, new], dim=1)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        labels: torch.Tensor | None = None,
        decoder_input_ids: torch.Tensor | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
    ) -> Any:
        """The logits, which are zeros at padding, and with `labels` the loss."""
        from transformers.modeling_outputs import CausalLMOutput

        self.calls_made += 1
        with torch.inference_mode(False), torch.no_grad():
            if self.config.is_encoder_decoder:
                logits = self._of_decoder(visible(input_ids, attention_mask), decoder_input_ids, labels)
            else:
                logits = self._of_text(input_ids, attention_mask)
        logits, loss = logits.to(input_ids.device), None
        if labels is not None:
            given, wanted = (logits, labels) if self.config.is_encoder_decoder else (logits[:, :-1], labels[:, 1:])
            loss = nn.functional.cross_entropy(given.flatten(0, 1), wanted.flatten(), ignore_index=_IGNORED_LABEL)
        output = CausalLMOutput(loss=loss, logits=logits)  # type: ignore[arg-type]
        return output.to_tuple() if return_dict is False else output

    @property
    def _start(self) -> int:
        return decoder_start(self.config, self.generation_config)

    def _option(self, name: str, options: dict[str, Any]) -> Any:
        return options.pop(name, getattr(self.generation_config, name, None))

    def _new_tokens(self, input_ids: torch.Tensor, options: dict[str, Any]) -> int:
        is_own_length = "max_length" in options and "max_new_tokens" not in options
        count, length = self._option("max_new_tokens", options), self._option("max_length", options)
        if length and (is_own_length or not count):
            count = length - (1 if self.config.is_encoder_decoder else input_ids.shape[1])
        if not count or count < 1:
            raise UsageError("generate needs max_new_tokens of at least 1.")
        return int(count)

    def _of_text(self, input_ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        # The last token of a continuation is never read, so any will do.
        rows = [self.engine.read(text[:1], [*text[1:], 0]) for text in visible(input_ids, mask)]
        logits = rows[0].new_zeros(*input_ids.shape, rows[0].shape[1])
        logits[torch.ones(input_ids.shape, dtype=torch.bool) if mask is None else mask.bool().cpu()] = torch.cat(rows)
        return logits

    def _of_decoder(
        self, prompts: list[list[int]], decoder_input_ids: torch.Tensor | None, labels: torch.Tensor | None
    ) -> torch.Tensor:
        if decoder_input_ids is not None and bool((decoder_input_ids[:, 0] == self._start).all()):
            texts = [[*row[1:], 0] for row in decoder_input_ids.tolist()]
        elif decoder_input_ids is None and labels is not None:
            texts = labels.masked_fill(labels == _IGNORED_LABEL, self.config.pad_token_id).tolist()
        else:
            raise UsageError("this model needs labels, or decoder_input_ids that begin with its start token.")
        return torch.stack([self.engine.read(*row) for row in zip(prompts, texts, strict=True)])
