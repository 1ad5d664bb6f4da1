import datetime
import enum
import io
import math
from array import array
from collections import deque
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_alma.checking.outputs import comparing

ONES = torch.ones(4)


def compare(actual, expected, tolerance=1e-4):
    return comparing.compare([(comparing.snapshot(actual), comparing.snapshot(expected))], tolerance)


@given(st.floats(0, 2), st.floats(1e-12, 1e12))
def test_the_error_is_relative_at_any_scale(error, scale):
    expected = torch.tensor([1.0, -2.0, 3.0], dtype=torch.float64) * scale
    assert compare(expected * (1 + error), expected).error == pytest.approx(error, abs=1e-9)


def test_a_small_output_cannot_hide_behind_a_large_one():
    check = compare({"big": ONES * 1e6, "small": [ONES * 1.5]}, {"big": ONES * 1e6, "small": [ONES]})
    assert check.mismatch == "output.small[0] has a relative error of 0.5; the tolerance is 0.0001"


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
def test_masked_values_neither_fail_nor_hide_an_error(mask):
    expected = torch.tensor([1.0, mask])
    assert compare(expected.clone(), expected).mismatch is None
    assert compare(torch.tensor([2.0, mask]), expected).error == 1
    assert compare(torch.tensor([1.0, -1.0]), expected).mismatch


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ((ONES,), (ONES, ONES), "output[1] missing"),
        ({"a": ONES, "b": ONES}, {"a": ONES}, "output.b unexpected"),
        (ONES[:1], ONES, "has the shape [1], not [4]"),
        (ONES.long(), ONES, "has the type torch.int64"),
        (ONES * math.nan, ONES, "4 NaN or infinite values"),
        (ONES * math.inf, ONES, "4 NaN or infinite values"),
        (ONES * math.nan, ONES * math.nan, "NaN even in the unconverted model"),
        (torch.ones(4, 2), ONES * 1j, "is complex, and the conversion gave torch.float32"),
        ("cat", "dog", "is another text"),
        ("cat", ONES, "has the type str, not Tensor"),
        (None, None, "nothing that can be compared"),
    ],
)
def test_these_fail_at_any_tolerance(actual, expected, message):
    assert message in compare(actual, expected, math.inf).mismatch


def test_ids_are_compared_by_the_share_that_differs():
    assert compare(torch.tensor([50000, 7, 7, 7]), torch.tensor([50001, 7, 7, 7])).error == 0.25


def test_an_output_of_zeros_is_compared_absolutely():
    assert compare(ONES * 0.01, ONES * 0).error == pytest.approx(0.01)


def test_numpy_arrays_and_numbers_are_compared_too():
    assert compare((np.ones(3), 3.0), (np.ones(3), 2.0)).error == 0.5


class Animal(enum.Enum):
    CAT, DOG = 0, 1


class Colour(str, enum.Enum):
    RED, BLUE = "red", "blue"


class Slotted:
    __slots__ = ("__score", "unset")

    def __init__(self, score):
        self.__score = score


class Tags(set):
    """It has a `__dict__`, which does not hold its members."""


class Scorer:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self):
        return self.weight


def in_a_circle(value):
    node = {"value": value}
    node["self"] = node
    return node


