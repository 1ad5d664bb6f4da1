"""Run CTranslate2's converter on a model in memory, and give it what it would leave out."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from ctranslate2.converters import TransformersConverter

from ..shared.engines import architectures
from ..shared.engines.vocabulary import tokens_by_id


def write(path: Path, stock: Any, tokenizer: Any, *, compute_type: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stock.config.save_pretrained(scratch)
        converted = Path(
            _Converter(scratch, stock, tokenizer).convert(f"{scratch}/converted", quantization=compute_type)
        )
        tokenizer.save_pretrained(path.parent)
        for file in converted.iterdir():
            shutil.move(file, path.with_name(file.name))


class _Converter(TransformersConverter):  # type: ignore[misc]
    def __init__(self, config_folder: str, stock: Any, tokenizer: Any) -> None:
        super().__init__(config_folder)
        self._stock, self._tokenizer = stock, tokenizer

    def load_model(self, *_: Any, **__: Any) -> Any:
        """With copies of the weights, since the converter scales them in place."""
        for weight in self._stock.parameters():
            weight.data = weight.data.to("cpu", copy=True)
        return self._stock

    def load_tokenizer(self, *_: Any, **__: Any) -> Any:
        """The runtime takes tokens by name, so every id needs one, and each special role a token that exists."""
        tokens = tokens_by_id(self._tokenizer, self._stock.config.vocab_size)
        own = {role: getattr(self._tokenizer, role) for role in ("bos_token", "eos_token", "unk_token", "pad_token")}
        spare = own["eos_token"] if own["eos_token"] in tokens else tokens[0]
        return SimpleNamespace(
            get_vocab=lambda: {token: number for number, token in enumerate(tokens)},
            convert_ids_to_tokens=tokens.__getitem__,
            **{role: token if token in tokens else spare for role, token in own.items()},
        )

    def _load(self) -> Any:
        spec, config = super()._load(), self._stock.config
        if config.model_type in architectures.LLAMA_FAMILY:
            for layer in spec.decoder.layer:
                # Some loaders assume the usual size, and a specification refuses new attributes.
                vars(layer.self_attention)["head_dim"] = np.int32(architectures.head_size(config))
        else:
            spec.config.layer_norm_epsilon = config.layer_norm_epsilon
        return spec
