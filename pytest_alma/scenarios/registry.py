"""The kinds of experiment that a job can name."""

from ..conversions.step import ScenarioName
from .generation.worker import Generation
from .inference.worker import Inference
from .scenario import Scenario
from .training.worker import Training

SCENARIOS: dict[ScenarioName, type[Scenario]] = {"inference": Inference, "generation": Generation, "training": Training}
