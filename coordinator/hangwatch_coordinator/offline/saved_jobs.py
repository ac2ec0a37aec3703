"""Puts logs, Flight Recorder dumps and stack dumps together as the evidence of jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog.errors.schedulers import OUT_OF_MEMORY
from hangwatch_coordinator.explain.wording import ranks_phrase
from hangwatch_coordinator.model.evidence import Node, Process, Rank, Snapshot, Thread
from hangwatch_coordinator.model.saved import BY_ORDER, SNAPSHOT_AT, SavedJob
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.offline.inputs import Inputs
from hangwatch_coordinator.offline.logs.attempts import Attempt, merged
from hangwatch_coordinator.offline.logs.logged_job import LoggedJob, describe_kill, job_kills
from hangwatch_coordinator.offline.logs.ranks import LoggedRank
from hangwatch_coordinator.offline.logs.timeouts import records_from_watchdog
from hangwatch_coordinator.offline.py_spy.job import job_of
from hangwatch_coordinator.offline.py_spy.processes import script_of
from hangwatch_coordinator.offline.recorder.dump import RecorderDump
from hangwatch_coordinator.offline.recorder.records import Records, records_of

_UNLOGGED = LoggedRank()
_SHOWN_KILLS = 3


def saved_jobs(inputs: Inputs, name: str) -> list[SavedJob]:
    """Return the evidence of each failed attempt, the oldest first. Dumps are of the last one.

    `name` is for a job whose stacks do not show its script.
    """
    attempts, dumps, kills = merged(inputs.logs), inputs.recorder_dumps, inputs.kernel_kills
    # A healthy job may print faulthandler's stacks now and then, beside better ones or none.
    processes = inputs.stack_dumps or inputs.faulthandler_dumps
    stacks = job_of(processes, is_alone=not (attempts or dumps)) if processes else None
    if attempts or dumps:
        *earlier, last = (LoggedJob(attempt, kills) for attempt in attempts or [Attempt()])
        job = _combined(name, last, dumps, stacks)
        job.is_abridged |= inputs.has_cut_dump
        return [*(_combined(name, log, [], None) for log in earlier), job]
    if stacks:
        return [stacks]
    if of_job := job_kills(kills):
        log = LoggedJob(Attempt(endings={OUT_OF_MEMORY: of_job[-1].where}), kills)
        log.notes += map(describe_kill, of_job[-_SHOWN_KILLS:])
        return [_combined(name, log, [], None)]
    last_errors = [] if inputs.has_finished else merged([each] for each in inputs.last_errors)
    return [_combined(name, LoggedJob(each, kills), [], None) for each in last_errors]


def _combined(
    name: str, log: LoggedJob, dumps: Sequence[RecorderDump], stacks: SavedJob | None
) -> SavedJob:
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
    if log.failed:
        log.add_ends(ranks)
    as_early, alike = log.other_failures()
    return SavedJob(
        "dumps",
        _script(ranks, log) or name,
        len(ranks),
        ranks,
        [Node("", tuple(range(len(ranks))), SNAPSHOT_AT)],
        attempt=log.number,
        has_log=log.shows_failure,
        has_records=bool(dumps),
        numbered_by="logs" if log.ranks else "file names and labels",
        notes=notes + records.notes,
        is_size_known=log.is_size_known or bool(dumps and records.is_size_known),
        is_abridged=log.is_abridged,
        has_guessed_members=records.has_guessed_members,
        has_moved=records.has_moved,
        ending=log.ending,
        has_gone_on=log.has_gone_on,
        error_lines=log.error_lines,
        unplaced=log.unplaced,
        as_early=as_early,
        alike=alike,
        awaited=log.awaited,
        watchdog=log.watchdog,
        has_only_exit=log.has_only_exit,
    )


def _by_true_rank(
    stacks: SavedJob, log: LoggedJob, notes: list[str], *, has_numbers: bool
) -> Mapping[int, Rank]:
    """Return the dumped ranks by number. If they are only in order, a log's pids must tell it."""
    is_by_order = stacks.numbered_by == BY_ORDER
    if not (is_by_order and has_numbers):
        notes += ["ranks are numbered by order: the dumps do not give their numbers"] * is_by_order
        return {rank.rank: rank for rank in stacks.ranks}
    by_pid = {each.ended.pid: n for n, each in log.ranks.items() if each.ended and each.ended.pid}
    found = {by_pid[r.process.pid]: r for r in stacks.ranks if r.process.pid in by_pid}
    if len(found) < len(stacks.ranks):
        notes.append(
            "stack dumps that do not give their rank are left out. Name their files like rank3.txt"
        )
    return found


def _rank(number: int, log: LoggedJob, records: Records, dumped: Rank | None) -> Rank:
    """Return all that the files tell of one rank. Its stack is a dump's, or else its call's."""
    logged, record = log.ranks.get(number, _UNLOGGED), records.by_rank.get(number)
    is_recorded_in_call = bool(record and record.unfinished)
    snapshot = replace(
        dumped.snapshot if dumped and dumped.snapshot else Snapshot(has_stack_dump=False),
        is_in_call=is_recorded_in_call or log.is_in_call(number),
        has_timed_out=bool(
            logged.timed_out_at or (logged.stuck_watchdog and log.is_in_call(number))
        ),
        has_lost_peer=logged.has_lost_peer,
        is_unheard=not (dumped or record or logged.raised or logged.timeout or logged.counts),
    )
    host, pid = logged.host, logged.ended.pid if logged.ended else 0
    if dumped:
        node = dumped.node or host
        return replace(dumped, rank=number, node=node, snapshot=snapshot, record=record)
    stack = logged.timeout.stack if logged.timeout else None
    if record and record.unfinished:
        stack = record.history[record.unfinished[0]].site or stack
    if stack is None and logged.raised and snapshot.is_in_call:
        stack = logged.raised.stack
    thread = Thread(pid, "", stack, confirmed_at=SNAPSHOT_AT)
    error = "" if stack else "the input has none"
    process = Process(pid, (thread,), stack_error=error)
    return Rank(number, host, process, SNAPSHOT_AT, snapshot=snapshot, record=record)


def _script(ranks: Sequence[Rank], log: LoggedJob) -> str:
    """Return the name of the outermost file of the user's code on any stack."""
    stacks: list[Stack | None] = [log.unplaced.stack if log.unplaced else None]
    for rank in ranks:
        stacks += [rank.process.main_thread.stack, rank.exit.stack if rank.exit else None]
        stacks += [rank.record.history[-1].site] if rank.record and len(rank.record.history) else []
    return next(filter(None, map(script_of, stacks)), "")
