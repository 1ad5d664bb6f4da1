"""The gate on a generation, in a real repository."""

import pytest
from gate_helpers import CLOCK, INI, Project

MODEL = (
    CLOCK
    + """
    def brief(_, __, kwargs):
        spend({prompt} if kwargs["input_ids"].shape[1] > 1 else 0.03)

    def long(_, __, kwargs, seen=[]):
        if kwargs["input_ids"].shape[1] > 1:
            return spend(0.05)
        seen.append(position := kwargs["position_ids"].item())
        # In its first call, a model with a cache is as slow as one without.
        is_cached = {has_cache} and seen.count(position) > 1
        spend(0.06 if position > 15 and not is_cached else 0.04)
"""
)
TESTS = """
    import transformers
    from model import brief, long

    def generate(alma, hook, **settings):
        sizes = dict(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        model.register_forward_pre_hook(hook, with_kwargs=True)
        alma.generate(model, None, [[1, 2, 3]], max_new_tokens=16, max_time=0.3, **settings)

    def test_prompt(alma):
        generate(alma, brief, warmup=1)

    def test_last_tokens(alma):
        generate(alma, long)
"""


def gated(entry):
    return {figure["name"]: figure for figure in entry["comparison"]["figures"] if figure["limit"]}


@pytest.mark.slow
def test_a_slower_prompt_fails_and_so_do_last_tokens_that_lose_their_cache(pytester, run_pytest):
    project = Project(pytester.path)
    project.commit({"pytest.ini": INI, "model.py": MODEL.format(prompt=0.05, has_cache=True), "test_chat.py": TESTS})
    project.write({"model.py": MODEL.format(prompt=0.055, has_cache=False)})
    outcome = run_pytest("--alma-against=main")
    outcome.assert_outcomes(failed=2)
    prompt, last_tokens = outcome.results.values()
    found = [(one["verdict"], {name: f["outcome"] for name, f in gated(one).items()}) for one in (prompt, last_tokens)]
    assert found == [
        ("unchanged", {"time_to_first_token": "worse", "time_per_token": "within"}),
        ("slower", {"time_to_first_token": "within", "time_per_token": "worse"}),
    ]
    outcome.stdout.fnmatch_lines(["*worse than main*time to first token (the prompt)*", "Tokens/s against*"])
    assert gated(last_tokens)["time_per_token"]["before"] == pytest.approx(0.04, rel=1e-3)
