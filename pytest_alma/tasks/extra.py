"""The libraries that only some models and files need."""

from importlib.util import find_spec

from ..errors import UsageError


def require(*modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise UsageError(f'this needs {" and ".join(missing)}: pip install "pytest-alma[optimize]"')
