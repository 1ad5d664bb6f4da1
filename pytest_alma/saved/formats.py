"""What a backend declares of the file format that its models are saved in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..conversions.step import Backend
from .snippets import Snippet


@dataclass(frozen=True)
class Format:
    """`opener(file, opening)` returns the callable in a file. An engine's takes `(file, device, **options)`.

    `snippet` gives the lines that run it with its runtime alone, or None if only `load` can. `runtimes` are the
    distributions that it needs, and `converters` only write the files. `environment` is set before they are imported.
    A format that holds machine code is `native`. It needs the very release of its runtime, as do those that are
    `pinned`. `against_overflow()` gives the options that keep 8-bit weights right on this processor.
    """

    file: str
    opener: Backend
    snippet: Callable[[Snippet], list[str] | None]
    runtimes: tuple[str, ...]
    native: bool = False
    pinned: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    converters: tuple[str, ...] = ()
    against_overflow: Backend | None = None
    only_weights: bool = False  # so it needs the user's model
    only_gpu_code: bool = False
    checks_shapes: bool = True
    checks_memory: bool = True  # a tensor's type and strides
    checks_indices: bool = False  # torch's own kernels refuse one that is out of range
    narrow_integers: bool = False  # it computes them in 32 bits
    applies: tuple[str, ...] = ()  # the entries of a generation_config that it follows just as transformers does
