"""Turns the processes of saved dumps into the evidence of one job."""

from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.explain.wording import listing
from hangwatch_coordinator.model.evidence import Node, Rank, Snapshot
from hangwatch_coordinator.model.saved import SNAPSHOT_AT, SavedJob
from hangwatch_coordinator.offline.py_spy import numbering
from hangwatch_coordinator.offline.py_spy.dumps import DumpedProcess
from hangwatch_coordinator.offline.py_spy.notes import notes_on_dumps
from hangwatch_coordinator.offline.py_spy.processes import (
    SavedProcess,
    processes_of,
)
from hangwatch_coordinator.offline.py_spy.roles import sort_out
from hangwatch_proto import limits
from hangwatch_proto.errors import HangwatchError


def job_of(dumps: Sequence[DumpedProcess], *, is_alone: bool = True) -> SavedJob | None:
    """Return the job whose processes were dumped.

    If none of them is a rank, that is an error only if the dumps are all that there is.
    """
    processes = sort_out(processes_of(dumps))
    if not processes.ranks and not is_alone:
        return None
    if not processes.ranks:
        named = listing(list(dict.fromkeys(dump.file for dump in dumps)))
        raise HangwatchError(
            f"{named}: only launchers, workers or helper processes were dumped, and no rank",
            "Dump the launcher with `py-spy dump --subprocesses --pid PID`, or each rank's pid.",
        )
    numbers, numbered_by = numbering.number([(p.dumped, p.placement) for p in processes.ranks])
    saved = dict(sorted(zip(numbers, processes.ranks, strict=True)))
    ranks = [_rank(number, each, processes.children[each]) for number, each in saved.items()]
    failed = [rank.exit for rank in ranks if rank.exit and rank.exit.code]
    for each in failed:
        each.alone = len(failed) == 1
    files = {number: each.dumped.file for number, each in saved.items()}
    return SavedJob(
        "dumps",
        next((each.script for each in saved.values() if each.script), "dumps"),
        len(ranks),
        ranks,
        [Node("", tuple(saved), SNAPSHOT_AT)],
        numbered_by=numbered_by,
        notes=notes_on_dumps(saved, processes.left_out),
        files=files if len(set(files.values())) > 1 else {},
        guessed_children={
            (number, child.process.pid)
            for number, each in saved.items()
            for child in processes.guessed.intersection(processes.children[each])
        },
    )


def _rank(number: int, saved: SavedProcess, children: Sequence[SavedProcess]) -> Rank:
    return Rank(
        number,
        saved.placement.node,
        saved.process,
        SNAPSHOT_AT,
        children=tuple(child.process for child in children[: limits.CHILDREN_PER_RANK]),
        exit=saved.dumped.exit and replace(saved.dumped.exit, stack=saved.stack),
        workers=len(children),
        native_stack=saved.native_stack,
        snapshot=Snapshot(saved.is_active, saved.times_dumped, saved.has_moved),
    )
