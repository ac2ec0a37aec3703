"""What a rank's probe adds to the heartbeat."""

import signal
import subprocess
import time

import pytest

from hangwatch_agent.tracking.ranks import probe as rank_probe
from hangwatch_agent.transport import record_table
from hangwatch_agent.transport.heartbeat import HeartbeatBuilder
from support.nodes import WatchedNode, rank_environment
from support.probes import TORCH_TABLES, probed, resume
from support.programs import until

RANK = f"""{TORCH_TABLES}
import ctypes, resource, select
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dumps = 0
def reduce(): password = "hunter2-hunter2"
def entry(number, code=reduce.__code__):
    return dict(
        process_group=("0", ""), pg_id=0, profiling_name="nccl:all_reduce", p2p_seq_id=0,
        collective_seq_id=number, input_sizes=[[number]], input_dtypes=["Float"], retired=False,
        frames=[dict(filename=code.co_filename, line=code.co_firstlineno, name=f"f{{number}}")],
        state="scheduled", time_created_ns=number,
    )
def dump():
    global dumps; dumps += 1
    return pickle.dumps(dict(version="2.10", entries=[entry(n) for n in range(1, 41)]))
print("ready")
for step in range(1 << 30):
    group.sequence += 1
    if select.select([0], [], [], 0.05)[0]:
        while line := input():
            exec(line)
"""


def start_ranks(watched, count=1):
    ranks = [
        watched.start(RANK, env=probed(**rank_environment(n, count, 1)), stderr=subprocess.DEVNULL)
        for n in range(count)
    ]
    watched.until(lambda: all((r := watched.sent(p)) and r.call_counts.changed_at for p in ranks))
    return ranks


def order(rank, line):
    """The rank stops stepping and runs this line. `resume` lets it go on."""
    print(line, file=rank.stdin, flush=True)


def come_to_a_standstill(watched, rank, line="pass"):
    """The heartbeat that is due at once, with no round in between."""
    order(rank, line)
    until(lambda: watched.node.take_news() or watched.collectors.sampler.work())
    return HeartbeatBuilder().build(watched.node, 0).parts[0].ranks[0]


def ask_for_record(watched, rank):
    watched.until(
        lambda: (
            watched.tracker(rank).probe.ask_for_record(time.monotonic())
            or watched.sent(rank).record
        )
    )


GRAPHS = """
class Base:
    has_ended = False
    def pool(self): return (0, 1) if self.has_ended else 1 / 0
class Graph(Base): pass
sys.modules["torch._C"]._CUDAGraph = Base
graph = Graph()
"""


@pytest.mark.parametrize("is_failing", [False, True])
def test_no_record_is_read_inside_the_capture_of_a_cuda_graph(watched, is_failing):
    (rank,) = start_ranks(watched)
    come_to_a_standstill(watched, rank, f"exec({GRAPHS!r})")
    probe = watched.tracker(rank).probe
    if is_failing:
        probe.ask_for_last_record()
    else:
        probe.ask_for_record(time.monotonic())
    assert "capturing a CUDA graph" in watched.until(lambda: watched.sent(rank).record_error)
    order(rank, "print(dumps)")
    assert rank.stdout.readline() == "0\n"


def test_a_standstill_is_told_early_and_its_record_read_and_sent_once(watched):
    (rank,) = start_ranks(watched)
    watched.until(lambda: any(counter.rose for counter in watched.sent(rank).process.counters))
    watched.tracker(rank).probe.ask_for_record(time.monotonic())
    sent = come_to_a_standstill(watched, rank, "print(dumps)")
    assert rank.stdout.readline() == "0\n", "a healthy rank's entries are never read"
    counts, main = sent.call_counts, sent.process.threads[0]
    assert sent.has_probe and counts.read_at - counts.changed_at >= 0.6
    assert main.stack and main.confirmed_at > main.frozen_since
    assert [(c.function, c.name, c.rose) for c in sent.process.counters] == [
        ("<module>", "step", True)
    ]

    ask_for_record(watched, rank)
    (record,) = watched.heartbeat.records
    assert (len(record.calls), len(record.unfinished), record.has_calls) == (40, 40, True)
    (frame,) = watched.stacks[record.kinds[0].site].frames
    assert frame.source[-1].text == 'def reduce(): password = "…"'
    ask_for_record(watched, rank)
    assert (watched.sent(rank).record, list(watched.heartbeat.records)) == (record.id, [])
    assert [r.id for r in HeartbeatBuilder().build(watched.node, 0).records] == [record.id]
    order(rank, "print(dumps)")
    assert rank.stdout.readline() == "1\n"

    resume(rank)
    watched.until(lambda: not watched.sent(rank).record)


def test_a_large_record_is_spread_over_heartbeats_and_has_no_source_if_so_told(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(record_table, "_ITEMS", 30)
    with WatchedNode(tmp_path, send_source=False) as watched:
        (rank,) = start_ranks(watched)
        come_to_a_standstill(watched, rank)
        ask_for_record(watched, rank)
        (record,) = watched.heartbeat.records
        assert len(watched.heartbeat.stacks) < len(record.kinds)
        assert not any(watched.stacks[kind.site].frames[0].source for kind in record.kinds)


def test_a_probe_that_cannot_get_the_gil_is_given_up_on(watched, monkeypatch):
    monkeypatch.setattr(rank_probe, "_ANSWER_S", 0.2)
    (rank,) = start_ranks(watched)
    come_to_a_standstill(watched, rank)
    order(rank, "ctypes.PyDLL(None).system(b'echo held; exec sleep 600')")
    rank.stdout.readline()
    watched.tracker(rank).probe.ask_for_record(time.monotonic())
    assert watched.until(lambda: watched.sent(rank).record_error).endswith("may hold the GIL")


@pytest.mark.parametrize("ending", ["abort", "exception"])
def test_a_death_leaves_records_and_the_true_stack(watched, ending):
    dying, other = start_ranks(watched, 2)
    order(other, "print('waiting')")
    other.stdout.readline()
    order(dying, "os.abort()" if ending == "abort" else "1 / 0")
    watched.until(lambda: watched.sent(dying).HasField("exit"))
    sent = watched.sent(dying)
    if ending == "abort":
        assert (sent.exit.code, sent.exit.stack_is_exact) == (-signal.SIGABRT, True)
        assert watched.stacks[sent.exit.stack].frames[1].source[-1].text.strip() == "exec(line)"
        record = watched.until(lambda: watched.sent(other).record)
        other.kill()
        watched.until(lambda: watched.sent(other).HasField("exit"))
        assert watched.sent(other).record == record
    else:
        assert (sent.failure.uncaught, sent.exit.stack_is_exact) == (True, False)
        assert watched.until(lambda: watched.sent(dying).record)
        assert not watched.sent(other).record
