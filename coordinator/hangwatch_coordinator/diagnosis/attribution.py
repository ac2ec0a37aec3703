"""Answers for any finding whose fault it is, whether a retry will help, and which nodes to avoid.

The answers are columns of the catalog's tables. The rules here choose the row, and hold back a
`no` that the evidence does not bear out, since a wrong one strands a job that would have recovered.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hangwatch_coordinator.catalog.errors import error_in
from hangwatch_coordinator.catalog.errors.gpus import ILLEGAL_ACCESS
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, signal_handler_of
from hangwatch_coordinator.catalog.stall_causes import stall_cause_of
from hangwatch_coordinator.diagnosis.deaths.attempts import (
    failed_attempt,
    follows_a_node,
    keeps_recurring,
)
from hangwatch_coordinator.diagnosis.deaths.death import last_trained_at
from hangwatch_coordinator.diagnosis.deaths.error import error_of
from hangwatch_coordinator.diagnosis.deaths.limits import KNOCK_ON_S
from hangwatch_coordinator.diagnosis.pace.slowdown import slow_cause_of
from hangwatch_coordinator.diagnosis.ranks.gpu_faults import has_failed
from hangwatch_coordinator.diagnosis.saved.error_lines import explaining_lines
from hangwatch_coordinator.model.assessment import StackGroup
from hangwatch_coordinator.model.attribution import Attribution, Basis
from hangwatch_coordinator.model.collectives import DepartureKind
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.evidence import Job, OomVerdict
from hangwatch_coordinator.model.findings import (
    Bypass,
    Death,
    Desync,
    EarlyExit,
    Finding,
    MemoryGrowth,
    MemoryPattern,
    MutualWait,
    NearTimeout,
    NodeLoss,
    OomKill,
    Slowdown,
    Stall,
    UncaughtException,
)
from hangwatch_coordinator.model.network import CutScope
from hangwatch_coordinator.model.saved import Absence, ErrorLine, SavedJob, UnplacedEnd
from hangwatch_coordinator.model.terms import WARNINGS, Cause, Confidence, FaultOf, Retry
from hangwatch_proto.frames.facts import CLEAN_UPS


def attribute(finding: Finding, job: Job) -> Attribution:
    """Return the answer for a finding, as far as the job's earlier attempts have settled it."""
    answer = _by_own_evidence(finding, job)
    is_open = (
        answer.retry in (Retry.UNKNOWN, Retry.YES) and answer.fault_of is not FaultOf.SCHEDULER
    )
    if not (is_open and job.earlier_failures) or finding.kind in WARNINGS:
        return answer
    failure = failed_attempt(finding, job, answer.fault_of)
    if follows_a_node(failure, job):
        return _of_machine([failure.node])._replace(basis=Basis.SAME_NODE)
    if answer.suspect_nodes:
        return answer
    if keeps_recurring(failure, job, may_pass=answer.retry is Retry.YES):
        return Attribution(answer.fault_of, Retry.NO, basis=Basis.RECURRENCE)
    return answer


def _by_own_evidence(finding: Finding, job: Job) -> Attribution:
    """Answer by this attempt alone. A failed GPU outweighs whatever it made the job do."""
    if finding.kind not in WARNINGS:
        broken = [r.node for r in job.ranks for gpu in r.gpus if has_failed(gpu, finding.since)]
        if broken:
            return _of_machine(broken)._replace(basis=Basis.FAILED_GPU)
    rule = next((_RULES[sort] for sort in type(finding).__mro__ if sort in _RULES), None)
    answer = rule(finding, job) if rule else Attribution()
    # An error line explains the fault, unless it is only that fault's own exception.
    if lines := explaining_lines(finding, job):
        error = lines[0].error
        if answer.fault_of is not error.fault_of or error.retry is Retry.UNKNOWN:
            answer = Attribution(error.fault_of, error.retry)
    if answer.retry is Retry.NO and _may_be_a_faulty_gpu(finding, job, lines):
        return answer._replace(retry=Retry.UNKNOWN)
    if answer.fault_of is FaultOf.MACHINE and any(line.host for line in lines):
        return _of_machine(line.host for line in lines)
    if answer.fault_of is FaultOf.MACHINE and not answer.suspect_nodes:
        nodes = [culprit.rank.node for culprit in finding.culprits if culprit.rank.node]
        nodes = nodes or ([finding.node.name] if finding.node else [])
        return answer._replace(suspect_nodes=_of_machine(nodes).suspect_nodes)
    return answer


