"""What the measuring loop asks of a worker. It needs no torch, so that both ends can be checked against it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from .observations import BuildReport, Check, Loaded, Served, Turn, WarmUp


class Side(ABC):
    """One side of a measurement. `load` comes first, then `convert`, then the rest."""

    @abstractmethod
    def load(self) -> Loaded:
        """Rebuild the job's model and its data."""

    @abstractmethod
    def convert(self, seconds_left: float) -> BuildReport:
        """Apply the steps, make the first calls and collect the evidence that each backend ran."""

    @abstractmethod
    def expect(self) -> None:
        """Store the unconverted model's outputs for the other sides' checks."""

    @abstractmethod
    def check(self) -> Check:
        """Compare the outputs with those that `expect` stored."""

    @abstractmethod
    def check_alone(self) -> Check:
        """The check of an unconverted model, which is its own reference."""

    @abstractmethod
    def warm_up(self, cores: list[int], hurried: bool) -> WarmUp:
        """Call the model until it is ready to be timed, and pin its busy threads to the cores."""

    @abstractmethod
    def turn(self, seconds: float) -> Turn:
        """Time calls for about this long."""

    @abstractmethod
    def serve(self, rate: float, count: int) -> Served:
        """Serve so many requests, which arrive at random, without a pause. It ends early beyond capacity."""

    @abstractmethod
    def slow_calls(self) -> int:
        """How many calls were made until the model last became much faster."""

    @abstractmethod
    def throttle_reasons(self) -> list[str]:
        """What is holding the GPU's clock down."""

    @abstractmethod
    def machine_speed(self) -> float:
        """Repeats per second of a fixed, single-threaded piece of work."""

    @abstractmethod
    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a feature's function with this side. `Worker.run` asks for it."""
