"""A call makes a fixed number of tokens for a batch of prompts. It counts them, and its logits are compared."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...conversions.chain import Conversion
from ...errors import ConversionError, UsageError
from ...jobs.data import Data
from ...jobs.job import Job
from ...saved.engine import Engine
from ...saved.engine_as_model import as_model
from ...worker import models
from ...worker.context import Context
from ...worker.converting import Converted
from ...worker.observations import Check, ModelFiles
from ...worker.timing.timers import Callers
from ...worker.workload import Workload
from ..scenario import Scenario
from . import batching, checking, saving
from .generating import Generating
from .prompts import PromptData
from .requests import RunnableEngine


class Generation(Scenario[RunnableEngine]):
    def mode(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def prepare(self, model: Any, data: Data, device: torch.device) -> Workload:
        # A wrapper passes attributes on, and its `generate` would go around a step that wraps or compiles it.
        if not hasattr(type(model), "can_generate") or not model.can_generate():
            advice = " Pass model.merge_and_unload(), or model.get_base_model() to keep LoRA's layers unmerged."
            raise UsageError(
                "alma.generate takes a transformers model that can generate, as AutoModelForCausalLM or"
                f" AutoModelForSeq2SeqLM loads it, and not {_named(model)}."
                + (advice if hasattr(model, "get_base_model") else "")
            )
        if model.main_input_name != "input_ids":
            raise UsageError(
                f"alma.generate feeds a model text, and this one takes {model.main_input_name}."
                " Use alma(model.generate, ...), with a conversion that can time a plain call."
            )
        assert isinstance(data, PromptData)
        new_tokens = data.new_tokens
        workload = batching.workload(data, model.eval(), self.settings, new_tokens)
        longest = max(call.kwargs["input_ids"].shape[1] for call in workload.calls) + new_tokens
        self._generating = Generating(model, data.tokenizer, longest, workload.batch_size or 1, new_tokens)
        self._configs = model.config, model.generation_config
        self._native_precision = models.native_precision(model, ())
        return workload

    def brief(self, job: Job) -> Generating:
        return self._generating

    def runnable(self, converted: Converted, workload: Workload) -> RunnableEngine:
        (variant,), generating = converted.variants, self._generating
        made: Any = variant.model
        engine = made if isinstance(made, Engine) else self._in_transformers(made, variant.context, workload)
        generating.model = None  # an engine with its own copy of the weights no longer needs these
        return RunnableEngine(converted, workload, engine, generating.new_tokens)

    def expected(self, runnable: RunnableEngine, tolerance: float) -> checking.Expected:
        return checking.expected(runnable, self._configs)

    def check(
        self, runnable: RunnableEngine, expected: checking.Expected | None, tolerance: float, callers: Callers | None
    ) -> Check:
        context = runnable.converted.variants[0].context
        precisions = self._native_precision, context.report.precision
        bounds = checking.bounds(precisions, self.settings.tolerance, has_judge=context.inputs.quality is not None)
        right = expected or self.expected(runnable, tolerance)
        found = checking.check(runnable, right, bounds, callers, own=expected is None)
        if found.mismatch or not expected or not expected["configured"]:
            return found
        # Greedy text that repeats itself is easy to agree on, and is not what the model will write.
        agreement = checking.configured_agreement(runnable, self._configs, expected)
        return replace(found, token_agreement=min(agreement, found.token_agreement or 0))

    def draft(self, job: Job, conversion: Conversion, runnable: RunnableEngine) -> ModelFiles:
        return saving.draft(job, conversion, runnable, self._configs)

    def for_metric(self, runnable: RunnableEngine) -> nn.Module:
        return as_model(runnable.engine, *self._configs)

    def _in_transformers(self, made: Any, context: Context, workload: Workload) -> Engine:
        from transformers import GenerationMixin

        from ...saved.transformers_engine import TransformersEngine

        generating = self._generating
        # A wrapper may pass attributes on, so only the class tells a model of its own.
        model: Any
        model, forward = (made, None) if isinstance(made, GenerationMixin) else (generating.model, made)
        length = generating.new_tokens if model.config.is_encoder_decoder else generating.longest - 1
        engine = TransformersEngine(model, forward, generating.for_prompt, length if generating.static_cache else None)

        def verify(_: object) -> str:
            cache = engine.cache_after(batching.prompts_of(workload.calls[0])[0])
            if "Static" not in type(cache).__name__:
                raise ConversionError(f"generate used {_named(cache) if cache else 'no cache'}, and no static one")
            return f"generate used a {type(cache).__name__} of {length} tokens"

        if generating.static_cache:
            context.verify(verify)
        return engine


def _named(thing: Any) -> str:
    return "a method or function" if isinstance(thing, models.Method | models.Function) else f"a {type(thing).__name__}"


SCENARIO = Generation
