"""Finding a model's task, and judging a model in its terms."""

import json
from types import SimpleNamespace

import language_models
import pytest
import torch
import transformers

import pytest_alma
from pytest_alma import UsageError
from pytest_alma.tasks import agreement, kinds, plan, pooling
from pytest_alma.tasks.agreement import Cosine, Labels, Words

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("kind", "architecture", "task"),
    [
        ("distilbert", "DistilBertForSequenceClassification", "text-classification"),
        ("bert", "BertForTokenClassification", "token-classification"),
        ("bert", "BertModel", "embeddings"),
        ("bert", "BertForQuestionAnswering", "other"),
        ("gpt2", "GPT2LMHeadModel", "text-generation"),
        ("t5", "T5ForConditionalGeneration", "text-generation"),
        ("resnet", "ResNetForImageClassification", "image-classification"),
        ("deit", "DeiTForImageClassificationWithTeacher", "image-classification"),
        ("whisper", "WhisperForConditionalGeneration", "speech"),
        ("wav2vec2", "Wav2Vec2ForCTC", "speech"),
    ],
)
def test_the_task_follows_from_the_saved_class(kind, architecture, task):
    assert kinds.of(transformers.AutoConfig.for_model(kind), architecture).name == task


def saved_bert(folder, kind=transformers.BertForSequenceClassification, texts=200, **changes):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=320, max_position_embeddings=64, initializer_range=1.0, **SIZES, **changes
    )
    kind(config).save_pretrained(folder)
    tokenizer = language_models.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    (folder / "texts.txt").write_text("\n".join(f"the sky {number**3} is blue" for number in range(texts)))
    return folder, folder / "texts.txt"


def test_each_use_has_samples_of_its_own_and_a_wrong_model_disagrees(tmp_path):
    prepared = pytest_alma.prepare(*saved_bert(tmp_path))

    def rows(calls):
        pairs = (zip(call.kwargs["input_ids"], call.kwargs["attention_mask"], strict=True) for call in calls)
        return {tuple(ids[mask == 1].tolist()) for some in pairs for ids, mask in some}

    choosing, unseen, calibrating = map(rows, (prepared.agreement.calls, prepared.unseen.calls, prepared.calibration))
    assert len(choosing | unseen | calibrating) == len(choosing) + len(unseen) + len(calibrating) == 80 + 80 + 32
    assert rows(prepared.batches) <= choosing
    assert prepared.unseen(prepared.model) == 1
    assert prepared.unseen(lambda **inputs: SimpleNamespace(logits=-prepared.model(**inputs).logits)) == 0
    assert max(one.calls[0].kwargs["input_ids"].shape[1] for one in prepared.extremes) == 64


@pytest.mark.parametrize(
    ("texts", "remark"),
    [(None, "need --data"), (6, "need 10 different texts, and the data has 6"), (20, "has 8 samples, and needs 50")],
)
def test_too_little_data_cannot_vouch_for_a_lossy_conversion(tmp_path, texts, remark):
    folder, data = saved_bert(tmp_path, texts=texts or 1)
    made = plan.of(pytest_alma.prepare(folder, texts and data), None, 300)
    assert remark in made.remark
    assert (made.lossless_only, made.limits.get("tolerance")) == ((False, 0.05) if texts == 20 else (True, None))


def test_answers_that_a_constant_model_would_get_right_are_doubted():
    assert "the same label" in Labels().doubt([(1,)] * 99 + [(0,)], 0.98)
    assert "the same label" in Labels(per_token=True).doubt([(0,) * length for length in range(1, 60)], 0.98)
    assert Labels().doubt([(1,), (0,)] * 25, 0.98) is None
    assert "their mean" in Cosine(None).doubt(list(1 + torch.eye(8) / 100), 0.99)


def test_a_single_score_is_judged_by_its_spread(tmp_path):
    scores = pytest_alma.prepare(*saved_bert(tmp_path, num_labels=1, texts=10)).measure
    right = list(torch.tensor([[-11.25], [-10.75]]))
    assert scores.agreement([torch.tensor([-11.0])] * 2, right) == 0
    assert scores.agreement([one + 0.025 for one in right], right) == pytest.approx(0.9, abs=1e-4)


