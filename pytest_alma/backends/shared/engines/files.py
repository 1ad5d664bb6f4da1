"""An engine's folder: built once, kept between runs, and offered to --alma-save."""

from __future__ import annotations

import inspect
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import tokenizers
import transformers

from ....saved.forms import Names, SavedForm
from ....saved.manifest import FORMATS
from ....scenarios.generation.generating import Generating
from ....system import machine
from ....worker.context import Context
from .. import build_cache

Opened = TypeVar("Opened")


def built(context: Context, name: str, stock: Any, write: Callable[..., object], **options: Any) -> Path:
    """The main file of the format with this name, after `write(path, stock, tokenizer, **options)`."""
    given, chosen = Generating.of(context).tokenizer, FORMATS[name]

    def build(path: Path) -> None:
        tokenizer = given if hasattr(given, "save_pretrained") else _tokenizer_of_numbers(stock.config.vocab_size)
        converters = machine.versions(("transformers", *chosen.runtimes, *chosen.converters))
        config = {key: value for key, value in stock.config.to_dict().items() if key != "_name_or_path"}
        code = [*Path(inspect.getfile(write)).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")]
        described = (name, options, config, converters, _digest(code), _tokenizer_digest(tokenizer))
        key = build_cache.key_of_weights(stock.state_dict(), *described)
        build_cache.reuse_or_build(
            context, key, path, lambda: write(path, stock, tokenizer, **options), for_engine=True
        )

    return context.artifact(chosen.file, build)


def opened(
    context: Context,
    name: str,
    kind: Callable[..., Opened],
    path: Path,
    finish: Callable[[Path], None] = lambda _: None,
    **options: Any,
) -> Opened:
    """An engine of this kind on `path`, as `load` will open it. `finish` gets the folder once it is saved."""
    options = {"threads": context.threads, **options}

    def copy(target: Path, _: Names) -> None:
        for file in path.parent.iterdir():
            shutil.copyfile(file, target.with_name(file.name))
        finish(target.parent)

    context.report.model_size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    # As JSON gives them back, so that the manifest's checksum is the same once it is read.
    context.saved_form = SavedForm(name, copy, json.loads(json.dumps(options)), flat=False)
    context.report.device_allocator = context.device.type == "cuda"
    return kind(path, context.device, **options)


def _tokenizer_digest(tokenizer: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return _digest(file for file in Path(folder).rglob("*") if file.is_file())


def _digest(files: Iterable[Path]) -> str:
    return sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def tokens_by_id(tokenizer: Any, size: int) -> list[str]:
    """Embeddings are often padded past the tokenizer's last token. Engines need distinct names for those rows too."""
    names = {number: token for token, number in sorted(tokenizer.get_vocab().items())}
    return [names.get(number, f"[unused row {number}]") for number in range(size)]


def _tokenizer_of_numbers(size: int) -> Any:
    """Converters insist on a tokenizer. For prompts that came as ids without one, this reads and writes those ids."""
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(size)}, "0"))
    numbers.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)
