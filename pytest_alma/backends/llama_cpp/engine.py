"""Generate with llama.cpp's C interface. The package's `Llama` class has no batches, and reuses a prompt's cache."""

from __future__ import annotations

import io
import logging
import os
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch

from ...errors import ConversionError, UsageError, suggestion
from ...saved.engine import FIRST_ROOM, Decoder, Engine, Tokens
from ..shared.engines import batches
from ..shared.engines.architectures import Limit

NAME = "llama.cpp"
MOST_ROWS: int = llama_cpp.llama_max_parallel_sequences()
_CACHE_STEP = 256  # it rounds each row's cache up to this
_ALL_LAYERS = 2**15
_SET_HERE = ("n_ctx", "n_batch", "n_seq_max", "n_threads", "n_threads_batch")
_LOGGER = logging.getLogger("llama-cpp-python")

# Without a level, the package prints hundreds of lines for each model.
_LOGGER.setLevel(_LOGGER.level or logging.CRITICAL)
llama_cpp.llama_backend_init()


def require_options(options: Mapping[str, Any]) -> None:
    known = [field[0] for field in llama_cpp.llama_context_params._fields_ if field[0] not in _SET_HERE]
    for name in options:
        if name not in known:
            raise UsageError(
                f"{name} is no field of llama_context_params that a step can set.{suggestion(name, known)}"
            )


