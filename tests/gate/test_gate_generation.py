"""The gate on a generation, in a real repository."""

import pytest
from gate_helpers import INI, Project

MODEL = """
    import time

    def pause(_, __, kwargs):
        time.sleep({prompt} if kwargs["input_ids"].shape[1] > 1 else {token})
"""
TEST = """
    import transformers
    from model import pause

    def test_chat(alma):
        sizes = dict(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        model.register_forward_pre_hook(pause, with_kwargs=True)
        alma.generate(model, None, [[1, 2, 3]], max_new_tokens=16, warmup=1, max_time=0.5)
"""


@pytest.mark.slow
def test_a_slower_prompt_fails_although_throughput_is_within_its_limit(pytester, run_pytest):
    project = Project(pytester.path)
    project.commit({"pytest.ini": INI, "model.py": MODEL.format(prompt=0.001, token=0.01), "test_chat.py": TEST})
    project.write({"model.py": MODEL.format(prompt=0.04, token=0.01)})
    outcome = run_pytest("--alma-against=main")
    outcome.assert_outcomes(failed=1)
    (entry,) = outcome.results.values()
    found = {figure["name"]: figure["outcome"] for figure in entry["comparison"]["figures"] if figure["limit"]}
    assert (entry["verdict"], found) == ("unchanged", {"time_to_first_token": "worse", "time_per_token": "within"})
    outcome.stdout.fnmatch_lines(["*worse than main*time to first token (the prompt)*", "Tokens/s against*"])


@pytest.mark.slow
def test_a_long_answer_fails_if_only_its_last_tokens_are_slower(pytester, run_pytest):
    project = Project(pytester.path)
    project.commit({"pytest.ini": INI, "model.py": MODEL.format(prompt=0.05, token=0.04), "test_chat.py": TEST})
    late = '0.2 if kwargs["position_ids"].item() > 15 else 0.04'
    project.write({"model.py": MODEL.format(prompt=0.05, token=late)})
    outcome = run_pytest("--alma-against=main", "--alma-max-regression=0.2")
    outcome.assert_outcomes(failed=1)
    (entry,) = outcome.results.values()
    found = {figure["name"]: figure["outcome"] for figure in entry["comparison"]["figures"] if figure["limit"]}
    assert (entry["verdict"], found["time_per_token"]) == ("slower", "worse")
    assert found["time_to_first_token"] != "worse"
