"""The search for layers to leave in float, on layers whose harm is known and with a clock that only trials move."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_alma.backends.shared.tuning.search import Search, Verdict


class Quantization:
    def __init__(self, harms):
        self.harms, self.layers = harms, [f"layer{index}" for index in range(len(harms))]

    def runner(self, in_float):
        return sum(harm for index, harm in enumerate(self.harms) if index not in in_float)


class Limit:
    name, advice = "the limit", "Allow more"

    def __init__(self, most, spend=lambda seconds: None):
        self.most, self.spend, self.verdicts = most, spend, 0

    def harm(self, candidate):
        self.spend(1)
        return candidate

    def verdict(self, candidate):
        self.spend(10)
        self.verdicts += 1
        return Verdict(candidate <= self.most, (candidate,), f"the harm is {candidate}")


def search(harms, limit, seconds=math.inf):
    return Search(limit, seconds).run([lambda: Quantization(harms)])


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.data())
def test_the_fewest_layers_return_to_float_in_few_trials(harms, data):
    limit = Limit(data.draw(st.integers(min(harms), sum(harms))))
    choice = search(harms, limit)
    worst_first = sorted(harms, reverse=True)
    fewest = next(count for count in range(len(harms)) if sum(worst_first[count:]) <= limit.most)
    assert [harms[layer] for layer in choice.in_float] == worst_first[:fewest]
    assert limit.verdicts <= 10
    assert len(choice.notes) == bool(fewest)


@pytest.mark.parametrize("harms", [[5], [7, 5, 9]])
def test_a_limit_out_of_reach_leaves_one_layer_in_int8_and_says_so(harms):
    choice = search(harms, Limit(1))
    assert choice.draft.runner(choice.in_float) == 5
    assert f"cannot meet the limit: with only 1 of {len(harms)} layer" in choice.notes[-1]


@pytest.mark.parametrize("seconds", range(30, 200, 10))
def test_the_search_ends_in_time_and_says_what_that_cost(time, seconds):
    harms = [1, 1, 50, 1, 1, 1, 40, 1, 30, 1, 1, 20, 1, 1, 1, 10] * 2
    choice = search(harms, Limit(25, time.spend), seconds)
    assert time.now <= 0.8 * seconds
    if choice.draft.runner(choice.in_float) > 25:
        assert "ran out of time before it met the limit" in choice.notes[-1]
    elif len(choice.in_float) > 10:
        assert "fewer layers in float may do" in choice.notes[-1]
    assert seconds < 180 or len(choice.in_float) == 10


def test_a_second_draft_is_made_only_after_a_miss_and_kept_only_if_it_is_more_exact():
    first, better, worse = Quantization([4, 4]), Quantization([1, 1]), Quantization([9, 9])
    assert Search(Limit(8), math.inf).run([lambda: first, pytest.fail]).draft is first
    for second, wanted, in_float in [(better, better, 0), (worse, first, 1)]:
        choice = Search(Limit(5), math.inf).run([lambda: first, lambda second=second: second])
        assert (choice.draft, len(choice.in_float)) == (wanted, in_float)
