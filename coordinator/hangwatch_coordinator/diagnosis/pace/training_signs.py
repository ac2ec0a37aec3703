"""Tells an evaluation or a checkpoint from training. Neither says whether a rank is slow."""

from collections.abc import Iterable, Sequence, Set

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.catalog.phases import Phase, phase_of
from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.parts import shown_pause
from hangwatch_coordinator.diagnosis.pace.steps import present_steps
from hangwatch_coordinator.model.evidence import SURVEYED_RANKS
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Wait
from hangwatch_coordinator.model.timing import Comparison, SampledStack, TimeUse
from hangwatch_proto.counter_names import is_named_step

Sign = Phase | Wait


def signs_of_training(stacks: Iterable[Stack | None]) -> set[Sign]:
    """Return which signs of training these stacks show: a backward pass, or a training loop."""
    shown = ((phase_of(stack), meaning_of(stack).wait) for stack in stacks if stack)
    return {sign for signs in shown for sign in signs if sign in (Phase.TRAIN, Wait.BACKWARD)}


def is_in_pause(comparison: Comparison, diagnosis: Diagnosis, earlier: Set[Sign]) -> bool:
    """Return whether the job had left its training while these new samples were taken.

    `earlier` are the signs of training in its dumps so far. Those are few, so what they show is
    too common to be missing from hundreds of samples by chance.
    """
    peers = (each for each in comparison.ranks if each.rank not in comparison.suspects)
    stacks = [each for peer in peers for each in peer.stacks]
    work, waits = ([each for each in stacks if each.is_wait is side] for side in (False, True))
    if (
        stacks
        and _is_paused_for(limits.EVALUATING_WORK, work)
        and _is_paused_for(limits.EVALUATING_WAITS, waits)
    ):
        return True
    signs = signs_of_training(each.stack for rank in comparison.ranks for each in rank.stacks)
    if not stacks or Wait.BACKWARD in signs:
        return False
    return not earlier <= signs or _is_between_steps(diagnosis, comparison.steps_per_second)


def waits_in_pauses(peer: TimeUse, suspect: TimeUse, steps_per_second: float | None) -> bool:
    """Return whether a peer waits for a suspect far longer than a step, as for a checkpoint.

    The suspect's spells of work must be that long too. A host that only queues work for its GPU is
    hardly ever sampled between two waits, so by itself it seems to wait without end.
    """
    wait_s = peer.wait_error**2 * peer.span_s / (peer.waiting or 1)
    work_s = suspect.work_error**2 * suspect.span_s / (1 - suspect.waiting or 1)
    usual_s = min(wait_s, work_s)
    return usual_s > limits.PAUSE_S and _is_many_steps(usual_s, steps_per_second)


def _is_many_steps(seconds: float, steps_per_second: float | None) -> bool:
    return seconds * (steps_per_second or limits.ASSUMED_STEPS_PER_S) > limits.PAUSE_STEPS


def _is_paused_for(part: float, stacks: Sequence[SampledStack]) -> bool:
    """Return whether at least this part of the samples is in an evaluation or a checkpoint."""
    paused = sum(each.share for each in stacks if shown_pause(each.stack))
    return paused >= part * sum(each.share for each in stacks)


def _is_between_steps(diagnosis: Diagnosis, steps_per_second: float | None) -> bool:
    """Return whether the step counter has stood for far longer than a step takes."""
    surveyed, key = diagnosis.assessments[:SURVEYED_RANKS], diagnosis.step_key
    newest = max(present_steps(surveyed).values(), key=lambda each: each.at, default=None)
    if key is None or newest is None or not (steps_per_second or is_named_step(key[1])):
        return False
    steps = (each.step for each in surveyed if each.step and each.step.rose)
    since = min((s.changed_at for s in steps if s.value == newest.value), default=newest.at)
    stood_s = newest.at - since
    return stood_s > limits.BETWEEN_STEPS_S and _is_many_steps(stood_s, steps_per_second)
