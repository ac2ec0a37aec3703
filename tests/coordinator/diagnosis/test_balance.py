"""Whether the waiting shares alone point at a rank, if samples are further apart than steps."""

from random import Random

import pytest

from hangwatch_agent.stacks.time_use import add_up
from hangwatch_coordinator.diagnosis.pace.balance import find_balance
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.timing import RankTime, TimeUse, Timing
from hangwatch_proto.frames.uses import Use

WINDOWS = 100


def laggards_in_each_window(shares):
    random = Random(1)

    def sampled(share):
        uses = random.choices([Use.COLLECTIVE, Use.WORK], [share, 1 - share], k=150)
        return TimeUse(*add_up((0.2, use) for use in uses))

    for _ in range(WINDOWS):
        times = [RankTime(rank, sampled(share)) for rank, share in enumerate(shares)]
        yield find_balance(Job("", "", len(shares), [], timing=Timing(times))).laggards


@pytest.mark.parametrize("shares", [(0.25, 0.25, 0.05), (0.35, 0.35, 0.13), (0.55, 0.55, 0.3)])
def test_a_laggard_stands_out_however_much_all_ranks_wait(shares):
    assert list(laggards_in_each_window(shares)).count((2,)) >= 0.8 * WINDOWS


@pytest.mark.parametrize("shares", [[0.35] * 2, [0.15] * 3, [0.6] * 8])
def test_equal_ranks_hardly_ever_do(shares):
    assert sum(map(bool, laggards_in_each_window(shares))) <= 0.02 * WINDOWS
