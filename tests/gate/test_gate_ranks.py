"""The gate on a model that trains on two ranks, in a real repository."""

import pytest
from gate_helpers import WIDE_INI, Project

MODEL = """
    import os
    import time

    def loss(model, batch):
        time.sleep({second} if os.environ.get("RANK") == "1" else 0.005)
        return model(batch).square().mean()
"""
TEST = """
    import pytest
    import torch
    from model import loss

    @pytest.mark.conversions("DDP", processes=[2])
    def test_step(alma):
        torch.manual_seed(0)
        alma.train(torch.nn.Linear(4, 4), [torch.randn(2, 4), torch.randn(2, 4)], loss=loss, warmup=1)
"""


@pytest.mark.slow
def test_a_commit_that_slows_only_the_second_rank_fails(pytester, run_pytest):
    project = Project(pytester.path)
    project.commit({"pytest.ini": WIDE_INI, "model.py": MODEL.format(second=0.005), "test_step.py": TEST})
    project.write({"model.py": MODEL.format(second=0.08)})
    outcome = run_pytest("--alma-against=main")
    outcome.assert_outcomes(failed=1)
    assert outcome.results["test_step[ranks2-DDP]"]["verdict"] == "slower"
    outcome.stdout.fnmatch_lines(["*by phase, forward went from*"])