class LlamaCpp(Engine):
    """The weights are shared, and each caller takes a session with a key-value cache of its own."""

    def __init__(
        self, path: Path, device: torch.device, threads: int, limit: Sequence[Any] | None, parameters: Mapping[str, Any]
    ) -> None:
        on_gpu = device.type == "cuda"
        wanted = llama_cpp.llama_model_default_params()
        wanted.n_gpu_layers = _ALL_LAYERS if on_gpu else 0
        if on_gpu:
            wanted.split_mode = llama_cpp.LLAMA_SPLIT_MODE_NONE
            wanted.main_gpu = batches.gpu_index(device)
        with captured_log() as log:
            self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), wanted)
        if not self._model:
            raise ConversionError(f"{NAME} could not load the file: {complaint(log)}")
        self._idle: list[_Session] = []
        weakref.finalize(self, _free, self._model, self._idle)
        self._limit = Limit(*limit or ())
        # A build for a GPU would send it the prompt's matmuls even with no layer there.
        parameters = {"n_threads": threads, "n_threads_batch": threads, "op_offload": on_gpu, **parameters}
        words = llama_cpp.llama_model_get_vocab(self._model)
        self._vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(words)
        self._new_session = partial(_Session, self._model, self._vocabulary_size, parameters=parameters)
        self.has_vocabulary: bool = llama_cpp.llama_vocab_type(words) != llama_cpp.LLAMA_VOCAB_TYPE_NONE
        self.bits_per_weight = 8 * llama_cpp.llama_model_size(self._model) / llama_cpp.llama_model_n_params(self._model)
        types = re.findall(r"- type +(\w+): +(\d+) tensors", log.getvalue())
        self.tensor_types = Counter({name: int(count) for name, count in types})
        offloaded = re.search(r"offloaded (\d+)/(\d+) layers to GPU", log.getvalue())
        self.offloaded_layers = (int(offloaded[1]), int(offloaded[2])) if offloaded else (0, 0)

    def reserve(self, callers: int, rows: int, length: int) -> None:
        """So that no timed call has to make a session."""
        self._idle += [self._new_session(rows, length) for _ in range(callers)]

    def generate(self, prompts: Sequence[Tokens], new_tokens: int, on_step: Callable[[], object]) -> list[list[int]]:
        if len(prompts) > MOST_ROWS:
            return batches.in_pieces(self, MOST_ROWS, prompts, new_tokens, on_step)
        with self._session(len(prompts), max(map(len, prompts)) + new_tokens - 1) as session:
            steps = [session.start(prompts).argmax(1).tolist()]
            on_step()
            for _ in range(new_tokens - 1):
                steps.append(session.step(steps[-1]).argmax(1).tolist())
                on_step()
        return [list(row) for row in zip(*steps, strict=True)]

    def follow(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        logits = np.empty((len(continuation), self._vocabulary_size), np.float32)
        with self._session(1, len(prompt) + len(continuation) - 1) as session:
            logits[:1] = session.start([prompt])
            for place, token in enumerate(continuation[:-1], start=1):
                logits[place] = session.step([token])[0]
        return torch.from_numpy(logits)

    def read(self, prompt: Tokens, continuation: Tokens) -> torch.Tensor:
        text = [*prompt, *continuation[:-1]]
        with self._session(1, len(text)) as session:
            return torch.from_numpy(session.start([text], outputs=len(continuation)).copy())

    @contextmanager
    def decoding(self, prompts: Sequence[Tokens], new_tokens: int, ends: Collection[int] = ()) -> Iterator[Decoder]:
        with ExitStack() as stack:
            pieces = [prompts[start : start + MOST_ROWS] for start in range(0, len(prompts), MOST_ROWS)]
            room = min(new_tokens, FIRST_ROOM)
            decoders = [self._decoder(piece, room, stack.enter_context(ExitStack())) for piece in pieces]
            yield batches.joined(decoders, MOST_ROWS)

    def _decoder(self, prompts: Sequence[Tokens], room: int, held: ExitStack) -> Decoder:
        session: _Session | None = None
        cached: list[list[int]] = []

        def decode(rows: Sequence[Tokens]) -> Any:
            nonlocal session, cached
            texts = [[*prompt, *row] for prompt, row in zip(prompts, rows, strict=True)]
            longest, before, cached = max(map(len, texts)), cached, texts
            self._limit.require(longest)
            if session and longest <= session.length:
                kept = list(map(batches.still_cached, before, texts))
                return session.go_on(kept, [text[count:] for text, count in zip(texts, kept, strict=True)])
            held.close()
            length = longest + max(room - 1, len(rows[0]))
            session = held.enter_context(self._session(len(texts), min(length, self._limit.tokens)))
            return session.start(texts)

        return decode

    @contextmanager
    def _session(self, rows: int, length: int) -> Iterator[_Session]:
        self._limit.require(length)
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session(rows, length)
        if rows > session.rows or length > session.length:
            rows, length = max(rows, session.rows), max(length, session.length)
            session.close()
            session = self._new_session(rows, length)
        try:
            yield session
        finally:
            self._idle.append(session)


class _Session:
    """A llama.cpp context for `rows` sequences of `length` tokens. Logits last until its next call."""

    def __init__(self, model: Any, vocabulary_size: int, rows: int, length: int, parameters: Mapping[str, Any]) -> None:
        self.rows, self.length = rows, -(-length // _CACHE_STEP) * _CACHE_STEP
        wanted = llama_cpp.llama_context_default_params()
        wanted.n_seq_max, wanted.n_ctx, wanted.n_batch = rows, rows * self.length, rows * self.length
        for name, value in parameters.items():
            setattr(wanted, name, value)
        self._context = llama_cpp.llama_init_from_model(model, wanted)
        if not self._context:
            raise ConversionError(
                f"{NAME} failed to allocate a context for {rows} rows of {self.length} tokens, or to use its options"
            )
        self._batch = llama_cpp.llama_batch_init(rows * self.length, 0, 1)
        self._vocabulary_size = vocabulary_size
        self._ends: list[int] = []

    def start(self, prompts: Sequence[Tokens], outputs: int = 1) -> Any:
        """Forget everything, and give the logits after each prompt's last `outputs` tokens."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._ends = [0] * len(prompts)
        return self._decode(prompts, outputs)

    def step(self, tokens: Sequence[int]) -> Any:
        return self._decode([(token,) for token in tokens])

    def go_on(self, kept: Sequence[int], rows: Sequence[Tokens]) -> Any:
        """Give the logits after these tokens, which follow the first `kept` ones of their row."""
        for row, count in enumerate(kept):
            if count < self._ends[row]:
                llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), row, count, -1)
                self._ends[row] = count
        return self._decode(rows)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def _decode(self, rows: Sequence[Tokens], outputs: int = 1) -> Any:
        batch, at = self._batch, 0
        tokens, positions, counts, owners, wanted = batch.token, batch.pos, batch.n_seq_id, batch.seq_id, batch.logits
        for row, new in enumerate(rows):
            for position, token in enumerate(new, start=self._ends[row]):
                tokens[at], positions[at], counts[at], owners[at][0], wanted[at] = token, position, 1, row, False
                at += 1
            for place in range(at - outputs, at):
                wanted[place] = True
            self._ends[row] += len(new)
        batch.n_tokens = at
        if status := llama_cpp.llama_decode(self._context, batch):
            raise ConversionError(f"{NAME} could not decode {at} tokens, and gave the status {status}")
        shape = (len(rows) * outputs, self._vocabulary_size)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)


def _free(model: Any, sessions: list[_Session]) -> None:
    for session in sessions:
        session.close()
    llama_cpp.llama_model_free(model)


@contextmanager
def captured_log() -> Iterator[io.StringIO]:
    """The log is where llama.cpp says what it loaded and why it failed."""
    level = _LOGGER.level
    _LOGGER.setLevel(logging.DEBUG)
    try:
        with redirect_stderr(io.StringIO()) as text:
            yield text
    finally:
        _LOGGER.setLevel(level)


def explain_amx_crash() -> None:
    """For the worker's log, which a crash shows. A faulty build cannot be told from a sound one without running it."""
    if b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info():
        print(
            "If llama.cpp crashes here: GCC 12 miscompiles its AMX kernels. To rebuild it, run"
            ' CXXFLAGS="-fno-tree-dse -fno-dse"'
            " pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python",
            file=sys.stderr,
            flush=True,
        )


def complaint(text: io.StringIO) -> str:
    lines = text.getvalue().splitlines()
    return next((line for line in lines if "error" in line or "failed" in line), "it gave no reason")