KINDS = {
    "enum": lambda n: list(Animal)[n],
    "enum of text": lambda n: list(Colour)[n],
    "slots": lambda n: Slotted(ONES + n),
    "set": lambda n: {"a", "b", ("c", n)},
    "heir of a set": lambda n: Tags([n]),
    "deque": lambda n: deque([ONES + n]),
    "decimal": Decimal,
    "date": lambda n: datetime.date(2020, 1, 1 + n),
    "path": lambda n: Path(str(n)),
    "bytearray": lambda n: bytearray([n]),
    "array": lambda n: array("d", [n]),
    "stream": lambda n: io.BytesIO(bytes([n])),
    "exception": ValueError,
    "class": lambda n: (int, float)[n],
    "callable object": lambda n: Scorer(ONES + n),
    "huge integer": lambda n: 2**80 + n,
    "array of objects": lambda n: np.array([None, torch.arange(5000) == 2500 * n], dtype=object),
    "records": lambda n: np.array([(n, 2.0)], dtype="i4, f4"),
    "circle": in_a_circle,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_leaf_of_any_type_is_compared(kind, tmp_path):
    torch.save(comparing.snapshot({"it": KINDS[kind](0), "sure": True}), tmp_path / "expected.pt")
    expected = torch.load(tmp_path / "expected.pt")
    same, other = (
        comparing.compare([(comparing.snapshot({"it": KINDS[kind](n), "sure": True}), expected)], 1e-4) for n in (0, 1)
    )
    assert (same.error, same.mismatch, same.notes, same.worst_output) == (0, None, (), None)
    assert other.worst_output.startswith("output.it")
    assert other.worst_output in other.mismatch


def test_a_leaf_that_cannot_be_read_is_named():
    check = compare({"x": ONES, "f": lambda: 1}, {"x": ONES, "f": lambda: 2})
    assert check.notes == ("did not compare output.f: the value of such an object cannot be read",)
    assert "nothing that can be compared" in compare(lambda: 1, lambda: 1).mismatch


def test_a_caches_floating_type_may_change_with_the_conversion():
    assert compare((ONES, torch.bfloat16), (ONES, torch.float32)).mismatch is None


def adjacency(places, weights):
    return torch.sparse_coo_tensor(torch.tensor([places, places]), weights, (10**6, 10**6), check_invariants=True)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_outputs_are_compared_without_their_zeros():
    expected = adjacency([0, 7], [3.0, 4.0])
    assert compare(adjacency([7, 0, 7, 9], [1.0, 3.0, 3.0, 0.0]), expected).error == 0
    assert compare(expected.to_sparse_csr(), expected).error == 0
    assert compare(adjacency([7], [4.0]), expected).error == pytest.approx(0.6)
    assert compare(adjacency([0, 7, 8], [3.0, 4.0, 5.0]), expected).error == pytest.approx(1)
    assert compare(torch.eye(3) * 2, torch.eye(3).to_sparse()).error == pytest.approx(1)
    assert compare(adjacency([7], [0.0]) * 0, adjacency([7], [0.0]) * 0).error == 0


@pytest.mark.parametrize("tolerance", [1e-4, 0.05, 0.5])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_a_mask_may_not_lose_or_invent_its_rare_value(dtype, tolerance):
    rare, none = (torch.arange(1_000_000) < count for count in (90, 0))
    for actual, expected in [(none, rare), (rare, none), (~none, ~rare), (rare.flip(0), rare)]:
        assert compare(actual.to(dtype), expected.to(dtype), tolerance).mismatch
    assert compare((torch.arange(1_000_000) < 89).long(), rare.long(), tolerance).mismatch is None


def test_a_label_map_may_not_lose_a_rare_class():
    expected = torch.arange(10_000) % 3
    expected[:60] = 7
    check = compare(expected.clamp(max=2), expected, 0.05)
    assert "has the value 7 in 0 places and the unconverted model's in 60" in check.mismatch


def noisy(values, share):
    return values * (1 + share * torch.randn(values.shape, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize("rows", [2, 4, 64])
@pytest.mark.parametrize("tolerance", [1e-4, 0.01, 0.05, 0.5])
def test_a_small_column_may_not_be_zeroed_beside_large_ones(tolerance, rows):
    torch.manual_seed(0)
    expected = torch.randn(rows, 3) * torch.tensor([1e4, 1e-2, 1e4])
    actual = noisy(expected, tolerance / 10)
    assert compare(actual, expected, tolerance).mismatch is None
    actual[:, 1] = 0
    check = compare(actual, expected, tolerance)
    assert "output has a relative error of 1 at index 1 of dimension 1" in check.mismatch
    assert check.error == pytest.approx(1)


@pytest.mark.parametrize("shape", [(8, 6), (1, 6), (6,)])
@pytest.mark.parametrize("factor", [0, -1, 1.1])
def test_a_small_part_may_not_be_wrong_where_the_rest_is_exact(shape, factor):
    expected = torch.full(shape, 1e4)
    expected[..., 2] = 0.2
    actual = expected.clone()
    actual[..., 2] *= factor
    assert "at index 2 of" in compare(actual, expected).mismatch


def test_one_sample_of_many_may_not_be_destroyed():
    torch.manual_seed(0)
    expected = torch.randn(1000, 16)
    actual = expected.bfloat16()
    actual[5] = actual[6]
    assert "at index 5 of dimension 0" in compare(actual, expected, 0.05).mismatch


def test_a_signal_may_not_vanish_into_its_offset():
    expected = 1e5 + torch.arange(8.0)
    assert "everywhere" in compare(torch.full([8], 1e5), expected).mismatch


HEADS = {
    "logits": lambda x: x,
    "rectified": lambda x: (x - 2).relu(),
    "pooled": lambda x: (x[..., None] + torch.linspace(-3, -1, 5)).relu().mean(-1),
    "softmax": lambda x: (4 * x).softmax(-1),
    "sigmoid": lambda x: (4 * x - 8).sigmoid(),
    "labels": lambda x: x.argmax(-1),
    "mask": lambda x: x > 2,
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("tolerance", [1e-4, 0.01, 0.05, 0.5])
def test_rounding_noise_is_not_taken_for_a_destroyed_part(head, tolerance):
    torch.manual_seed(0)
    for shape in [(1, 2), (4, 1), (4, 3), (1, 1000), (2, 300), (16, 10), (4, 9, 64)] * 10:
        exact = torch.randn(shape)
        check = compare(HEADS[head](exact + torch.randn(shape) * tolerance / 10), HEADS[head](exact), tolerance)
        assert "as a whole" not in (check.mismatch or "")


def test_a_dead_channel_may_underflow():
    torch.manual_seed(0)
    expected = torch.randn(8, 4) * torch.tensor([1, 1e-9, 1e-30, 1])
    assert compare(expected.half(), expected, 0.01).mismatch is None


def test_where_a_metric_judges_logits_at_a_tie_are_not_lost_by_rounding():
    usual, tied = torch.tensor([[3.0, -3.0]]), torch.tensor([[0.05, -0.05]])

    def mismatch(given, tolerance):
        pairs = [(given, tied), (usual + 0.2, usual), (-usual, -usual)]
        return comparing.compare([tuple(map(comparing.snapshot, pair)) for pair in pairs], tolerance).mismatch

    assert not mismatch(tied - 0.2, 0.9)
    assert mismatch(usual, 0.9)
    assert mismatch(tied - 0.2, 0.15)
