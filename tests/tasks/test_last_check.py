"""The last check of `optimize`, with a stand-in for the winner's folder that has a known fault."""

import copy
from pathlib import Path

import language_models
import pytest
import torch
import transformers
from test_tasks import saved_bert

import pytest_alma
from pytest_alma.saved import loading
from pytest_alma.tasks import plan

SAMPLE = next(Path(__file__).parent.parent.glob("samples/**/manifest.json")).parent


@pytest.fixture
def finding(monkeypatch):
    def find(prepared, served):
        monkeypatch.setattr(loading, "load", lambda *_: served)
        return plan.of(prepared, None, 1e-3, new_tokens=8).last_check.finding(SAMPLE, prepared.model)

    return find


@pytest.mark.parametrize(("spoiled", "is_rejected"), [(0, False), (1, True)], ids=["padding", "text"])
def test_only_what_is_no_padding_counts_at_the_extremes(finding, tmp_path, spoiled, is_rejected):
    prepared = pytest_alma.prepare(*saved_bert(tmp_path, transformers.BertModel, texts=10))

    def served(**inputs):
        outputs, mask = prepared.model(**inputs), inputs["attention_mask"]
        if mask.shape[1] == 64:
            outputs.last_hidden_state[mask == spoiled] *= -9
        return outputs

    found = finding(prepared, served)
    assert found.words == "a mean cosine of 1 for 4 unseen texts"
    assert ("far off" in (found.objection or "")) == is_rejected


def test_a_leader_that_disagrees_on_unseen_samples_is_found_without_its_folder(tmp_path):
    prepared = pytest_alma.prepare(*saved_bert(tmp_path, texts=10))
    check = plan.of(prepared, None, 300).last_check
    assert check.early_objection(prepared.model, "cpu") is None
    prepared.model.classifier.weight.data.neg_()
    assert check.early_objection(prepared.model, "cpu") == "it has only the same label for 0% of 4 unseen texts"


def generator(folder, kind, prompts=tuple(f"the sky {number} is" for number in range(30))):
    model = language_models.model(kind)
    model.generation_config.update(no_repeat_ngram_size=1, min_new_tokens=8, do_sample=True)
    model.save_pretrained(folder)
    language_models.tokenizer().save_pretrained(folder)
    (folder / "prompts.txt").write_text("\n".join(prompts))
    return pytest_alma.prepare(folder, folder / "prompts.txt")


def test_a_folder_that_converts_its_original_is_not_judged_by_itself(tmp_path, monkeypatch):
    def load(_, original):
        original.lm_head.weight = torch.nn.Parameter(original.lm_head.weight.roll(1, 0))
        return original

    monkeypatch.setattr(loading, "needs_the_original", lambda _: True)
    monkeypatch.setattr(loading, "load", load)
    prepared = generator(tmp_path, "llama")
    found = plan.of(prepared, None, 1e6, new_tokens=8).last_check.finding(SAMPLE, prepared.model, seconds_left=0)
    assert found.score < 0.1
    assert "of 128 steps" in found.words


def test_prompts_that_leave_no_room_for_an_answer_are_counted(tmp_path):
    prepared = generator(tmp_path, "gpt2", ["the sky", "blue " * 40])
    assert (prepared.samples, prepared.medium.described) == (["the sky"], ", without 1 of over 32 tokens")
    with pytest.raises(pytest_alma.UsageError, match="every prompt has over 32 tokens"):
        generator(tmp_path, "gpt2", ["blue " * 40])


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_what_the_folder_writes_is_judged_under_the_models_own_config(finding, tmp_path, kind):
    prepared = generator(tmp_path, kind)
    served = copy.deepcopy(prepared.model)
    assert finding(prepared, served) == (1, "the same next token at 100% of 128 steps after 16 unseen texts", None)
    served.lm_head.weight = torch.nn.Parameter(served.lm_head.weight.roll(1, 0))
    assert finding(prepared, served).objection.startswith("it has only the same next token at")
