"""Puts logs, Flight Recorder dumps and stack dumps together as the evidence of one job."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hangwatch_coordinator.explain.wording import ranks_phrase
from hangwatch_coordinator.model.evidence import Node, Process, Rank, Snapshot, Thread
from hangwatch_coordinator.model.saved import SavedJob, Sighting
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.offline.logs.evidence import LoggedJob
from hangwatch_coordinator.offline.logs.ranks import LoggedRank
from hangwatch_coordinator.offline.logs.timeouts import records_from_watchdog
from hangwatch_coordinator.offline.py_spy.numbering import BY_ORDER
from hangwatch_coordinator.offline.py_spy.processes import NOW, STILL_SINCE
from hangwatch_coordinator.offline.py_spy.snapshot import DumpedJob
from hangwatch_coordinator.offline.recorder.dump import RecorderDump
from hangwatch_coordinator.offline.recorder.records import Records, records_of

_UNLOGGED = LoggedRank()


class JobWithNotes(NamedTuple):
    """A job's evidence, and what is to be said about the files that it came from."""

    job: SavedJob
    notes: list[str]


def saved_job(
    name: str, log: LoggedJob, dumps: Sequence[RecorderDump], stacks: DumpedJob | None
) -> JobWithNotes:
    notes = list(log.notes)
    dumped = (
        _by_true_rank(stacks, log, notes, has_numbers=bool(log.ranks or dumps)) if stacks else {}
    )
    size = max(log.least_size, max(dumped, default=0) + 1)
    raised = [
        number for number, each in log.ranks.items() if each.raised and log.is_in_call(number)
    ]
    records = records_of(dumps, size, raised) if dumps else Records(world_size=size)
    ranks = [_rank(n, log, records, dumped.get(n)) for n in range(records.world_size)]
    if dumps and (lacking := [n for n in range(len(ranks)) if n not in records.by_rank]):
        notes.append(f"there is no Flight Recorder dump of {ranks_phrase(lacking)}")
    # The watchdog gives no types, so its calls would differ from those in any dump.
    if not (dumps or log.failed):
        for number, record in records_from_watchdog(log.ranks, len(ranks)).items():
            ranks[number].record = record
    for rank in ranks if log.failed else ():
        log.add_end(rank)
    as_early, alike = log.rivals()
    job = SavedJob(
        "dumps",
        _script(ranks, log) or name,
        len(ranks),
        ranks,
        [Node("", tuple(range(len(ranks))), NOW)],
        is_snapshot=True,
        ending=log.ending,
        unplaced=log.unplaced,
        is_size_known=log.is_size_known or bool(dumps and records.is_size_known),
        has_records=bool(dumps),
        has_guessed_members=records.has_guessed_members,
        has_moved=records.has_moved,
        as_early=as_early,
        alike=alike,
        suspects=log.suspects,
        watchdog=log.watchdog,
        has_only_exit=log.has_only_exit,
        is_abridged=log.is_abridged,
    )
    return JobWithNotes(job, notes + records.notes)


def _by_true_rank(
    stacks: DumpedJob, log: LoggedJob, notes: list[str], *, has_numbers: bool
) -> Mapping[int, Rank]:
    """Stacks that are only numbered by order must not be taken for the ranks of a log."""
    is_by_order = stacks.numbered_by == BY_ORDER
    if not (is_by_order and has_numbers):
        notes += ["ranks are numbered by order: the dumps do not give their numbers"] * is_by_order
        return {rank.rank: rank for rank in stacks.job.ranks}
    by_pid = {each.ended.pid: n for n, each in log.ranks.items() if each.ended and each.ended.pid}
    found = {by_pid[r.process.pid]: r for r in stacks.job.ranks if r.process.pid in by_pid}
    if len(found) < len(stacks.job.ranks):
        notes.append(
            "stack dumps that do not give their rank are left out. Name their files like rank3.txt"
        )
    return found


def _rank(number: int, log: LoggedJob, records: Records, dumped: Rank | None) -> Rank:
    logged, record = log.ranks.get(number, _UNLOGGED), records.by_rank.get(number)
    is_recorded_in_call = bool(record and record.unfinished)
    seen = dumped.snapshot if dumped and dumped.snapshot else Snapshot(is_on_processor=False)
    sighting = Sighting(
        seen.is_on_processor,
        seen.times_dumped,
        seen.has_moved,
        has_stack_dump=dumped is not None,
        is_in_call=is_recorded_in_call or log.is_in_call(number),
        has_timed_out=bool(
            logged.timed_out_at or (logged.stuck_watchdog and log.is_in_call(number))
        ),
        has_lost_peer=logged.has_lost_peer,
        is_unheard=not (dumped or record or logged.raised or logged.timeout or logged.counts),
    )
    host, pid = (logged.ended.host, logged.ended.pid) if logged.ended else ("", 0)
    if dumped:
        node = dumped.node or host
        return replace(dumped, rank=number, node=node, snapshot=sighting, record=record)
    stack = logged.timeout.stack if logged.timeout else None
    if record and record.unfinished:
        stack = record.history[record.unfinished[0]].site or stack
    if stack is None and logged.raised and sighting.is_in_call:
        stack = logged.raised.stack
    thread = Thread(pid, "", stack, confirmed_at=NOW, frozen_since=STILL_SINCE)
    error = "" if stack else "the input has none"
    process = Process(pid, (thread,), stack_error=error)
    return Rank(number, host, process, NOW, snapshot=sighting, record=record)


def _script(ranks: Sequence[Rank], log: LoggedJob) -> str:
    stacks: list[Stack | None] = [log.unplaced.stack if log.unplaced else None]
    for rank in ranks:
        stacks += [rank.process.main_thread.stack, rank.exit.stack if rank.exit else None]
        stacks += [rank.record.history[-1].site] if rank.record and len(rank.record.history) else []
    frames = (frame for stack in stacks if stack for frame in reversed(stack.frames))
    return next((frame.location.short for frame in frames if not frame.location.package), "")
