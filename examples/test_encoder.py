"""A sentence encoder as it is shipped: from texts to vectors, within a limit on what it finds."""

import pytest

import pytest_alma

library = pytest.importorskip("sentence_transformers", reason='pip install "pytest-alma[examples]"')

NAME = "sentence-transformers/all-MiniLM-L6-v2"
# A real test needs a few hundred of each kind.
ANSWERS = {
    "When does the train leave?": "The service to the coast departs at a quarter past nine.",
    "How do I reset my password?": "Follow the link in the email to choose a new login secret.",
    "Why is my bread so flat?": "Dough rises poorly if the yeast is old or the kitchen is cold.",
    "How long does the battery last?": "The laptop runs for about eleven hours on one charge.",
}
TIMED = [
    ["Where is the nearest pharmacy that is open at night?", "The committee put off its vote until the spring."],
    ["A heron stood in the shallows and waited.", "Thank you."],
]
CALIBRATION = [
    ["She repaired the fence before the storm came.", "Is this seat taken?"],
    ["The museum shows maps from five centuries, and entry is free on Sundays.", "Prices rose again in March."],
]


def recall(encode):
    nearest = (encode(list(ANSWERS)) @ encode(list(ANSWERS.values())).T).argmax(1)
    return (nearest == range(len(ANSWERS))).mean()


@pytest.mark.conversions("EAGER", "ONNX_CPU", "ONNX_INT8_TUNED", "OPENVINO_INT8", max_metric_drop=0.01)
def test_encoder(alma):
    result = alma.run(library.SentenceTransformer(NAME).encode, TIMED, calibration=CALIBRATION, metric=recall)
    if result.artifact:  # with --alma-save
        encode = pytest_alma.load(result.artifact, library.SentenceTransformer(NAME))
        assert recall(encode) == 1
        assert encode("One text alone.").shape == (384,)
