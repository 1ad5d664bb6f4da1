"""The kinds of experiment that a job can name."""

from ...conversions.step import ScenarioName
from .generation.scenario import Generation
from .inference import Inference
from .scenario import Scenario
from .training import Training

SCENARIOS: dict[ScenarioName, type[Scenario]] = {"inference": Inference, "generation": Generation, "training": Training}
