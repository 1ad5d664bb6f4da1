"""Put a tokenizer into a GGUF file, if llama.cpp then splits text as the tokenizer does."""

from __future__ import annotations

import json
import os
import random
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
from jinja2 import TemplateError

from ..shared.engines.files import tokens_by_id
from . import engine, gguf_file

# llama.cpp takes no pattern for splitting text into words, only the name of one that it has.
_SPLITTERS = ("gpt-2", "smollm", "qwen2", "llama-bpe", "tekken")
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_TEXTS = (
    "Hello, world! I'm sure they've said: \"WE'LL pay $1234567.89 (or 20%) on 2024-01-05\"... isn't it?",
    " one  two   three\tfour\n\nfive \n six\r\n\n\n    seven 8 99  100 ",
    "def camelCase(x_1):\n    return {'a': x_1[0]**2}  # HTTPServer\n\n/usr/bin/env\n",
    "Grüße aus Köln, ¿qué tal? Привет, мир. 你好世界。 こんにちは 🙂 ½",
)
_CHAT = ({"role": "user", "content": "Why is the sky blue?"},)


def verified(tokenizer: Any, config: Any, ends: list[int]) -> gguf_file.AddVocabulary:
    """`ends` are the model's end tokens."""
    for candidate in _candidates(tokenizer, config):
        if _splits_alike(candidate, tokenizer, config):
            return partial(_add_ends, candidate, [token for token in ends if token != tokenizer.eos_token_id])
    return lambda writer: writer.add_tokenizer_model("none")


def _add_ends(add_vocabulary: gguf_file.AddVocabulary, further: list[int], writer: Any) -> None:
    """Beside the tokenizer's own, llama.cpp's tools stop at the end of a turn and at the end of a message."""
    add_vocabulary(writer)
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), further, strict=False):
        add(token)


def _candidates(tokenizer: Any, config: Any) -> Iterator[gguf_file.AddVocabulary]:
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) > config.vocab_size:
        return
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    model, splitter = described["model"], json.dumps(described["pre_tokenizer"])
    if model["type"] != "BPE":
        return
    tokens = tokens_by_id(tokenizer, config.vocab_size)
    if "ByteLevel" in splitter and model["merges"]:
        # Each try takes a moment, so the likely ones go first.
        first = 1 if "Digits" in splitter else 2 if "Split" in splitter else 0
        for name in (*_SPLITTERS[first:], *_SPLITTERS[:first]):
            yield partial(_add_merges, tokenizer, tokens, model["merges"], name)
    elif _BYTES.issubset(tokens):
        for space_first in (True, False):
            yield partial(_add_scores, tokenizer, tokens, model["merges"], space_first)


def _add_merges(tokenizer: Any, tokens: list[str], merges: list[list[str]], splitter: str, writer: Any) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    _add_tokens(tokenizer, tokens, writer)


def _add_scores(tokenizer: Any, tokens: list[str], merges: list[list[str]], space_first: bool, writer: Any) -> None:
    """SentencePiece's way: of two neighbours that could merge, those with the better-scored result go first."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(space_first)
    _add_tokens(tokenizer, tokens, writer)


def _add_tokens(tokenizer: Any, tokens: list[str], writer: Any) -> None:
    known, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder

    def kind(number: int, token: str) -> gguf.TokenType:
        if token in _BYTES:
            return gguf.TokenType.BYTE
        if number in added:
            return gguf.TokenType.CONTROL if added[number].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL if token in known else gguf.TokenType.UNUSED

    writer.add_token_list(tokens)
    writer.add_token_types([int(kind(number, token)) for number, token in enumerate(tokens)])
    for role in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(number)
    framed = tokenizer.encode("a")
    writer.add_add_bos_token(framed[:1] == [tokenizer.bos_token_id])
    writer.add_add_eos_token(framed[-1:] == [tokenizer.eos_token_id])
    templates = tokenizer.chat_template
    if template := templates.get("default") if isinstance(templates, dict) else templates:
        writer.add_chat_template(template)


def _splits_alike(candidate: gguf_file.AddVocabulary, tokenizer: Any, config: Any) -> bool:
    with tempfile.TemporaryDirectory() as scratch, engine.captured_log():
        path = Path(scratch, "vocabulary.gguf")
        writer = gguf_file.described(path, config, candidate)
        gguf_file.start(writer)
        writer.close()
        parameters = llama_cpp.llama_model_default_params()
        parameters.vocab_only = True
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters)
        if not model:
            return False
        try:
            words = llama_cpp.llama_model_get_vocab(model)
            return all(
                _split(words, text, framed) == tokenizer.encode(text, add_special_tokens=framed)
                for text, framed in _trials(tokenizer)
            )
        finally:
            llama_cpp.llama_model_free(model)


def _trials(tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """Each text, and whether the tokenizer's start and end tokens go around it."""
    yield from ((text, True) for text in _TEXTS)
    ordinary = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.added_tokens_decoder))
    draw = random.Random(0)
    for _ in range(20):
        text = "".join(filter(str.isprintable, tokenizer.decode(draw.choices(ordinary, k=100))))
        yield unicodedata.normalize("NFC", f"A{text}"), True
    if tokenizer.chat_template:
        with suppress(TemplateError, ValueError):  # it may insist on other messages
            yield tokenizer.apply_chat_template(list(_CHAT), tokenize=False, add_generation_prompt=True), False


def _split(words: Any, text: str, framed: bool) -> list[int]:
    encoded = text.encode()
    room = (llama_cpp.llama_token * (3 * len(encoded) + 8))()
    count = llama_cpp.llama_tokenize(words, encoded, len(encoded), room, len(room), framed, True)
    return list(room[: max(count, 0)])
