"""A model with its task and its processor, from a Hugging Face name or folder, or from the user's function."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import UsageError, one_line
from . import kinds, pooling
from .extra import require
from .factories import Factory
from .kinds import IMAGES, SOUND, TEXT, Task
from .pooling import Pooling

_MEDIA_BY_INPUT = {"input_ids": TEXT, "pixel_values": IMAGES, "input_features": SOUND, "input_values": SOUND}
# transformers would ask a service of the hub's to convert a model that has no safetensors file.
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DISABLE_SAFETENSORS_CONVERSION": "1"}


@dataclass(frozen=True)
class Source:
    """`medium` is what the model takes, if that is known. `example` is an input that the user's function gave.

    The weights are loaded only when `model` is read, so that a fault in the data shows before a long download.
    `untrained` then names those that its files lack.
    """

    name: str
    task: Task
    make: Callable[[], Any]
    medium: str | None = None
    processor: Any = None
    config: Any = None
    pooling: Pooling | None = None
    factory: Factory | None = None
    example: Any = None
    untrained: Collection[str] = ()

    @cached_property
    def model(self) -> Any:
        model = self.make()
        owner = getattr(model, "__self__", model)
        if isinstance(owner, nn.Module):
            owner.eval()
        return model

    @property
    def is_stock(self) -> bool:
        """Whether its class is one of transformers' own, so that a folder can hold it without any code."""
        return self.config is not None and type(self.model).__module__.startswith("transformers.models.")


def find(given: str, task: Task | None, *, trust_remote_code: bool) -> Source:
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if given.endswith(".py") or given.rpartition(":")[0].endswith(".py"):
        return _of_factory(Factory.named(given), task)
    path = Path(given).expanduser()
    if path.is_file():
        raise UsageError(f"{given} is a file. Pass the model's folder, or FILE.py:FUNCTION with code that loads it.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise UsageError(f"{given} has no config.json. Pass a folder that save_pretrained wrote, or FILE.py:FUNCTION.")
    if not path.is_dir() and (path.anchor or given.startswith((".", "~")) or len(path.parts) not in (1, 2)):
        raise UsageError(f"there is no folder {given!r}. Pass a Hugging Face name, a folder or FILE.py:FUNCTION.")
    return _pretrained(str(path) if path.is_dir() else given, task, trust_remote_code)


def _pretrained(name: str, task: Task | None, trusts: bool) -> Source:
    require("transformers")
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with _explained(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusts)
        lookup = partial(transformers.utils.cached_file, name, _raise_exceptions_for_missing_entries=False)
        pooled = pooling.declared(name, lookup) if task in (None, kinds.EMBEDDINGS) else None
    architecture = next(iter(config.architectures or ()), None)
    task = task or (kinds.EMBEDDINGS if pooled else kinds.of(config, architecture))
    if task is kinds.EMBEDDINGS and {"text_config", "vision_config"} <= set(config.sub_configs):
        raise UsageError(
            f"{name} has one encoder for texts and one for images. Pass FILE.py:FUNCTION with a function that returns"
            " one of them, such as CLIPVisionModelWithProjection, and its processor."
        )
    loader, untrained = _loader(name, task, config, architecture, trusts), set[str]()

    def make() -> Any:
        with _explained(name):
            # Most CPUs only emulate the half types that a model may be stored in, which would flatter any conversion.
            model, report = loader.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=trusts, output_loading_info=True
            )
        untrained.update(report["missing_keys"])
        if missing := sorted(filter(_is_needed, untrained)):
            raise UsageError(
                f"{name} has no weights for {missing[0]}, so as a model for {task.name} it would answer at random."
                " Pass one that was trained for this task, or another --task."
            )
        return model

    medium = task.medium or _medium_of(transformers.MODEL_MAPPING.get(type(config), None))
    if medium is None:
        return Source(name, kinds.OTHER, make, config=config)
    processor = _processor(name, task, medium, trusts)
    return _of_transformers(Source(name, task, make, medium, processor, config, pooled, untrained=untrained))


