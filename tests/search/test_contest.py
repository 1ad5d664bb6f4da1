"""The policy of AUTO, on scripted measurements and a clock that moves only by them."""

import math
from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_alma.results import Interval, Result
from pytest_alma.search.candidates import Candidate
from pytest_alma.search.contest import Contest, Showing


@dataclass
class Script:
    """`afresh` is the speed-up, or the objection, in the full measurement."""

    speedup: float = 1.0
    error: float = 0.0
    seconds: float = 5.0
    objection: str | None = None
    afresh: float | str | None = None
    interrupts: BaseException | None = None


def showing(name, speedup, error=0.0, objection=None):
    interval = Interval(0.99 * speedup, 1.01 * speedup)
    result = Result("", name, "success", throughput=1.0, speedup=speedup, speedup_interval=interval, output_error=error)
    return Showing(result, objection, confirming=6)


class Referee:
    def __init__(self, scripts):
        self.scripts, self.time, self.log, self.bars = {"EAGER": Script(), **scripts}, 0.0, [], []

    def now(self):
        return self.time

    def screen(self, candidate, seconds, bar, most):
        name = candidate.name + " by parts" * candidate.by_parts
        script = self.scripts[name]
        self.log.append(name)
        self.bars.append(bar)
        if script.interrupts:
            raise script.interrupts
        self.time += min(script.seconds, seconds)
        if script.seconds > seconds:
            return Showing(None, "it hung")
        if not script.speedup:
            return Showing(None, "it broke", broke=True)
        return showing(name, script.speedup, script.error, script.objection)

    def confirm(self, candidate, seconds):
        name = candidate.name + " by parts" * candidate.by_parts
        script = self.scripts[name]
        self.log.append(f"confirm {name}")
        self.time += min(6, seconds)
        if seconds < 6 or isinstance(script.afresh, str):
            return Showing(None, script.afresh or "it hung")
        return showing(name, script.afresh or script.speedup, script.error)


def contest(scripts, candidates=None, budget=100, eager=None):
    referee = Referee(scripts)
    first = showing("EAGER", 1.0, objection=eager)
    held = Contest(candidates or list(map(Candidate, scripts)), first, budget, referee, has_parts=True)
    winner = held.winner()
    trials = {one.conversion + " by parts" * one.by_parts: one for one in held.trials(winner)}
    return winner, trials, referee


def test_the_fastest_that_is_good_enough_wins_with_its_fresh_figure():
    scripts = {"A": Script(2), "B": Script(5, objection="too wrong"), "C": Script(3.3, afresh=3), "D": Script(1.5)}
    winner, trials, referee = contest(scripts)
    assert winner.name == "C"
    assert referee.log == ["A", "B", "C", "D", "confirm C"]
    assert referee.bars == [1, 2, 2, 3.3]
    assert (trials["C"].speedup, trials["C"].seconds, trials["C"].reason) == (3, 11, None)
    assert [trials[name].reason for name in "AB"] == ["it is slower than C", "too wrong"]


@pytest.mark.parametrize(("lossy", "expected"), [(2.08, "EXACT"), (2.2, "LOSSY")])
def test_within_a_tie_the_more_exact_one_wins(lossy, expected):
    winner, trials, _ = contest({"LOSSY": Script(lossy, 0.02), "EXACT": Script(2, 1e-6)})
    assert winner.name == expected
    assert (trials["LOSSY"].reason == "it is tied with EXACT, which is more exact") == (expected == "EXACT")


def test_rounding_does_not_decide_a_tie():
    assert contest({"A": Script(2, 1e-7), "B": Script(2.04, 3e-6)})[0].name == "B"


@pytest.mark.parametrize("script", [Script(0.7), Script(1.02), Script(1.3, afresh=1.01), Script(0)])
def test_eager_wins_if_nothing_is_clearly_faster(script):
    winner, trials, referee = contest({"A": script})
    assert winner.name == "EAGER"
    assert referee.log[-1] == "confirm EAGER"
    assert trials["A"].reason


def test_the_runner_up_wins_if_the_best_fails_afresh():
    winner, trials, _ = contest({"A": Script(4, afresh="too wrong"), "B": Script(2)})
    assert winner.name == "B"
    assert (trials["A"].speedup, trials["A"].reason) == (4, "measured afresh, too wrong")


def test_a_slower_one_wins_where_eager_misses_a_limit():
    assert contest({"SMALL": Script(0.8)}, eager="too large")[0].name == "SMALL"
    assert contest({"SMALL": Script(0.8, objection="too large")}, eager="too large")[0].name == "EAGER"


def test_one_that_hangs_costs_only_its_slice():
    winner, trials, _ = contest({"HANGS": Script(seconds=math.inf), "B": Script(2)}, budget=90)
    assert winner.name == "B"
    assert trials["HANGS"].seconds == 30


def test_a_costly_one_is_left_out_when_time_is_short_and_a_cheap_one_is_not():
    scripts = {"A": Script(2, seconds=10), "COSTLY": Script(9), "CHEAP": Script(3)}
    winner, trials, _ = contest(scripts, [Candidate("A"), Candidate("COSTLY", 6), Candidate("CHEAP")], budget=60)
    assert winner.name == "CHEAP"
    assert (trials["COSTLY"].seconds, trials["COSTLY"].reason) == (None, "too little of search_time was left")


