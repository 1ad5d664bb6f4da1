"""The ways to a model that can be shipped: a saved one, a pipeline by parts, and AUTO. Not yet run on a GPU."""

from contextlib import closing

import pytest
import torch
from torch import nn

import pytest_alma
from pytest_alma.conversions.selectors import parse
from pytest_alma.session.artifacts import Destination
from pytest_alma.session.experiment import Experiment
from pytest_alma.session.session import Session
from pytest_alma.settings import Settings

REHEARSAL = not torch.cuda.device_count()
WIDTH, ROWS = (64, 4) if REHEARSAL else (1024, 64)


class Pipeline(nn.Module):
    """It takes texts, so it cannot be one graph."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Sequential(
            *(layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
        )

    def forward(self, texts):
        codes = torch.tensor([list(text.encode().ljust(WIDTH)) for text in texts])
        return self.network(codes.to(next(self.parameters())) / 128)


CASES = {
    "A saved model": ("JIT_TRACE", lambda: Pipeline().network, lambda _: torch.randn(ROWS, WIDTH)),
    "A pipeline": ("JIT_TRACE", Pipeline, lambda number: [f"text {row} of batch {number}" for row in range(ROWS)]),
    "AUTO": ("AUTO", lambda: Pipeline().network, lambda _: torch.randn(ROWS, WIDTH)),
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with closing(Session(destination=Destination.of("models", tmp_path_factory.mktemp("saved")))) as shared:
        yield shared


@pytest.mark.parametrize("case", CASES)
def test_shipping(session, add_row, case):
    name, build, batch = CASES[case]
    device, batches = "cpu" if REHEARSAL else "cuda", [(batch(number),) for number in range(8)]
    settings = Settings(device=device, max_time=0.2 if REHEARSAL else 1.5, search_time=15 if REHEARSAL else 240)
    result = session.benchmark(Experiment(parse(name), settings, build().eval(), batches))
    assert bool(result.parts) == (build is Pipeline)
    figures = {"Case": case, "Conversion": f"`{result.ran}`", "Speed-up": result.speedup}
    if result.ran != "EAGER":
        (given,) = batches[0]
        given = given.to(device) if torch.is_tensor(given) else given
        with torch.no_grad():
            right, answer = build().to(device)(given), pytest_alma.load(result.artifact, build())(given)
        error = float((answer.to(right) - right).norm() / right.norm())
        assert error <= result.error_budget
        figures |= {"Error after loading": error, "Load time (s)": result.load_time}
    add_row(figures)
