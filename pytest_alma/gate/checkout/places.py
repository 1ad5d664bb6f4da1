"""The folders that both sides use in place, wherever they are: those of libraries' caches and of scratch files."""

from __future__ import annotations

import os
import re
from pathlib import Path

# What these hold is keyed by its content, so neither side can spoil it for the other.
COMMON_VARIABLES = re.compile(
    r"TMPDIR|TEMP|TMP|TORCH_HOME|SENTENCE_TRANSFORMERS_HOME|PYTHONPYCACHEPREFIX|HF_HOME|XDG_\w+"
    r"|(PYTEST_ALMA|HF_|TORCH|PYTORCH|TRITON|CUDA|JAX|NUMBA|TRANSFORMERS|HUGGINGFACE|PIP|UV)\w*CACHE\w*|S?CCACHE_DIR"
)


def common_folders(live: Path) -> list[Path]:
    """Those that are inside the work tree."""
    named = [value for name, value in os.environ.items() if COMMON_VARIABLES.fullmatch(name)]
    named += map(os.path.expanduser, ("~", "~/.cache"))
    folders = (Path(os.path.realpath(one)) for one in named if os.path.isabs(one))
    return [folder for folder in folders if live in folder.parents]
