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
def test_a_long_answer_fails_if_its_last_tokens_lose_their_cache(pytester, run_pytest):
    project = Project(pytester.path)
    # The ref is as slow in its first call, and then has a cache.
    model = MODEL.format(prompt=0.05, token='0.3 if is_late(kwargs["position_ids"].item()) else 0.04')
    model += "\n    def is_late(position, seen=[]):\n        seen.append(position)\n        return position > 15"
    test = TEST.replace("warmup=1, ", "")
    project.commit({"pytest.ini": INI, "model.py": f"{model} and seen.count(position) == 1", "test_chat.py": test})
    project.write({"model.py": model})
    outcome = run_pytest("--alma-against=main", "--alma-max-regression=0.2")
    outcome.assert_outcomes(failed=1)
    (entry,) = outcome.results.values()
    found = {figure["name"]: figure["outcome"] for figure in entry["comparison"]["figures"] if figure["limit"]}
    assert (entry["verdict"], found["time_per_token"]) == ("slower", "worse")
    assert found["time_to_first_token"] != "worse"
    per_token = next(figure for figure in entry["comparison"]["figures"] if figure["name"] == "time_per_token")
    assert 0.04 <= per_token["before"] < 0.3
