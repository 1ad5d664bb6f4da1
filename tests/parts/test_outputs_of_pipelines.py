import numpy as np
import pytest
from PIL import Image

from pytest_alma.checking.outputs import comparing

PHOTO = np.random.default_rng(0).integers(20, 200, (16, 16, 3), dtype=np.uint8)


def compare(actual, expected, tolerance=1e-4):
    return comparing.compare([(comparing.snapshot(actual), comparing.snapshot(expected))], tolerance)


def test_an_image_is_judged_by_its_levels_and_may_round_to_the_next_one():
    photo = Image.fromarray(PHOTO)
    assert compare(Image.fromarray(PHOTO + 1), photo).error == 0
    assert "relative error of 0.02" in compare(Image.fromarray(PHOTO + 3), photo).mismatch
    assert compare(Image.fromarray(PHOTO + 3), photo, 0.05).mismatch is None


def test_a_map_of_labels_has_no_such_slack():
    labels = PHOTO[..., 0] % 4
    assert compare(Image.fromarray(labels + 1), Image.fromarray(labels), 0.05).error == 1


def test_rounded_records_are_judged_as_tensors_of_their_fields():
    right = [{"label": label, "score": score} for label, score in zip("abab", (0.9, 0.8, 0.7, 1e-4), strict=True)]
    tiny_score = [*right[:3], {"label": "b", "score": 2e-4}]
    one_label = [*right[:3], {"label": "a", "score": 1e-4}]
    assert compare(tiny_score, right, 0.05).error == pytest.approx(7e-5, rel=0.1)
    assert (compare(one_label, right, 0.5).error, compare(one_label, right, 0.5).mismatch) == (0.25, None)
    assert (
        compare(one_label, right, 0.05).mismatch == "output[3].label is another text than the unconverted model gives"
    )
    assert compare(tiny_score, right).mismatch
