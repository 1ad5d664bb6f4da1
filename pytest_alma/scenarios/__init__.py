"""The kinds of experiment. Each folder has a `spec.py` without torch, and a `worker.py` that says what a call is."""

from .generation.spec import GENERATION
from .inference.spec import INFERENCE
from .spec import Spec
from .training.spec import TRAINING

__all__ = ["DEFAULT", "GENERATION", "INFERENCE", "SPECS", "TRAINING", "Spec", "has_limit", "spec_of"]

DEFAULT = INFERENCE
SPECS: dict[str, Spec] = {spec.name: spec for spec in (INFERENCE, GENERATION, TRAINING)}


def spec_of(name: str) -> Spec:
    """A stored result may name a scenario that this release does not have."""
    return SPECS.get(name) or Spec()


def has_limit(name: str, limit: str) -> bool:
    return limit in spec_of(name).own_limits or not any(limit in spec.own_limits for spec in SPECS.values())
