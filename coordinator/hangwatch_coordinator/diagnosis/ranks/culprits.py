"""Chooses the line of code to show for a rank that is blamed for a hang."""

from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.findings import Culprit
from hangwatch_coordinator.model.stacks import Frame, user_frame_of
from hangwatch_coordinator.model.terms import Cause


def culprit_of(assessment: Assessment) -> Culprit:
    """Return the rank with the last line of the user's code along its wait, or where it failed."""
    rank = assessment.rank
    if rank.uncaught and rank.uncaught.stack:
        return Culprit(rank, rank.process.pid, rank.uncaught.stack.user_frame)
    if rank.exit and rank.exit.stack:
        return Culprit(rank, rank.process.pid, rank.exit.stack.user_frame)
    for link in reversed(assessment.link.chain[1:] if assessment.link else []):
        if link.user_frame:
            return Culprit(rank, link.process.pid, link.user_frame)
    frame = user_frame_of(assessment.stack) or _line_that_outlives_program(assessment)
    return Culprit(rank, rank.process.pid, frame)


def _line_that_outlives_program(assessment: Assessment) -> Frame | None:
    """Return where a rank that cannot exit still runs the user's code, if that is one place."""
    threads = assessment.rank.process.threads if assessment.cause is Cause.EXITING else ()
    frames = {frame for thread in threads if (frame := user_frame_of(thread.stack))}
    return frames.pop() if len(frames) == 1 else None
