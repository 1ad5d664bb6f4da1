"""A generator whose saved model is slower than the greedy decoding that was timed."""

import pytest
from report_samples import cautioned, generated

from pytest_alma.reports import terminal
from pytest_alma.search.ranking import rankings


@pytest.mark.parametrize(
    ("throughput", "agreement", "best", "said"),
    [
        (400.0, 0.97, "OTHER", "Not SLOWED: the model's own generation_config makes it several times slower"),
        (700.0, 0.97, "SLOWED", "Note: it starts again"),
        (400.0, 0.5, "SLOWED", "Note: it starts again"),
    ],
)
def test_a_row_that_is_slower_in_use_has_to_lead_by_that_much(throughput, agreement, best, said):
    slowed = generated("SLOWED", throughput, 0.97, **cautioned(**{"slower-in-use": "it starts again"}))
    rows = [slowed, generated("OTHER", 200.0, agreement)]
    assert rankings(rows)[0].best.label == best
    assert said in " ".join(" ".join(terminal.render(rows)).split())
