"""The kinds of pull request that a gate has to serve, in real pytest runs on real repositories."""

import pytest
from gate_helpers import CLOCK, INI, NETWORK, ONE_TEST, SLOWER, USUAL, Project, package, verdicts

STRICT = ("--alma-against=main", "--alma-strict")


@pytest.fixture
def project(pytester):
    return Project(pytester.path)


def figures(outcome, name):
    return {one["name"]: one for one in outcome.results[f"{name}[EAGER]"]["comparison"]["figures"]}


BEFORE = """
    import pytest
    import torch
    from shop.net import Net

    def test_old_name(alma):
        alma(Net(), torch.ones(32, 128))

    def test_limit(alma):
        alma.run(Net(), [torch.ones(64, 128)])
"""
AFTER = """
    import pytest
    import torch
    from shop.net import Net

    def test_new_name(alma):
        alma(Net(), torch.ones(64, 128))

    def test_limit(alma):
        alma.run(Net(), [torch.ones(64, 128)], max_regression=0.99)

    def test_new_model(alma):
        from shop.other import Net
        alma(Net(), torch.ones(64, 128))
"""


def test_the_same_tests_compare_a_renamed_one_and_show_a_loosened_limit(project, run_pytest):
    project.commit({**package(), "pytest.ini": INI, "test_speed.py": BEFORE})
    project.write({**package(SLOWER), "shop/other.py": NETWORK.format(repeats=1), "test_speed.py": AFTER})
    before = project.state()
    outcome = run_pytest(*STRICT, "--alma-same-tests")
    assert verdicts(outcome) == {"test_new_name": "slower", "test_limit": "slower", "test_new_model": "new"}
    outcome.assert_outcomes(failed=2, passed=1)
    assert outcome.results["test_limit[EAGER]"]["comparison"]["loosened"] == ["max_regression 0.05 -> 0.99"]
    assert "No module named 'shop.other'" in outcome.results["test_new_model[EAGER]"]["comparison"]["reason"]
    outcome.stdout.fnmatch_lines(["*test_new_name* is taken for the new name of *test_old_name*"])
    outcome.stdout.no_fnmatch_line("*lost:*")
    assert project.state() == before


@pytest.mark.slow
def test_the_first_benchmark_is_compared_and_a_trailer_accepts_it_once(project, run_pytest):
    project.commit({**package(), "README": ""})
    project.git("switch", "--create", "topic")
    project.commit(
        {**package(SLOWER), "pytest.ini": INI, "test_speed.py": ONE_TEST}, "Grow\n\nAlma-Accept: *net[EAGER]"
    )
    accepted = run_pytest(*STRICT, "--alma-same-tests", "--alma-accept=test_nothing")
    assert (accepted.ret, verdicts(accepted)) == (0, {"test_net": "slower"})
    assert "Alma-Accept: *net[EAGER] in commit" in accepted.results["test_net[EAGER]"]["comparison"]["accepted"]
    accepted.stdout.fnmatch_lines(["*--alma-accept=test_nothing matches no item*"])
    project.git("branch", "--force", "main")
    project.commit(package(SLOWER + 2))
    assert run_pytest(*STRICT).ret == 1


DESCRIBING = """
    import subprocess
    from pathlib import Path

    VERSION = subprocess.check_output(["git", "describe", "--dirty"], cwd=Path(__file__).parent, text=True).strip()
    from . import generated
"""


@pytest.mark.slow
def test_a_change_behind_main_in_a_project_with_generated_code(project, run_pytest):
    files = {"shop/__init__.py": DESCRIBING, ".gitignore": "generated.py", "requirements.txt": "torch==2.9"}
    project.commit({**package(SLOWER), **files, "pytest.ini": INI, "test_speed.py": ONE_TEST})
    project.git("tag", "--annotate", "v1", "--message", "v1")
    project.git("branch", "topic")
    project.commit({"shop/net.py": NETWORK.format(repeats=USUAL)})
    project.git("switch", "topic")
    project.commit({"requirements.txt": "torch==2.10"})
    project.write({"shop/generated.py": ""})
    outcome = run_pytest("--alma-against=main...")
    assert outcome.ret == 0
    outcome.stdout.fnmatch_lines(
        ["*both sides ran the work tree's shop/generated.py*", "*in requirements.txt changed*"]
    )
    outcome.stdout.no_fnmatch_line("*not an ancestor*")
    run_pytest("--alma-against=main").stdout.fnmatch_lines(["*main is not an ancestor*--alma-against=main..."])


MODELS = (
    CLOCK
    + """
    import time
    import torch

    CHANGED = {changed}

    class Classifier(torch.nn.Module):
        def __init__(self, changed=CHANGED):
            super().__init__()
            self.head = torch.nn.Linear(128, 64)
            self.sign = -1 if changed else 1
            self.register_buffer("table", torch.ones(25_000_000 if changed else 1))

        def forward(self, x):
            spend(0.1)
            return self.sign * self.head(x)

    class Remembering(torch.nn.Module):
        known = {{}}

        def forward(self, x):
            key = x.numpy().tobytes()
            if key not in self.known:
                time.sleep(0.02 if CHANGED else 0.002)
                self.known[key] = x + 1
            return self.known[key]

    class Stalling(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            spend(2.6 if CHANGED and self.calls % 100 == 0 else 0.1)
            return x
"""
)
GATED = """
    import torch
    from models import Classifier

    LIMITS = {"outputs": 1e-4, "peak_memory": 0.5, "model_size": 0.1}

    def test_gated(alma):
        alma.run(Classifier(), [torch.randn(8, 128)], gate_on=LIMITS)

    def test_only_shown(alma):
        alma(Classifier(), torch.randn(8, 128))

    def test_same_with_random_weights(alma):
        alma.run(Classifier(False), [torch.randn(8, 128)], gate_on=LIMITS)

    def test_metric(alma):
        torch.manual_seed(0)
        model, x = Classifier(), torch.randn(8, 128)
        labels = model.head(x).argmax(-1)
        metric = lambda model: (model(x).argmax(-1) == labels).float().mean()
        alma.run(model, [x], metric=metric, gate_on={"metric": 0.01})
"""


