"""Texts, images, sound and tensors: how each is read or made up, and how some of them become a model's call."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import cycle, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..errors import UsageError, one_line
from ..jobs import fingerprints
from ..jobs.calls import Call
from ..results.cautions import QUESTIONABLE, of_kind
from ..saved.manifest import checksum_of
from ..saved.snippets import literal
from ..worker import binding
from . import kinds, tensors, texts
from .extra import require
from .sources import Source

MOST_SAMPLES = 1280
_MOST_PROMPTS, _ROOM_FOR_AN_ANSWER = 64, 512
_SENTENCE = (
    "The old bridge was closed for most of the winter, so people in the village took the ferry to work,"
    " and many of them said that they liked the slower mornings better than the drive along the river."
)
# A longer text would take much of the search's time, and shows nothing more about a file's limits.
_LONGEST_PROBE = 1024
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".avif")
_SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")


class Medium:
    """A sample is one text, one file, or one batch of tensors. `together` of them make a call of the metric."""

    plural: ClassVar[str]
    together = 1

    def __init__(self, source: Source, batch_size: int) -> None:
        self.source, self.batch_size = source, batch_size
        self.described = ""

    def read(self, path: Path, columns: Sequence[str]) -> list[Any]:
        """Each sample once, in an order that has nothing to do with the file's, which may be sorted by label."""
        raise NotImplementedError

    def generated(self) -> list[Any]:
        raise NotImplementedError

    def call(self, samples: Sequence[Any]) -> Call:
        given, processor = self._loaded(samples), self.source.processor
        if processor is None:
            return Call((given,), {})
        if hasattr(processor, "save_pretrained"):
            return Call((), dict(self._processed(given)))
        return binding.bind(processor(given), self.source.model)

    def extremes(self, samples: Sequence[Any]) -> Iterable[Call]:
        """Calls that a folder has to take, unless the original fails on them too."""
        return [self.call(samples[:1]), self.call([samples[0]] * (self.together + 1))]

    def lines(self, folder: str, sample: Any) -> list[str]:
        """Code that sets `inputs`, with the processor in this quoted folder."""
        raise NotImplementedError

    def _loaded(self, samples: Sequence[Any]) -> list[Any]:
        return list(samples)

    def _processed(self, given: list[Any]) -> Any:
        raise NotImplementedError


