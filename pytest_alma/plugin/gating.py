"""The merge gate inside pytest."""

from __future__ import annotations

import pytest

from .options import as_usage_error


def configure(config: pytest.Config) -> None:
    """Check the gate's flags, ref and file before any test runs."""
    option = config.option
    _reject_contradictions(config)
    if option.collectonly or any(getattr(option, name, None) for name in ("help", "markers", "showfixtures")):
        return
    if option.alma_against is not None:
        from ..gate.ref.gate import RefGate

        with as_usage_error("--alma-against: "):
            config.pluginmanager.register(RefGate(config))
    else:
        from ..gate.baseline.gate import BaselineGate

        with as_usage_error("--alma-baseline: "):
            config.pluginmanager.register(BaselineGate(config))


def _reject_contradictions(config: pytest.Config) -> None:
    option = config.option
    if option.alma_against_python is not None and option.alma_against is None:
        raise pytest.UsageError("--alma-against-python needs a ref too. For the same code, add --alma-against=HEAD.")
    if option.alma_same_tests and option.alma_against is None:
        raise pytest.UsageError("--alma-same-tests needs a ref to run the tests at. Add --alma-against=REF.")
    if option.alma_accept and option.alma_against is None and option.alma_baseline is None:
        raise pytest.UsageError("--alma-accept needs a gate. Add --alma-against=REF or --alma-baseline=PATH.")
    if option.alma_update_baseline and option.alma_baseline is None:
        raise pytest.UsageError("--alma-update-baseline needs the file. Add --alma-baseline=PATH.")
    if option.alma_update_baseline and option.alma_against is not None:
        raise pytest.UsageError("--alma-against and --alma-update-baseline need a run each. Drop one.")
    if option.alma_check_only:
        raise pytest.UsageError("--alma-check-only times nothing, so the gate would compare nothing. Drop one.")
