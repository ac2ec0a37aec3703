"""The probe in the ranks of one real gloo job. Each test leaves the job ready for the next.

HANGWATCH_TEST_PYTHON names a Python with another release of torch, 2.9 or newer.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hangwatch_agent.stacks import pyspy
from hangwatch_agent.stacks.peers import peer_of
from support.probes import answer, link_to, probed, resume, uncaught
from support.programs import running, until

JOB = Path(__file__).parents[2] / "jobs" / "on_command.py"


class Job:
    """Tells the ranks of `on_command.py` what to do."""

    def __init__(self, parent, store):
        self.parent, self.store, self.links = parent, store, [link_to(int(parent.said))]
        for _ in range(2):
            resume(parent)
            self.links.append(link_to(int(self.read())))
        resume(parent)
        for link in self.links:
            link.follow()

    def read(self):
        """The next word. Some releases of gloo print sentences in between."""
        lines = (line.strip() for line in self.parent.stdout)
        return next(line for line in lines if re.fullmatch(r"\w{2,}", line))

    def begin(self, ranks, function):
        print(ranks, function, file=self.parent.stdin, flush=True)

    def finish(self, count):
        assert [self.read() for _ in range(count)] == ["done"] * count

    def run(self, ranks, function):
        self.begin(ranks, function)
        self.finish(len(ranks))

    def record(self, rank, condition=bool):
        return until(lambda: condition(record := answer(self.links[rank]).record) and record)

    def awaited(self, rank, condition=bool):
        """The kind of the call in which a rank waits."""

        def waits(record):
            return not record.calls[-1].is_finished and condition(record.calls[-1].kind)

        return self.record(rank, waits).calls[-1].kind


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    python = os.environ.get("HANGWATCH_TEST_PYTHON", sys.executable)
    options = {"python": python, "env": probed(), "stderr": subprocess.DEVNULL}
    with running(folder / "job.py", JOB.read_text(), folder / "store", **options) as parent:
        job = Job(parent, folder / "store")
        job.begin("02", "join")
        job.joining_world = job.record(2, lambda record: record.joining).joining
        job.begin("1", "join")
        job.finish(3)
        job.begin("0", "make_group")
        job.joining_group = job.record(0, lambda record: record.joining).joining
        job.begin("12", "make_group")
        job.finish(3)
        job.run("012", "train")
        job.first_records = [job.record(rank, is_at_rest) for rank in range(3)]
        yield job


def is_at_rest(record):
    return all(call.is_finished for call in record.calls)


def test_a_rank_names_the_group_that_it_is_joining(job):
    assert job.joining_world[:6] == ("0", "default_pg", (range(3),), "gloo", False, 2)
    assert job.joining_group[:6] == ("1", "", (range(0, 4, 2),), "gloo", False, None)


def test_a_record_has_the_ranks_groups_and_calls(job):
    first, second, _ = job.first_records
    assert [group[:7] for group in first.groups] == [
        ("0", "default_pg", (range(3),), "gloo", True, None, False),
        ("1", "", (range(0, 4, 2),), "gloo", True, None, False),
    ]
    assert [(*call.kind[:4], call.kind.thread, call.sequence) for call in first.calls] == [
        (0, "broadcast", 3, "long", "", 1),
        (0, "barrier", 0, "", "unnamed", 2),
        (1, "all_reduce", 32, "float", "", 1),
    ]
    assert "train" in [frame.function for frame in first.sites[first.calls[0].kind.site]]
    assert (len(second.groups), len(second.calls)) == (1, 2)
    assert until(lambda: job.links[1].facts.identity) == (1, 3)


def test_reading_a_record_imports_nothing(job):
    job.begin("0", "has_imported_inductor")
    assert job.read() == "False"
    job.finish(1)


def test_counts_move_when_a_call_is_issued_and_when_it_finishes(job):
    facts = job.links[0].facts
    before = until(lambda: facts.counts.still_s > 0.3 and facts.counts)
    job.run("0", "reduce_on_a_thread")
    waiting = until(
        lambda: facts.counts.issued > before.issued and facts.counts.still_s > 0.3 and facts.counts
    )
    assert (waiting.issued, waiting.finished) == (before.issued + 1, before.issued + 1)
    assert waiting.timeout_s == 30 * 60
    assert job.awaited(0).thread == "reducer"
    job.run("12", "reduce")
    until(lambda: facts.counts.changed_at > waiting.changed_at)
    assert facts.counts.issued == waiting.issued and facts.pauses[-1].length_s > 0.3


def test_a_blocking_recv_is_counted_and_has_its_peer(job):
    issued = answer(job.links[0]).counts.issued
    job.begin("0", "pass_on")
    kind = job.awaited(0)
    assert (*kind[:4], kind.is_p2p, kind.peer) == (1, "recv", 6, "float", True, 2)
    until(lambda: job.links[0].facts.counts.issued == issued + 1)
    until(lambda: 2 in [peer_of(thread.frames) for thread in pyspy.dump(job.links[0].pid)])
    assert peer_of(until(lambda: job.links[0].dump(20)).threads[0].frames) == 2
    job.begin("2", "pass_on")
    job.finish(2)


def test_in_a_batch_the_op_that_is_waited_for_gives_the_peer(job):
    job.begin("1", "exchange")
    assert job.awaited(1).peer == 0
    job.run("0", "feed_exchange")
    assert job.awaited(1, lambda kind: kind.peer == 2).elements == 7
    job.begin("2", "feed_exchange")
    job.finish(2)


def test_a_dataloader_worker_leaves_the_stack_of_its_crash(job):
    os.mkfifo(go := f"{job.store}.go")
    job.begin("0", "load")
    worker = link_to(int(job.read()))
    Path(go).write_text("")
    job.finish(1)
    assert not worker.is_connected
    assert worker.crashed_stack()[0].function == "__getitem__"


@pytest.mark.heavy
def test_a_pipeline_stage_names_the_neighbour_that_it_waits_for(job):
    job.run("012", "make_pipeline")
    job.begin("1", "step_pipeline")
    assert job.awaited(1)[1:8:6] == ("recv", 0)
    job.begin("0", "step_pipeline")
    assert job.awaited(1, lambda kind: kind.peer == 2).is_p2p
    assert job.awaited(0, lambda kind: kind.peer == 1).is_p2p
    job.begin("2", "step_pipeline")
    job.finish(3)


@pytest.mark.heavy
def test_the_metric_that_is_being_synced_is_named(job):
    job.begin("0", "sync_metric")
    (value,) = job.record(0, lambda record: record.synced).synced
    assert value[:4] == ("torchmetrics", "SumMetric", "sync_metric", True)
    job.begin("12", "sync_metric")
    job.finish(3)


def test_calls_from_a_file_whose_path_is_not_utf_8_are_recorded_without_their_lines(tmp_path):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        print("ready"); input()
    """
    with running(tmp_path / os.fsdecode(b"caf\xe9.py"), source, env=probed()) as child:
        record = answer(link_to(child.pid)).record
        assert [call.kind.operation for call in record.calls] == ["barrier"]


def test_a_rank_that_fails_leaves_its_record_though_it_destroyed_its_groups(job):
    link = job.links[2]
    job.begin("2", "fail")
    until(lambda: not link.is_connected)
    link.facts.answer = None
    assert uncaught(link).text == "ValueError: bad batch"
    record = link.facts.answer.record
    assert (len(record.groups), record.calls[:3]) == (2, job.first_records[2].calls)