def _may_be_a_faulty_gpu(finding: Finding, job: Job, lines: Sequence[ErrorLine]) -> bool:
    """Return whether it is an illegal memory access, and nothing speaks for the GPUs.

    A kernel also gets that error when its own GPU or a peer's fails. Only a log can show that it
    struck one rank alone, while the others waited on until their timeout.
    """
    error = lines[0].error if lines else error_of(finding, job)
    if error is not ILLEGAL_ACCESS:
        return False
    struck = sum(error_in(rank.failure.text) is error for rank in job.ranks if rank.failure)
    is_alone = struck <= 1 and len(finding.culprits) == 1
    return not (isinstance(job, SavedJob) and job.timed_out and is_alone)


def _of_machine(nodes: Iterable[str] = ()) -> Attribution:
    return Attribution(FaultOf.MACHINE, Retry.ELSEWHERE, tuple(sorted(set(filter(None, nodes)))))


def _if_sure(fault_of: FaultOf, retry: Retry, is_sure: object) -> Attribution:
    """Return the answer of a table's row, but with `no` only if the evidence is sure."""
    return Attribution(fault_of, Retry.UNKNOWN if retry is Retry.NO and not is_sure else retry)


def _of_end(end: Finding, job: Job) -> Attribution:
    error = error_of(end, job)
    return Attribution(error.fault_of, error.retry)


def _of_exception(death: UncaughtException, job: Job) -> Attribution:
    """Answer by the first exception, and by those of the ranks that may have failed as early."""
    error, first = error_of(death, job), {*death.blamed, *death.as_early}
    rivals = [
        (rank.node, error_in(failure.text))
        for rank in job.ranks
        if rank.rank in first
        and (failure := rank.uncaught) is not None
        and failure not in (death.failure, death.led_to)
        and failure.text != death.failure.text
    ]
    if broken := [node for node, rival in rivals if rival.fault_of is FaultOf.MACHINE]:
        blamed = (each.rank.node for each in death.culprits if error.fault_of is FaultOf.MACHINE)
        return _of_machine([*broken, *blamed])._replace(basis=Basis.FAILED_GPU)
    if any(rival.retry is not error.retry for _, rival in rivals):
        return Attribution(error.fault_of)
    # Otherwise the rank may have survived this exception, or raised it when it was told to stop.
    is_sure = (
        death.confidence is Confidence.CERTAIN
        or death.failure.is_passed_on
        or (death.as_early and rivals)
        or (job.is_snapshot and not death.led_to)
    )
    return _if_sure(error.fault_of, error.retry, is_sure)


def _of_oom_kill(kill: OomKill, job: Job) -> Attribution:
    """Answer `no` only if the job itself does not fit.

    One that leaks gets further from its checkpoint, and another process may be gone next time.
    """
    is_proven = kill.killed and (kill.killed.oom is OomVerdict.CERTAIN or job.is_snapshot)
    does_not_fit = kill.pattern in (MemoryPattern.LIMIT_TOO_LOW, MemoryPattern.SPIKE)
    return _if_sure(FaultOf.SETUP, Retry.NO, is_proven and does_not_fit)


def _of_node_loss(loss: NodeLoss, job: Job) -> Attribution:
    """Blame a silent node unless the first rank to fail had an error of its own.

    That node's agent may then have been all that died.
    """
    failure = loss.first_failed.failure
    error = error_in(failure.text) if failure else None
    is_own = error and error.kind is ErrorKind.OWN and error.retry is Retry.NO
    return Attribution() if is_own else _of_machine()


def _has_outlived_its_agents(job: Job) -> bool:
    """Return whether the job trained on without its silent agents, whose nodes were then sound."""
    lost_by = [node.heard_at + node.unheard_s for node in job.nodes if node.silent]
    return bool(lost_by) and last_trained_at(job) > max(lost_by) + KNOCK_ON_S


