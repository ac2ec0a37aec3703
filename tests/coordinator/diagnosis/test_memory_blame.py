"""Who is blamed for memory when a leak, a sudden rise and a big rank come together."""

from dataclasses import replace

import pytest

from hangwatch_coordinator.model.findings import MemoryPattern
from support.evidence import GIB, MIB, NOW, PLAIN, exited, job, judge, memory_history, rank

_SECONDS = 600


def leak(t):
    return t * GIB / _SECONDS


def at_the_end(size):
    return lambda t: size * (t > _SECONDS - 3)


def node(grown, *, big=lambda t: 0, room=0.01, trains_until=_SECONDS):
    """Rank 0 holds 4 GiB and `big`. Ranks 1 and 2 hold 1 GiB each, and what they have `grown`."""

    def holdings(t):
        return [(4 * GIB + big(t), 0), *[(GIB + grown(t), 0)] * 2]

    limit = int((1 + room) * sum(own for own, _ in holdings(_SECONDS)))
    fields = memory_history(holdings, _SECONDS, limit_bytes=limit, end=NOW - 2)
    points = [replace(p, training=t <= trains_until) for t, p in enumerate(fields["history"])]
    return fields | {"history": points}


KILLS = {
    "a checkpoint is the last of a leak": (
        node(leak, big=at_the_end(600 * MIB)),
        [1, 2],
        MemoryPattern.PER_STEP,
    ),
    "a large load after a slight leak": (
        node(lambda t: leak(t) / 5, big=at_the_end(3 * GIB)),
        [0],
        MemoryPattern.SPIKE,
    ),
    "a leak goes on in an evaluation": (
        node(leak, trains_until=500),
        [1, 2],
        MemoryPattern.PER_STEP,
    ),
    "a long load before any step": (node(leak, trains_until=-1), [1, 2], MemoryPattern.SPIKE),
    "a warm-up long ago left room": (
        node(lambda t: min(t, 30) * GIB / 30, room=0.15),
        [0],
        MemoryPattern.SPIKE,
    ),
    "each evaluation keeps a little more": (
        node(lambda t: t // 160 * 300 * MIB, room=0.05),
        [1, 2],
        MemoryPattern.PER_STEP,
    ),
    "each evaluation gives back what it took": (
        node(lambda t: (t % 160 > 140) * 300 * MIB, room=0.15),
        [0],
        MemoryPattern.SPIKE,
    ),
    "a cache took a while to fill, once": (
        node(lambda t: min(max(0, t - 280), 40) * 40 * MIB, room=0.12),
        [0],
        MemoryPattern.SPIKE,
    ),
    "small jumps left room for more of them": (
        node(lambda t: t // 160 * 200 * MIB, room=0.12),
        [0],
        MemoryPattern.SPIKE,
    ),
    "nothing grew": (node(lambda t: 0), [0], MemoryPattern.LIMIT_TOO_LOW),
}


@pytest.mark.parametrize(("fields", "blamed", "pattern"), KILLS.values(), ids=KILLS)
def test_a_kill_is_blamed_on_those_that_used_up_the_room(fields, blamed, pattern):
    victim = exited(-9, 2, oom="certain", oom_proof="oom_kill rose")
    finding = judge(job(victim, exited(-15, 1), exited(-15, 1), **fields)).fault
    assert (finding.blamed, finding.pattern) == (blamed, pattern)


def test_a_warning_does_not_name_the_rank_that_is_saving_a_checkpoint():
    ranks = [rank(PLAIN, 0, step=1) for _ in range(3)]
    warning = judge(job(*ranks, **node(leak, big=at_the_end(600 * MIB), room=0.1))).growth
    assert warning.blamed == [1, 2]
