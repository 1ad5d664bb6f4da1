"""A saved model that generates text. Beside the runtime's options, its build records the transformers side."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from ..conversions.step import Backend
from . import generation_settings
from .engine import Engine
from .engine_as_model import AsModel, as_model
from .forms import Opening
from .manifest import Manifest


def described(config: Any, generation_config: Any, cache_length: int | None) -> dict[str, Any]:
    """Options for a build. They leave out where the model came from, since the folder is made to be handed on."""
    own = {name: value for name, value in json.loads(config.to_json_string(False)).items() if name != "_name_or_path"}
    decoding = generation_settings.stored(generation_config)
    return {"generation": {"config": own, "generation_config": decoding, "cache_length": cache_length}}


def opened(folder: Path, manifest: Manifest, opening: Opening) -> AsModel:
    import transformers

    (build,) = manifest.builds
    stored = build.options["generation"]
    generation_config = generation_settings.restored(stored["generation_config"])
    if manifest.file_format.only_weights:
        engine = _in_transformers(folder / build.file, opening, stored["cache_length"])
        opening.model.generation_config = generation_config  # the engine takes the decoder's start token from there
        return as_model(engine, opening.model.config, generation_config)
    config = transformers.CONFIG_MAPPING[stored["config"]["model_type"]].from_dict(stored["config"])
    options = {name: value for name, value in build.options.items() if name != "generation"}
    options["threads"] = opening.thread_count
    engine = manifest.file_format.opener.load()(folder / build.file, opening.device, **options)
    return as_model(engine, config, generation_config)


def _in_transformers(path: Path, opening: Opening, cache_length: int | None) -> Engine:
    from .transformers_engine import TransformersEngine

    model, edited = opening.model, Backend("pytorch.saved_weights", "filled").load()(path, opening)
    if edited is not model and model.config.is_encoder_decoder:  # under autocast, and `generate` calls it directly
        encoder = model.get_encoder()
        encoder.forward = torch.autocast(edited.device_type, edited.dtype, cache_enabled=False)(encoder.forward)
    return TransformersEngine(model, None if edited is model else edited, None, cache_length)
