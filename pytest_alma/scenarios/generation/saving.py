"""Write the engine's files or the converted weights with the tokenizer, and prove that they give the same logits."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from ...conversions.chain import Conversion
from ...conversions.step import Backend
from ...errors import ConversionError
from ...jobs.job import Job
from ...saved import generators, relatives
from ...saved import loading as saved_loading
from ...saved.engine import Engine
from ...saved.forms import Names, NoFile, SavedForm
from ...saved.manifest import FORMATS, Build
from ...worker import loading, saving, self_checking
from ...worker.observations import ModelFiles
from . import checking
from .batching import prompts_of
from .generating import Generating
from .requests import RunnableEngine

_COMPARED_TOKENS = 8


def draft(job: Job, conversion: Conversion, runnable: RunnableEngine, configs: tuple[Any, Any]) -> ModelFiles:
    from ...saved.transformers_engine import TransformersEngine

    context = runnable.converted.variants[0].context

    def write(folder: Path) -> None:
        form = _form(conversion, runnable)
        file, only_weights = FORMATS[form.format].file, FORMATS[form.format].only_weights
        folder.mkdir()
        form.write(folder / file, Names((), ()))
        if only_weights and hasattr(Generating.of(context).tokenizer, "save_pretrained"):
            Generating.of(context).tokenizer.save_pretrained(folder)
        options = {**form.options, **generators.described(*configs, getattr(runnable.engine, "cache_length", None))}
        settings = json.dumps(options["generation"]["generation_config"], indent=2)
        (folder / "generation_config.json").write_bytes(settings.encode())
        written = saving.seal(folder, conversion, form, context, [Build(file, (), (), options)])
        fresh = loading.fresh_model(job, context.device, ()) if only_weights else None
        saved = saved_loading.opened(folder, written, fresh).engine
        _require_same_logits(saved, runnable)
        # On the CPU, since a GPU may have no room for a third copy.
        original = TransformersEngine(loading.fresh_model(job, torch.device("cpu"), ()))
        prompt = prompts_of(runnable.workload.calls[0])[0]
        self_checking.add_for_generator(folder, saved, original, prompt, runnable.new_tokens, context.report.precision)

    return saving.attempt(job, write)


def _form(conversion: Conversion, runnable: RunnableEngine) -> SavedForm:
    (variant,), steps = runnable.converted.variants, relatives.working_steps(conversion)
    offered = variant.context.saved_form
    if isinstance(offered, SavedForm) and isinstance(variant.model, Engine) and isinstance(steps[-1].convert, Backend):
        return offered
    others = [step for step in steps if not relatives.edits_weights(step) and step.name != "STATIC_CACHE"]
    if others:
        raise NoFile(relatives.without_a_file(others[-1]))
    if not variant.context.edits:
        raise NoFile("the model still has your own code and weights")
    form: SavedForm = Backend("pytorch.saved_weights", "form_of").load()(variant.model, variant.context)
    return form


def _require_same_logits(saved: Engine, runnable: RunnableEngine) -> None:
    prompts = prompts_of(runnable.workload.calls[0])[:1]
    tokens = runnable.engine.generate(prompts, min(runnable.new_tokens, _COMPARED_TOKENS), lambda: None)
    given, wanted = ([torch.stack(engine.follow_all(prompts, tokens))] for engine in (saved, runnable.engine))
    # The same kernels on the same weights, so even a half type has no rounding to allow for.
    if checking.compare(given, wanted, checking.BOUNDS["fp32"]).mismatch:
        raise ConversionError("the model could not be saved: its file does not give the logits that were measured")