def _is_needed(weight: str) -> bool:
    """An encoder does without its pooler, and only training puts a learned vector in place of masked input."""
    return not (weight.startswith("pooler.") or weight.endswith(("masked_spec_embed", "mask_token")))


def _loader(name: str, task: Task, config: Any, architecture: str | None, trusts: bool) -> Any:
    import transformers

    if getattr(config, "auto_map", None) and not trusts and not hasattr(transformers, architecture or ""):
        raise _needs_trust(name)
    if task is not kinds.OTHER:
        return getattr(transformers, kinds.auto_class(kinds.head_of(task, config, architecture) or _head(task, config)))
    own = (auto for auto, path in getattr(config, "auto_map", {}).items() if path.endswith(f".{architecture}"))
    found: Any = getattr(transformers, next(own, architecture or ""), None)
    if not hasattr(found, "from_pretrained"):
        raise UsageError(f"the config.json of {name} does not say what it is for. Pass --task.")
    return found


def _head(task: Task, config: Any) -> str:
    """The first of a task's heads is for an encoder with a decoder, if it has two."""
    return (task.heads or ("",))[0 if getattr(config, "is_encoder_decoder", False) else -1]


def _medium_of(model: Any) -> str | None:
    """Of a transformers model, or its class. A repository's own class is taken to read text."""
    return _MEDIA_BY_INPUT.get(str(getattr(model, "main_input_name", "input_ids")))


def _processor(name: str, task: Task, medium: str, trusts: bool) -> Any:
    import transformers

    require(*["PIL"] * (medium == IMAGES))
    with _explained(name):
        found = getattr(transformers, kinds.processor_class(task, medium)).from_pretrained(
            name, trust_remote_code=trusts
        )
    # For a folder without a tokenizer's files, transformers makes one that knows only its special tokens.
    if medium == TEXT and len(found) <= len(found.all_special_tokens):
        raise UsageError(f"{name} has no tokenizer. Save one into it with tokenizer.save_pretrained.")
    return found


def _of_transformers(source: Source) -> Source:
    """Its tokenizer then cuts a text where the model would fail or its own library cuts it, also once it is saved."""
    if source.medium == TEXT and source.processor is not None and source.task is not kinds.TEXT_GENERATION:
        # RoBERTa and its kin count positions from after their padding token.
        unused = 2 if getattr(source.config, "pad_token_id", None) == 1 else 0
        positions = getattr(source.config, "max_position_embeddings", None) or 0
        is_set = source.processor.model_max_length <= positions
        limits = (None if is_set else positions - unused, source.pooling and source.pooling.longest)
        known = (limit for limit in limits if limit and limit > 0)
        source.processor.model_max_length = min([source.processor.model_max_length, *known])
    return source


def _of_factory(factory: Factory, task: Task | None) -> Source:
    made = factory()
    model, companion = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not callable(model) or inspect.isclass(model):
        raise UsageError(
            f"{factory} returned a {type(model).__name__}. Return the model, alone or with one more thing:"
            " its tokenizer or processor, or an example of its input."
        )
    processor, example = (companion, None) if callable(companion) else (None, companion)
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(model, transformers.PreTrainedModel)):
        if task not in (None, kinds.OTHER):
            raise UsageError("--task is for models of transformers. Leave it out, and all outputs are compared.")
        return Source(str(factory), kinds.OTHER, lambda: model, None, processor, factory=factory, example=example)
    task = task or kinds.of(model.config, type(model).__name__)
    medium = task.medium or _medium_of(model)
    if processor is None and task in (kinds.TEXT_GENERATION, kinds.SPEECH):
        raise UsageError(f"a model for {task.name} needs its tokenizer or processor. Let {factory} return both.")
    source = Source(str(factory), task, lambda: model, medium, processor, model.config, None, factory, example)
    return _of_transformers(source) if hasattr(processor, "save_pretrained") else source


def _needs_trust(name: str) -> UsageError:
    return UsageError(f"{name} needs code from its own repository. If you trust that, pass --trust-remote-code.")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _needs_trust(name) from None
        raise UsageError(f"transformers cannot load {name}: {one_line(error)}") from error