def test_texts_that_are_all_cut_to_one_length_still_give_a_model_for_any(tmp_path):
    folder, data = saved_bert(tmp_path)
    data.write_text("\n".join(f"{number} {'blue ' * 99}" for number in range(10)))
    assert len({call.kwargs["input_ids"].shape[1] for call in pytest_alma.prepare(folder, data).agreement.calls}) > 1


def test_words_are_counted_as_a_word_error_rate_counts_them():
    right = [["the", "train", "was", "late"], ["it", "rained"], []]
    given = [["a", "train", "late"], ["it", "rained", "hard"], []]
    assert Words(None, True).agreement(given, right) == 1 - 3 / 6
    assert agreement.Labels().in_words(0.9799, "them") == "the same label for 97.9% of them"


def test_a_head_without_weights_and_a_missing_tokenizer_are_refused(tmp_path):
    folder, _ = saved_bert(tmp_path, transformers.BertModel)
    with pytest.raises(UsageError, match="would answer at random"):
        _ = pytest_alma.prepare(folder, task="text-classification").model
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UsageError, match="has no tokenizer"):
        pytest_alma.prepare(folder)


def test_a_weight_that_only_training_uses_may_be_missing(tmp_path):
    config = transformers.Dinov2Config(image_size=8, patch_size=4, **SIZES)
    model = transformers.Dinov2Model(config)
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "mask" not in k})
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    assert torch.equal(pytest_alma.prepare(tmp_path).model.embeddings.cls_token, model.embeddings.cls_token)


def test_an_untrained_pooler_does_not_judge_an_image_encoder(tmp_path):
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)).save_pretrained(
        tmp_path
    )
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    assert type(pytest_alma.prepare(tmp_path, task="embeddings").measure) is agreement.Measure


def test_a_model_of_sound_needs_no_tokenizer_and_one_with_two_encoders_is_refused(tmp_path):
    config = transformers.Wav2Vec2Config(conv_dim=[4] * 7, num_conv_pos_embedding_groups=1, **SIZES)
    transformers.Wav2Vec2Model(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    prepared = pytest_alma.prepare(tmp_path)
    assert prepared.unseen(prepared.model) == 1
    transformers.CLIPConfig(architectures=["CLIPModel"]).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="one encoder for texts and one for images"):
        pytest_alma.prepare(tmp_path)


def test_the_longest_probe_is_bounded_in_a_script_without_spaces(tmp_path):
    folder, data = saved_bert(tmp_path)
    data.write_text("\n".join(f"{number}{'天空是蓝色的' * 9}" for number in range(10)), encoding="utf-8")
    prepared = pytest_alma.prepare(folder, data)
    prepared.tokenizer.model_max_length = 32_768
    assert 512 < max(call.kwargs["input_ids"].shape[1] for call in prepared.medium.extremes(prepared.samples)) <= 1024


def test_a_repositorys_code_runs_only_when_asked(tmp_path):
    folder, _ = saved_bert(tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    own = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(own))
    with pytest.raises(UsageError, match="--trust-remote-code"):
        pytest_alma.prepare(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "lasttoken"])
def test_embeddings_are_pooled_as_sentence_transformers_pools_them(tmp_path, mode, torch_as_it_was):
    from sentence_transformers.sentence_transformer.modules import Pooling

    theirs, mask = Pooling(4, pooling_mode=mode), torch.tensor([[1, 1, 1], [1, 1, 0]])
    theirs.save(str(tmp_path))
    modules = [{"type": "a.Transformer", "path": ""}, {"type": "a.Pooling", "path": "."}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))

    def declared():
        return pooling.declared("it", lambda name: str(tmp_path / name) if (tmp_path / name).exists() else None)

    states = torch.randn(2, 3, 4)
    right = theirs({"token_embeddings": states.clone(), "attention_mask": mask})["sentence_embedding"]
    torch.testing.assert_close(declared()(states, mask), right)
    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"type": "a.Dense", "path": "2"}]))
    with pytest.raises(UsageError, match="a Dense module"):
        declared()