class Text(Medium):
    plural = "texts"

    def __init__(self, source: Source, batch_size: int) -> None:
        super().__init__(source, batch_size)
        self._pads = getattr(source.processor, "pad_token", "") is not None
        self.together = 8 if self._pads else 1

    def read(self, path: Path, columns: Sequence[str]) -> list[Any]:
        if path.is_dir():
            raise UsageError(f"{path} is a folder, and this model takes text. Pass a .txt, .csv or .jsonl file.")
        task = self.source.task
        takes_all = task is kinds.EMBEDDINGS
        if len(columns) > (1 if task is kinds.TEXT_GENERATION else 2) and not takes_all:
            raise UsageError(f"a model for {task.name} cannot take {len(columns)} texts at once. Name fewer columns.")
        found = texts.read(path, columns, takes_all=takes_all)
        if task is not kinds.TEXT_GENERATION and any(isinstance(sample, list) for sample in found.samples):
            raise UsageError(f"{path} holds chats, which only a model for generation takes. Name another --column.")
        names = " and ".join(map(repr, found.columns))
        self.described = f", in the column{'s' * (len(found.columns) > 1)} {names}" if names else ""
        samples = _shuffled({repr(sample): sample for sample in found.samples})
        return self._short_enough(samples) if task is kinds.TEXT_GENERATION else samples

    def generated(self) -> list[Any]:
        words = _SENTENCE.split()
        return [" ".join(words[start : start + length]) for start in range(4) for length in (6, 12, 20, 30)]

    def extremes(self, samples: Sequence[Any]) -> Iterable[Call]:
        words = [word for sample in samples for word in (sample if isinstance(sample, str) else sample[0]).split()]
        longest, shortest = " ".join(islice(cycle(words), _LONGEST_PROBE)), words[0][:20]
        # In Chinese or Thai, what lies between two spaces is a whole text.
        longest, tokens = longest[: 8 * _LONGEST_PROBE], getattr(self.source.processor, "tokenize", str.split)
        while len(tokens(longest)) > _LONGEST_PROBE:
            longest = longest[: 3 * len(longest) // 4]
        batches = [[shortest], [shortest] * 17, [longest, shortest] if self._pads else [longest]]
        is_pair = isinstance(samples[0], tuple)
        return (self.call([(text, text) for text in batch] if is_pair else batch) for batch in batches)

    def lines(self, folder: str, sample: Any) -> list[str]:
        given = "texts, second_texts" if isinstance(sample, tuple) else "texts"
        example = '["Is it open?"], ["It opens at nine."]' if isinstance(sample, tuple) else '["It opens at nine."]'
        return [
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({folder})",
            f"{given} = {example}",
            f'inputs = tokenizer({given}, {"padding=True, " * self._pads}truncation=True, return_tensors="pt")',
        ]

    def _short_enough(self, prompts: list[Any]) -> list[Any]:
        """A prompt cannot be cut, and has to leave room for an answer unless a decoder of its own writes that."""
        config, some = self.source.config, prompts[:MOST_SAMPLES]
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
        room = positions if config.is_encoder_decoder else max(positions / 2, positions - _ROOM_FOR_AN_ANSWER)
        fitting = [one for one in some if len(self.source.processor(str(one))["input_ids"]) <= room]
        if some and not fitting:
            raise UsageError(
                f"every prompt has over {room:.0f} tokens, which is too long for this model. Shorten them."
            )
        if len(fitting) < len(some):
            self.described += f", without {len(some) - len(fitting)} of over {room:.0f} tokens"
        return fitting[:_MOST_PROMPTS]

    def _processed(self, given: list[Any]) -> Any:
        columns = map(list, zip(*given, strict=True)) if isinstance(given[0], tuple) else [given]
        return self.source.processor(*columns, padding=self._pads, truncation=True, return_tensors="pt")


class _Files(Medium):
    suffixes: ClassVar[tuple[str, ...]]

    def read(self, path: Path, columns: Sequence[str]) -> list[Any]:
        files = _files(path, self.suffixes)
        if not files:
            raise UsageError(
                f"{path} holds no {self.plural}. Pass a folder of files such as {', '.join(self.suffixes)}."
            )
        # Reading every file of a large data set would take long.
        some = _shuffled({file.relative_to(path).as_posix(): file for file in files})[:MOST_SAMPLES]
        return _shuffled({checksum_of(file): file for file in some})

    def _loaded(self, samples: Sequence[Any]) -> list[Any]:
        return [self._explained(sample) if isinstance(sample, Path) else sample for sample in samples]

    def _explained(self, file: Path) -> Any:
        try:
            return self._opened(file)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{file} cannot be read: {one_line(error)}. Remove it, or save it again.") from None

    def _opened(self, file: Path) -> Any:
        raise NotImplementedError


class Images(_Files):
    plural, suffixes, together = "images", _IMAGE_SUFFIXES, 2

    def generated(self) -> list[Any]:
        from PIL import Image

        colours = np.random.default_rng(0).integers(256, size=(10, 8, 8, 3), dtype=np.uint8)
        return [Image.fromarray(one).resize((256, 256)) for one in colours]

    def lines(self, folder: str, sample: Any) -> list[str]:
        image = 'Image.new("RGB", (256, 256))'
        return [
            "from PIL import Image",
            f"processor = transformers.AutoImageProcessor.from_pretrained({folder})",
            f"images = [{f'Image.open({literal(str(sample))})' if isinstance(sample, Path) else image}]",
            'inputs = processor([image.convert("RGB") for image in images], return_tensors="pt")',
        ]

    def _opened(self, file: Path) -> Any:
        require("PIL")
        from PIL import Image, ImageOps

        with Image.open(file) as image:
            # A phone stores a picture on its side, with a note of that.
            return ImageOps.exif_transpose(image).convert("RGB")

    def _processed(self, given: list[Any]) -> Any:
        return self.source.processor(given, return_tensors="pt")


class Sound(_Files):
    plural, suffixes, together = "recordings", _SOUND_SUFFIXES, 2

    def __init__(self, source: Source, batch_size: int) -> None:
        super().__init__(source, batch_size)
        extractor = getattr(source.processor, "feature_extractor", source.processor)
        self._rate: int = getattr(extractor, "sampling_rate", 16_000)
        # One with a window of its own, as Whisper's is, pads each recording to that.
        self._options = {"sampling_rate": self._rate} | ({} if hasattr(extractor, "n_samples") else {"padding": True})

    def generated(self) -> list[Any]:
        random = np.random.default_rng(0)
        return [random.normal(0, 0.05, self._rate * (2 + number) // 2).astype(np.float32) for number in range(5)]

    def extremes(self, samples: Sequence[Any]) -> list[Call]:
        (sound,) = self._loaded(samples[:1])
        short = np.resize(sound, self._rate // 2)
        return [self.call([short]), self.call([np.resize(sound, 20 * self._rate), short])]

    def lines(self, folder: str, sample: Any) -> list[str]:
        options = ", ".join(f"{name}={value}" for name, value in self._options.items())
        reading = ["import numpy", f"sounds = [numpy.zeros({self._rate})]"]
        if isinstance(sample, Path):
            reading = [
                "import soundfile, soxr",
                f"sound, rate = soundfile.read({literal(str(sample))}, always_2d=True)",
                f"sounds = [soxr.resample(sound.mean(1), rate, {self._rate})]",
            ]
        loader = kinds.processor_class(self.source.task, kinds.SOUND)
        return [
            f"processor = transformers.{loader}.from_pretrained({folder})",
            *reading,
            f'inputs = processor(sounds, {options}, return_tensors="pt")',
        ]

    def _opened(self, file: Path) -> Any:
        require("soundfile", "soxr")
        import soundfile
        import soxr

        with file.open("rb") as stream:
            sound, rate = soundfile.read(stream, dtype="float32", always_2d=True)
        if not len(sound):
            raise UsageError(f"{file} holds no sound. Remove it.")
        return soxr.resample(sound.mean(1), rate, self._rate)

    def _processed(self, given: list[Any]) -> Any:
        return self.source.processor(given, **self._options, return_tensors="pt")


class Tensors(Medium):
    plural = "batches"

    def __init__(self, source: Source, batch_size: int) -> None:
        super().__init__(source, 1)
        self._rows = batch_size

    def read(self, path: Path, columns: Sequence[str]) -> list[Any]:
        if self.source.task is kinds.TEXT_GENERATION:
            raise UsageError("a model for generation takes prompts as text. Pass a .txt, .csv or .jsonl file.")
        batches = tensors.read(path, self._rows)[:MOST_SAMPLES]
        remarks = binding.remarks(batches[0], self.source.model) if batches else []
        if isinstance(next(iter(batches), None), tuple | list) and (doubts := of_kind(remarks, QUESTIONABLE)):
            raise UsageError(
                f"{path} does not say which tensors are labels: {doubts[0].partition('; ')[0]}."
                " Save each batch as a dictionary, by the names of the model's arguments."
            )
        return _shuffled({str(fingerprints.of(batch)): batch for batch in batches})

    def generated(self) -> list[Any]:
        example = self.source.example
        if isinstance(example, tuple):
            return [Call(example, {})]
        return [tensors.guessed(self.source.model, self._rows) if example is None else example]

    def call(self, samples: Sequence[Any]) -> Call:
        call = binding.bind(samples[0], self.source.model)
        if self.source.config is None:
            return call
        # With labels, a model of transformers would compute its loss too.
        named = dict(zip(binding.positional_names(self.source.model), call.args, strict=False)) | call.kwargs
        return Call((), {name: value for name, value in named.items() if name not in ("label", "labels")})

    def extremes(self, samples: Sequence[Any]) -> list[Call]:
        call = self.call(samples)
        rows = call.batch_size()
        found = [call.take(np.arange(count) % rows) for count in (1, rows + 1)] if rows else []
        if "input_ids" in call.kwargs:  # texts that were all padded to one length
            found.append(
                call.map_tensors(lambda tensor: tensor[:, : (tensor.shape[1] + 1) // 2] if tensor.ndim > 1 else tensor)
            )
        return found


def of(source: Source, data: Path | None, batch_size: int) -> Medium:
    """Saved tensors suit any model. The data tells what a model takes that does not say so itself."""
    known = {kinds.TEXT: Text, kinds.IMAGES: Images, kinds.SOUND: Sound}
    if data and data.suffix.lower() in tensors.SUFFIXES and data.is_file():
        return Tensors(source, batch_size)
    if source.medium and source.processor is not None:
        return known[source.medium](source, batch_size)
    if data is None:
        return (Text if hasattr(source.processor, "pad_token") else Tensors)(source, batch_size)
    if source.config is not None and source.processor is None:
        raise UsageError(
            f"{source.name} came without a tokenizer or processor. Let a function return both, or pass saved tensors."
        )
    found = next((one for one in (Images, Sound) if _files(data, one.suffixes)), Images if data.is_dir() else Text)
    return found(source, batch_size)


def _files(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """Without the hidden ones that file managers and archives leave beside them."""
    found = [] if path.is_dir() else [path]
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return [file for file in found if file.suffix.lower() in suffixes]


def _shuffled(by_identity: dict[str, Any]) -> list[Any]:
    order = sorted(by_identity, key=lambda key: sha256(key.encode(errors="surrogatepass")).digest())
    return [by_identity[key] for key in order]