def _of_stall(stall: Stall, job: Job) -> Attribution:
    """Answer by what the culprit's wait ends in, which may be in a worker or another thread."""
    if stall.cause is Cause.NODE_LOST and _has_outlived_its_agents(job):
        return Attribution()
    cause, link = stall.stall_cause, stall.suspects[0].link if stall.suspects else None
    if link and link.next:
        end = link.chain[-1]
        cause = stall_cause_of(end.thread, end.wait)
    return _if_sure(cause.fault_of, cause.retry, stall.confidence is Confidence.CERTAIN)


def _of_mutual_wait(wait: MutualWait, job: Job) -> Attribution:
    """Answer `no` if the ranks' calls differ for a reason that neither data nor timing changes."""
    if wait.cause is Cause.COMMUNICATION:
        return _of_communication(wait)
    if wait.conflict:
        return Attribution(FaultOf.SETUP if wait.conflict.is_default_group else FaultOf.CODE)
    if any(each.rank.failure for each in wait.suspects) or any(map(_handles_event, wait.sides)):
        return Attribution(FaultOf.CODE)
    if any(side.stack for side in wait.sides):
        blamed = set(wait.blamed)
        sides = [side for side in wait.sides if side.numbers[0] in blamed]
        is_shown = wait.confidence is Confidence.CERTAIN or _has_different_operations(wait)
        is_sure = is_shown and sides and all(map(_is_for_some_ranks, sides))
        # A pipeline's stages check their rank by design, and a skipped call may depend on anything.
        has_skipped = wait.departure and wait.departure.kind is DepartureKind.SKIPPED
        may_vary = wait.transfers or wait.drift or has_skipped
        return _if_sure(FaultOf.CODE, Retry.NO, is_sure and not may_vary)
    return _if_sure(FaultOf.CODE, Retry.NO, _has_different_operations(wait))


def _of_communication(wait: MutualWait) -> Attribution:
    """Blame the network only if it is cut between the job's nodes, and not only to some server."""
    cut = wait.cut
    if cut and cut.scope is not CutScope.UNPROVEN:
        retry = Retry.ELSEWHERE if cut.scope is CutScope.NODE else Retry.YES
        return Attribution(FaultOf.NETWORK, retry, tuple(cut.nodes))
    node = wait.not_started.node if wait.not_started else ""
    return Attribution(suspect_nodes=(node,) if node else ())


def _has_different_operations(wait: MutualWait) -> bool:
    """Return whether records show one collective to be two operations. Sizes may vary with data."""
    return any(len({made.call.operation for made in each.calls}) > 1 for each in wait.collectives)


def _is_for_some_ranks(side: StackGroup) -> bool:
    """Return whether the rank decides who gets to a place, and no condition on data does too."""
    frames = side.stack.own_frames if side.stack else ()
    if side.guard and side.guard.frame in frames:
        inner = [e for e in frames[: frames.index(side.guard.frame) + 1] if not e.location.package]
        if any(block.checks_data for frame in inner for block in frame.facts.blocks):
            return False
    return side.is_under_rank_check or has_mark(side.stack, Mark.ON_ONE_RANK)


def _handles_event(side: StackGroup) -> bool:
    """Return whether ranks are where only an exception or a signal takes them."""
    is_cleaning_up = side.guard is not None and side.guard.block.kind in CLEAN_UPS
    return is_cleaning_up or bool(signal_handler_of(side.stack))


def _of_slowdown(slowdown: Slowdown, job: Job) -> Attribution:
    cause = slow_cause_of(slowdown)
    return Attribution(cause.fault_of, cause.retry)


def _always(fault_of: FaultOf, retry: Retry = Retry.UNKNOWN) -> Callable[[Any, Job], Attribution]:
    return lambda finding, job: Attribution(fault_of, retry)


_RULES: dict[type, Callable[[Any, Job], Attribution]] = {
    UncaughtException: _of_exception,
    OomKill: _of_oom_kill,
    NodeLoss: _of_node_loss,
    EarlyExit: _always(FaultOf.CODE),
    Death: _of_end,
    UnplacedEnd: _of_end,
    Absence: _of_end,
    Stall: _of_stall,
    MutualWait: _of_mutual_wait,
    NearTimeout: _always(FaultOf.SETUP),
    MemoryGrowth: _always(FaultOf.SETUP),
    Slowdown: _of_slowdown,
    Desync: _always(FaultOf.CODE),
    Bypass: _always(FaultOf.CODE, Retry.NO),
}
"""The rule for a finding's own class, or else for its nearest base. With none, all is unknown."""
