"""What ranks have in common is held once, in caches that cannot grow without bound."""

from tests.support.heartbeats import SimulatedJob

from hangwatch_coordinator.ingest import decoding
from hangwatch_coordinator.ingest.reader import HeartbeatReader, SharedStacks
from hangwatch_coordinator.ingest.records import SharedHistories
from hangwatch_coordinator.model.memo import Memo
from hangwatch_proto import limits


def first_rank(change=lambda rank: None):
    heartbeat = SimulatedJob("job", 4096, 1.0).agents()[-1].heartbeat(100.0)
    change(heartbeat.parts[0].ranks[0])
    reader = HeartbeatReader(SharedStacks(), SharedHistories())
    return reader.read(heartbeat, 100.0)["job"].ranks[0]


def test_two_streams_share_their_names_and_rank_numbers():
    one, other = first_rank(), first_rank()
    assert one.rank == 4088
    assert one.rank is other.rank
    assert one.process.counters[0].name is other.process.counters[0].name


def test_names_are_cut_short_and_only_so_many_are_kept():
    for n in range(3000):
        name = f"{n:04}" * limits.TEXT_CHARS
        assert decoding._names[name] == name[: limits.TEXT_CHARS]
    assert len(decoding._names) <= 1024
    assert max(map(len, decoding._names)) == limits.TEXT_CHARS


def test_a_memo_asks_once_and_stays_small():
    asked = []
    memo = Memo(lambda n: asked.append(n) or -n)
    assert [memo[n] for n in range(1000) for _ in range(2)][-2:] == [-999, -999]
    assert asked == list(range(1000))
    assert len(memo) <= 256


def test_a_gpu_reading_of_zero_is_not_a_missing_one():
    def change(rank):
        rank.gpus[0].utilization_percent = rank.gpus[0].power_watts = 0
        rank.gpus[0].ClearField("memory_used_bytes")

    (gpu,) = first_rank(change).gpus
    assert (gpu.utilization_percent, gpu.power_watts, gpu.memory_used_bytes) == (0, 0, None)