@pytest.mark.slow
def test_negated_logits_and_100_mb_are_shown_and_gated(project, run_pytest):
    project.commit({"pytest.ini": INI, "models.py": MODELS.format(changed=False), "test_speed.py": GATED})
    project.write({"models.py": MODELS.format(changed=True)})
    outcome = run_pytest("--alma-against=main")
    outcome.assert_outcomes(failed=2, passed=2)
    for name, expected in [("test_gated", "worse"), ("test_only_shown", "changed")]:
        found = figures(outcome, name)
        assert {key: one["outcome"] for key, one in found.items()} == dict.fromkeys(
            ("outputs", "peak_memory", "model_size"), expected
        )
        assert found["outputs"]["change"] == pytest.approx(2)
        assert found["peak_memory"]["after"] - found["peak_memory"]["before"] > 80e6
    assert {one["outcome"] for one in figures(outcome, "test_same_with_random_weights").values()} == {"within"}
    assert (
        figures(outcome, "test_metric")["metric"]["before"],
        figures(outcome, "test_metric")["metric"]["after"],
    ) == (1, 0)
    outcome.stdout.fnmatch_lines(["*LimitExceeded: worse than main: peak memory*"])


LEAVING = """
    import pytest
    import torch
    from pytest_alma import register_step

    kept = []

    def leave_garbage(model, context):
        def build(path):
            kept.append(torch.ones(20_000_000))
            path.touch()

        context.artifact("built", build)
        return model

    register_step("LEAVING", leave_garbage)

    @pytest.mark.conversions("LEAVING", gate_on={{"peak_memory": 0.5}}, max_regression=0.99)
    def test_memory(alma):
        model = torch.nn.Linear(8, 8)
        model.register_buffer("table", torch.ones({size}))
        alma(model, torch.ones(4, 8))
"""


@pytest.mark.slow
def test_what_converting_left_behind_hides_no_memory_from_a_baseline(project, run_pytest):
    project.write({"pytest.ini": INI, "test_speed.py": LEAVING.format(size=1)})
    run_pytest("--alma-baseline=stored.json", "--alma-update-baseline").assert_outcomes(passed=1)
    project.write({"test_speed.py": LEAVING.format(size=10_000_000)})
    outcome = run_pytest("--alma-baseline=stored.json")
    outcome.stdout.fnmatch_lines(["*LimitExceeded: worse than stored.json: peak memory*"])


STALLING = """
    import torch
    from models import Remembering, Stalling

    def test_cached(alma):
        alma.run(Remembering(), [torch.ones(4)], max_regression=0.5)  # on the real clock

    def test_stalls(alma):
        alma.run(Stalling(), [torch.ones(4)], max_time=5)
"""


@pytest.mark.slow
def test_a_stall_in_one_call_of_100_and_work_behind_a_cache_are_slower(project, run_pytest):
    project.commit({"pytest.ini": INI, "models.py": MODELS.format(changed=False), "test_speed.py": STALLING})
    project.write({"models.py": MODELS.format(changed=True)})
    outcome = run_pytest("--alma-against=main")
    assert verdicts(outcome) == {"test_stalls": "slower", "test_cached": "slower"}
    assert any("stalls, for" in line for line in outcome.results["test_stalls[EAGER]"]["comparison"]["differences"])


CONDITIONAL = """
    import torch
    from shop.net import Net, REPEATS

    if REPEATS > 20:
        def test_conditional(alma):
            alma(Net(), torch.ones(4, 128))

    def test_argument(alma):
        alma(lambda x, steps: x + steps, torch.ones(4), steps=REPEATS)
"""


@pytest.mark.slow
def test_a_test_that_the_ref_omits_or_calls_otherwise_is_incomparable(project, run_pytest):
    project.commit({**package(), "pytest.ini": INI, "test_speed.py": CONDITIONAL})
    project.write(package(SLOWER))
    outcome = run_pytest("--alma-against=main")
    assert (outcome.ret, set(verdicts(outcome).values())) == (1, {"incomparable"})
    assert "from steps=20 to steps=22" in outcome.results["test_argument[EAGER]"]["comparison"]["reason"]
    outcome.stdout.fnmatch_lines(["*Meet the condition under which the ref leaves the test out*"])


@pytest.mark.slow
def test_a_module_that_both_sides_skip_makes_no_first_run(project, run_pytest):
    skipped = "import pytest\npytest.importorskip('absent_package')\ndef test_never(alma): pass\n"
    project.commit({**package(), "pytest.ini": INI, "test_never.py": skipped})
    project.write({"test_speed.py": ONE_TEST})
    outcome = run_pytest("--alma-against=main")
    assert outcome.ret == 1
    outcome.stdout.fnmatch_lines(["*FAILED: nothing was compared*"])


@pytest.mark.slow
def test_a_model_in_a_changed_test_file_is_named_as_shared(project, run_pytest):
    test = "\n    def test_net(alma):\n        alma(Net(), torch.ones(4, 128))\n"
    project.commit({"pytest.ini": INI, "test_speed.py": NETWORK.format(repeats=2) + test})
    project.write({"test_speed.py": NETWORK.format(repeats=20) + test})
    outcome = run_pytest("--alma-against=main", "--alma-same-tests")
    outcome.stdout.fnmatch_lines(["*both sides ran the work tree's test_speed.py*"])
