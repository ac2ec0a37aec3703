"""What keeps --kill-on from ending a job that looks hung."""

from enum import Enum
from functools import lru_cache

from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Activity, Wait
from hangwatch_proto.frames.locations import is_debugger


class KillObjection(Enum):
    """A reason why a job may be healthy after all. The values complete a line of the log."""

    OUT_OF_SIGHT = "some of its ranks cannot be seen, and may be working"
    WORKING = "some of its ranks are working"
    PERSON = "a rank is in a debugger or reads its standard input"
    SUSPENDED = "all of its ranks on a node are stopped, as by a scheduler"


def objection_to_kill(diagnosis: Diagnosis) -> KillObjection | None:
    """Return the reason why a job that looks hung must not be ended, if there is one."""
    job, assessments = diagnosis.job, diagnosis.assessments
    if any(map(_may_have_a_person, assessments)):
        return KillObjection.PERSON
    activities = {each.activity for each in assessments}
    is_partial = len(assessments) < job.world_size or any(n.may_be_partial for n in job.nodes)
    if is_partial or Activity.UNKNOWN in activities:
        return KillObjection.OUT_OF_SIGHT
    if Activity.WORKING in activities:
        return KillObjection.WORKING
    living = [each for each in assessments if each.activity is not Activity.GONE]
    awake = {each.rank.node for each in living if not each.thread.is_stopped}
    return KillObjection.SUSPENDED if any(each.rank.node not in awake for each in living) else None


def _may_have_a_person(assessment: Assessment) -> bool:
    """Return whether a rank reads its input or is in a debugger. gdb leaves it in state `t`."""
    chain = assessment.link.chain if assessment.link else []
    threads = (*assessment.rank.process.threads, *(link.thread for link in chain))
    stacks = {thread.stack for thread in threads if thread.stack}
    return (
        any(link.wait is Wait.STDIN for link in chain)
        or any(thread.state == "t" for thread in threads)
        or any(map(_shows_a_debugger, stacks))
    )


@lru_cache(maxsize=1024)
def _shows_a_debugger(stack: Stack) -> bool:
    return any(is_debugger(frame.file) for frame in stack.frames)