@pytest.mark.parametrize(("int8", "is_tried"), [(2.9, True), (3.1, False)])
def test_a_costly_lossless_one_is_left_out_when_two_of_its_kind_are_far_behind(int8, is_tried):
    scripts = {"A": Script(2), "B": Script(1.8), "INT8": Script(int8, 0.01), "COMPILER": Script(2), "CHEAP": Script()}
    lined_up = [*map(Candidate, "AB"), Candidate("INT8", is_lossless=False), Candidate("COMPILER", 4)]
    _, trials, referee = contest(scripts, [*lined_up, Candidate("CHEAP")])
    assert ("COMPILER" in referee.log, "CHEAP" in referee.log) == (is_tried, True)
    assert ("far behind INT8" in trials["COMPILER"].reason) != is_tried


def test_time_stays_for_a_lossless_one_in_case_the_lossy_leader_fails_afresh():
    scripts = {"A": Script(2), "INT8": Script(4, 0.01, afresh="too wrong"), "HANGS": Script(seconds=math.inf)}
    lined_up = [Candidate("A"), Candidate("INT8", is_lossless=False), Candidate("HANGS")]
    assert contest(scripts, lined_up, budget=40)[0].name == "A"


def test_no_time_is_kept_to_confirm_one_that_is_slower_than_eager(monkeypatch):
    screen = Referee.screen
    monkeypatch.setattr(
        Referee, "screen", lambda *given: replace(shown := screen(*given), confirming=20 / shown.speedup)
    )
    assert contest({"CRAWLS": Script(0.2), "B": Script(2)})[0].name == "B"


def test_time_stays_to_confirm_a_candidate_also_while_eager_leads(monkeypatch):
    screen = Referee.screen

    def tuning(self, candidate, seconds, bar, most):
        self.scripts["TUNES"].seconds = seconds
        return replace(screen(self, candidate, seconds, bar, most), confirming=40)

    monkeypatch.setattr(Referee, "screen", tuning)
    assert contest({"TIED": Script(1.01), "TUNES": Script(2)})[0].name == "TUNES"


def test_a_conversion_that_breaks_is_tried_by_parts_and_so_are_those_that_share_its_export():
    scripts = {"ONNX_CPU": Script(0), "ONNX_CPU by parts": Script(2), "ONNX_INT8_TUNED by parts": Script(3)}
    candidates = [Candidate(name, export="model.onnx") for name in ("ONNX_CPU", "ONNX_INT8_TUNED")]
    winner, _, referee = contest(scripts, candidates)
    assert (winner.name, winner.by_parts) == ("ONNX_INT8_TUNED", True)
    assert referee.log[:3] == list(scripts)


@pytest.mark.parametrize(("first", "expected"), [(0, "B"), (2, "A")])
def test_a_fallback_is_tried_only_after_a_failure(first, expected):
    candidates = [Candidate("A"), Candidate("B", instead_of="A")]
    assert contest({"A": Script(first), "B": Script(3)}, candidates)[0].name == expected


def test_ctrl_c_keeps_the_best_so_far_and_sigterm_does_not_wait():
    scripts = {"A": Script(2), "B": Script(interrupts=KeyboardInterrupt()), "C": Script(9)}
    winner, trials, referee = contest(scripts)
    assert winner.name == "A"
    assert referee.log == ["A", "B", "confirm A"]
    assert trials["B"].reason == trials["C"].reason == "the search was interrupted"
    with pytest.raises(KeyboardInterrupt):
        contest({"A": Script(2), "B": Script(interrupts=KeyboardInterrupt("cancelled by SIGTERM"))})


def test_ctrl_c_late_in_confirming_still_keeps_the_best(monkeypatch):
    confirm = Referee.confirm

    def interrupted_once(self, candidate, seconds):
        monkeypatch.setattr(Referee, "confirm", confirm)
        self.time += seconds - 1
        raise KeyboardInterrupt

    monkeypatch.setattr(Referee, "confirm", interrupted_once)
    assert contest({"A": Script(2)})[0].name == "A"


def test_a_second_ctrl_c_ends_the_confirming_too(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Referee, "confirm", interrupted)
    with pytest.raises(KeyboardInterrupt):
        contest({"A": Script(2)})


SCRIPTS = st.builds(
    Script,
    speedup=st.sampled_from([0, 0.5, 1, 1.5, 4]),
    seconds=st.sampled_from([0.1, 3, 20, math.inf]),
    afresh=st.sampled_from([None, 0.9, "too wrong"]),
)


@given(st.lists(SCRIPTS, max_size=12), st.floats(0.1, 300))
def test_it_always_ends_in_time_with_an_answer_and_a_reason_for_each_loser(scripts, budget):
    winner, trials, referee = contest({f"C{number}": one for number, one in enumerate(scripts)}, budget=budget)
    assert referee.time <= 1.1 * budget
    assert len(trials) == len(scripts) + 1
    assert [name for name, one in trials.items() if not one.reason] == [winner.name]
    assert winner.name == "EAGER" or (referee.log[-1] == f"confirm {winner.name}" and trials[winner.name].speedup > 1)
