"""An engine in the shape of a transformers model, for a metric and for `load`."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedInput
from ..jobs import trees
from .engine import Engine
from .token_rows import decoder_start, readable

_IGNORED_LABEL = -100


def as_model(engine: Engine, config: Any, generation_config: Any) -> AsModel:
    """Its class has the architecture's name, which is how `transformers.pipeline` tells what a model is for."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as NAMES

    name = AsModel.__name__ if config.is_encoder_decoder else NAMES.get(config.model_type, AsModel.__name__)
    model: AsModel = type(name, (AsModel,), {"__module__": __name__})(engine, config, generation_config)
    return model


class AsModel(nn.Module):
    """An engine with the `generate` and the logits of a transformers model. `calls_made` counts both."""

    main_input_name = "input_ids"

    def __init__(self, engine: Engine, config: Any, generation_config: Any) -> None:
        super().__init__()
        self.engine, self.config, self.generation_config = engine, config, copy.deepcopy(generation_config)
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self.training = False
        self.calls_made = 0
        # For loops that ask a parameter for the model's device.
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)
        self._start = decoder_start(config, generation_config) if config.is_encoder_decoder else None

    def can_generate(self) -> bool:
        return True

    def generate(self, *args: Any, **options: Any) -> Any:
        """As transformers' own, under `generation_config`. Tensors come back on the device that they came from."""
        self.calls_made += 1
        driver = self._driver()
        home = next((one.device for one in (*args, *options.values()) if isinstance(one, torch.Tensor)), self.device)

        def placed(value: Any) -> Any:
            # A copy, since a compiled model cannot take the tensors of inference mode.
            return value.to(driver.device, copy=True) if isinstance(value, torch.Tensor) else value

        with torch.inference_mode(False), torch.no_grad():
            made = driver.generate(*map(placed, args), **{name: placed(value) for name, value in options.items()})
        return made if home == driver.device else trees.map_tensors(lambda tensor: tensor.to(home), made)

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
        texts = readable(input_ids, attention_mask, self.config)
        with torch.inference_mode(False), torch.no_grad():
            if self.config.is_encoder_decoder:
                logits = self._of_decoder(texts, decoder_input_ids, labels)
            else:
                logits = self._of_text(texts, torch.ones_like(input_ids) if attention_mask is None else attention_mask)
        logits, loss = logits.to(input_ids.device), None
        if labels is not None:
            given, wanted = (logits, labels) if self.config.is_encoder_decoder else (logits[:, :-1], labels[:, 1:])
            loss = nn.functional.cross_entropy(given.flatten(0, 1), wanted.flatten(), ignore_index=_IGNORED_LABEL)
        output = CausalLMOutput(loss=loss, logits=logits)  # type: ignore[arg-type]
        return output.to_tuple() if return_dict is False else output

    def _driver(self) -> Any:
        from .transformers_engine import TransformersEngine

        if isinstance(self.engine, TransformersEngine):
            return self.engine.driver(self.generation_config)
        driver = copy.copy(self._on_logits)
        driver.generation_config = self.generation_config
        return driver

    @cached_property
    def _on_logits(self) -> Any:
        from .engine_driver import Driver

        return Driver(self.engine, self.config, self._start)

    def _of_text(self, texts: list[list[int]], mask: torch.Tensor) -> torch.Tensor:
        if self.config.model_type == "gpt2" and not bool(mask[:, 0].all()):
            raise UnsupportedInput(
                'attention_mask begins with padding, which GPT-2 counts as positions. Pad with padding_side="right".'
            )
        # The last token of a continuation is never read, so any will do.
        rows = [self.engine.read(text[:1], [*text[1:], 0]) for text in texts]
        logits = rows[0].new_zeros(*mask.shape, rows[0].shape[1])
        logits[mask.bool().cpu()] = torch.cat(rows)
        return logits

    def _of_decoder(
        self, prompts: list[list[int]], decoder_input_ids: torch.Tensor | None, labels: torch.Tensor | None
    ) -> torch.Tensor:
        if decoder_input_ids is not None and set(decoder_input_ids[:, 0].tolist()) == {self._start}:
            texts = [[*row[1:], 0] for row in readable(decoder_input_ids, None, self.config, "decoder_input_ids")]
        elif decoder_input_ids is None and labels is not None:
            filled = labels.masked_fill(labels == _IGNORED_LABEL, self.config.pad_token_id)
            texts = readable(filled, None, self.config, "labels")
        else:
            raise UnsupportedInput("this model needs labels, or decoder_input_ids that begin with its start token.")
        return torch.stack([self.engine.read(*row) for row in zip(prompts, texts, strict=True)])
