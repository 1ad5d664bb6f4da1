"""What the parent makes of its ranks' answers, and of their silence."""

from types import SimpleNamespace

import pytest

from pytest_alma.errors import UsageError
from pytest_alma.probes import memory
from pytest_alma.probes.memory import Memory
from pytest_alma.probes.metric import METRIC, Score
from pytest_alma.processes.ranks import last_place
from pytest_alma.processes.ranks import merged as merged_by_rule
from pytest_alma.worker.observations import Check, Turn
from pytest_alma.worker.ranks import collectives


def merged(method, *answers, spread="data"):
    job = SimpleNamespace(spread=spread, settings=SimpleNamespace(processes=len(answers)))
    return merged_by_rule(method, dict(enumerate(answers)), job)


@pytest.mark.parametrize(("spread", "samples"), [("data", 16), ("model", 8)])
def test_a_turn_has_the_slowest_ranks_times(spread, samples):
    quick, slow = Turn(8, 1.0, [0.5, 0.5], waited=0.3), Turn(8, 3.0, [1.0, 2.0], phases={"forward": [0.1, 0.2]})
    turn = merged("turn", quick, slow, spread=spread)
    assert (turn.samples, turn.seconds, turn.latencies, turn.phases) == (samples, 3.0, slow.latencies, slow.phases)
    assert turn.waited == 0.3


def test_the_phases_of_a_step_are_those_of_the_rank_that_the_others_waited_for():
    waiting = Turn(8, 3.1, [3.1], phases={"forward": [1.0], "backward": [2.1]})
    late = Turn(8, 3.0, [3.0], phases={"forward": [2.0], "backward": [1.0]})
    assert merged("turn", waiting, late).phases == late.phases


def test_one_wrong_rank_fails_the_check_by_name():
    assert merged("check", Check(0.5), Check(None, "it is NaN")).mismatch == "on rank 1 of 2, it is NaN"
    assert merged("check", Check(0.5, "off"), Check(0.7, "far off")).mismatch == "far off"


def test_memory_is_that_of_the_fullest_rank():
    ranks = Memory(1, None), Memory(5, None)
    assert memory.of_ranks(ranks) == Memory(5, None, (), ranks)


def test_a_metric_must_agree_between_ranks():
    def fail(error):
        raise error

    ranks = SimpleNamespace(run_on_ranks=lambda _: [Score(0.9), Score(0.5)], fail=fail)
    with pytest.raises(UsageError, match=r"0\.5 on one rank and 0\.9 on another"):
        METRIC.take([ranks])


def test_overlapping_collectives_count_once():
    assert collectives.covered([(7, 9), (-5, 1), (2, 6), (3, 4)], since=0) == 7


def test_a_rank_in_a_collective_is_waiting_and_a_stopped_one_is_not():
    def stack(*files):
        return "Thread 0x1 (most recent call first):\n" + "".join(f'  File "{f}", line 7 in run\n' for f in files)

    in_collective = collectives.torch.distributed.distributed_c10d.__file__
    assert last_place(stack("/other.py") + stack(in_collective, "/a/net.py")) == ("in run at net.py:7", True)
    assert last_place(stack("/a/net.py", in_collective)) == ("in run at net.py:7", False)
    assert not last_place("").is_waiting
