"""What the parent can ask of a worker. It needs no torch, so that both ends can be checked against it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from .observations import (
    BuildReport,
    Check,
    Drift,
    Loaded,
    Memory,
    ModelFiles,
    OperatorCost,
    Progress,
    Score,
    Served,
    Turn,
    WarmUp,
    WeightSample,
)


class Side(ABC):
    """One side of a measurement. `load` comes first, then `convert`, then the rest.

    In a process of its own, it can `answer_early` in the middle of a request, which the next request then resumes.
    """

    answer_early: Callable[[object], None]

    @abstractmethod
    def load(self) -> Loaded:
        """Rebuild the job's model and its data."""

    @abstractmethod
    def weight_samples(self) -> dict[str, WeightSample]:
        """Enough of each tensor of the unconverted model to tell whether another side has the same."""

    @abstractmethod
    def leave_example(self, theirs: dict[str, WeightSample]) -> Path:
        """Store the inputs, the unconverted model's outputs, and the weights that the other side drew otherwise."""

    @abstractmethod
    def follow_example(self, file: Path) -> Drift:
        """Run the unconverted model on another side's example, and compare the outputs."""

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
    def warm_up_on_prompts(self, cores: list[int]) -> None:
        """In place of `warm_up`, for a generation that is timed in legs."""

    @abstractmethod
    def turn(self, seconds: float) -> Turn:
        """Time calls for about this long."""

    @abstractmethod
    def serve(self, rate: float, count: int) -> Served:
        """Serve so many requests, which arrive at random, without a pause. It ends early beyond capacity."""

    @abstractmethod
    def first_token(self) -> float:
        """The seconds of a generation's calls, if each ends at its first token."""

    @abstractmethod
    def leg(self) -> Progress:
        """Go on with a pass through a generation's calls, for a few tokens. Nothing else may be asked until it ends."""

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
    def memory(self) -> Memory: ...

    @abstractmethod
    def communication(self) -> list[float]:
        """For each rank, the share of a call's time in which it communicates."""

    @abstractmethod
    def chrome_trace(self) -> str: ...

    @abstractmethod
    def operators(self) -> dict[str, OperatorCost]: ...

    @abstractmethod
    def draft(self) -> ModelFiles:
        """Write the converted model's files, and check that they give its outputs."""

    @abstractmethod
    def score(self) -> Score:
        """Run the user's metric. An unconverted side also stores examples of the calls that it made."""

    @abstractmethod
    def module_files(self) -> dict[str, str]:
        """The file that each imported module came from."""
