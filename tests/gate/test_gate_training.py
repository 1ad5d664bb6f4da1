"""The gate on training steps, in a real repository."""

import pytest
from gate_helpers import WIDE_INI, Project

MODEL = """
    import torch

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            for _ in range({sorts}):
                gradient.flatten().sort()
            return {slope} * gradient

    class Net(torch.nn.Linear):
        def forward(self, x):
            return Double.apply(torch.nn.functional.dropout(super().forward(x))).square().mean()
"""
TEST = """
    import torch
    from model import Net

    def test_step(alma):
        alma.train(Net(16, 128), [torch.randn(256, 16)], gate_on={"outputs": 0.01})
"""


@pytest.mark.slow
def test_a_commit_that_changes_only_the_backward_pass_fails_with_its_phase_and_operator(pytester, run_pytest):
    project = Project(pytester.path)
    project.commit({"pytest.ini": WIDE_INI, "model.py": MODEL.format(sorts=0, slope=2), "test_step.py": TEST})
    project.write({"model.py": MODEL.format(sorts=10, slope=3)})
    outcome = run_pytest("--alma-against=main")
    outcome.assert_outcomes(failed=1)
    (entry,) = outcome.results.values()
    assert entry["verdict"] == "slower"
    assert entry["comparison"]["operators"][0]["name"] == "aten::sort"
    outcome.stdout.fnmatch_lines(["*by phase, *backward went from*"])
    outcome.stdout.fnmatch_lines(["*aten::sort*"])
    (outputs,) = (figure for figure in entry["comparison"]["figures"] if figure["name"] == "outputs")
    assert outputs["outcome"] == "worse"
    assert outputs["change"] == pytest.approx(0.5, abs=0.01)
