"""Tells whether a rank trains and when it last made progress, and finds the job's step counter."""

from collections import defaultdict
from collections.abc import Sequence

from hangwatch_coordinator.diagnosis.ranks.limits import STEP_LAG_S, STEP_SEEN_S, TRAINING_S
from hangwatch_coordinator.model.assessment import Assessment, StepKey
from hangwatch_coordinator.model.evidence import (
    NEVER,
    SURVEYED_RANKS,
    GpuActivity,
    LoopCounter,
    Process,
    Rank,
    Thread,
)
from hangwatch_proto.counter_names import TRAINER, Merit, is_named_epoch, is_named_step, merit_of


def trained_at(rank: Rank, *, by_counts: bool = True) -> float:
    """Return when a rank last made a call or computed on a GPU.

    Without `by_counts`, a call that only the probe has counted is left out.
    """
    at = called_at(rank) if by_counts else rank.collective_at
    for gpu in rank.gpus:
        if gpu.active_at > at:
            at = gpu.active_at
    return at


def is_training(rank: Rank, now: float) -> bool:
    """Return whether a rank has lately made a call, computed on a GPU or counted a step.

    The probe's counts matter only if no GPU is read, since loading a model makes broadcasts too.
    """
    has_no_reading = all(gpu.activity is GpuActivity.NO_READING for gpu in rank.gpus)
    return trained_at(rank, by_counts=has_no_reading) > now - TRAINING_S or any(
        counter.changed_at > now - STEP_SEEN_S and is_named_step(counter.name)
        for counter in rank.process.counters
    )


def was_seen_training(rank: Rank) -> bool:
    """Return whether a rank is past its start-up: it has trained on after one of its dumps."""
    return rank.healthy_samples > 0


def progressed_at(rank: Rank, thread: Thread, step: LoopCounter | None) -> float:
    """Return when a rank last got further. A call counts only if its training thread ran too."""
    at, ran_at = advanced_at(rank.process, step), thread.ran_at
    if ran_at > at and (call_at := called_at(rank)) > at:
        at = call_at if call_at < ran_at else ran_at
    for gpu in rank.gpus:
        if gpu.active_at > at:
            at = gpu.active_at
    return at


def called_at(rank: Rank) -> float:
    """Return when a rank last issued or finished a collective, on any thread."""
    counts, at = rank.call_counts, rank.collective_at
    return counts.changed_at if counts and counts.changed_at > at else at


def has_call_in_flight(rank: Rank) -> bool:
    """Return whether NCCL has work outstanding. Its proxy thread then burns CPU, hung or not."""
    is_counted = rank.call_counts is not None and rank.call_counts.unfinished > 0
    return is_counted or any(gpu.activity is GpuActivity.SPINNING for gpu in rank.gpus)


def native_work_at(rank: Rank, process: Process) -> float:
    """Return when the native threads of one of a rank's processes were last seen to work."""
    return NEVER if process is rank.process and has_call_in_flight(rank) else process.native_busy_at


def span_without_progress(assessment: Assessment) -> tuple[float, float] | None:
    """Return the time in which a rank's steps and calls did not rise, or None if they never did."""
    rank, step, counts = assessment.rank, assessment.step, assessment.rank.call_counts
    is_counting = counts is not None and counts.changed_at > NEVER
    since = advanced_at(rank.process, step)
    if step and step.rose:
        return max(since, counts.changed_at if counts else NEVER), assessment.thread.confirmed_at
    # Replayed CUDA graphs make no calls that are counted, so a GPU that computes may be training.
    return (max(since, trained_at(rank)), counts.read_at) if counts and is_counting else None


def worked_at(assessment: Assessment) -> float:
    """Return when a rank last did something that a hung rank does not."""
    rank, thread = assessment.rank, assessment.thread
    computed_at = max((gpu.active_at for gpu in rank.gpus), default=thread.busy_at)
    stepped_at = advanced_at(rank.process, assessment.step)
    return max(called_at(rank), computed_at, thread.io_at, stepped_at)


def choose_step(ranks: Sequence[Rank]) -> StepKey | None:
    """Return the counter that counts the job's steps, if there is one.

    A trainer's own step comes before any variable. A step counter advances on all ranks together,
    and one rank's own count does not.
    """
    surveyed = ranks if len(ranks) <= SURVEYED_RANKS else ranks[:: len(ranks) // SURVEYED_RANKS]
    counted = [rank.process.counters for rank in surveyed if rank.process.counters]
    found: dict[StepKey, list[LoopCounter]] = defaultdict(list)
    for counters in counted:
        for counter in counters:
            if merit_of(counter.name) is not Merit.RETRIES:
                found[counter.function, counter.name].append(counter)
    last_trained_at = max((trained_at(rank) for rank in surveyed), default=NEVER)
    best: tuple[tuple[int, ...], StepKey] | None = None
    for key, seen in found.items():
        if key[0] == TRAINER and len(seen) * 2 >= len(counted):
            return key
        rose, merit = sum(counter.rose for counter in seen), merit_of(key[1])
        # Ranks that all poll in a `while` loop also count together, but they do not train.
        latest = max(counter.changed_at for counter in seen)
        together = rose == len(seen) == len(counted) and last_trained_at > latest - STEP_LAG_S
        if len(seen) * 2 >= len(counted) and (
            together or merit > Merit.INDEX or all(c.loop_variable for c in seen)
        ):
            highest = max(counter.value for counter in seen)
            is_inner = not is_named_epoch(key[1])
            # A loader's own counter also counts the batches of an evaluation.
            merit = min(merit, Merit.NONE) if key[0] == "__iter__" else merit
            score = (rose * 2 > len(seen), merit, is_inner, len(seen), highest)
            best = max(best or (score, key), (score, key))
    return best[1] if best else None


def step_of(rank: Rank, key: StepKey | None) -> LoopCounter | None:
    """Return a rank's reading of the job's step counter, if it has one."""
    if key is not None:
        function, name = key
        for counter in rank.process.counters:
            if counter.name == name and counter.function == function:
                return counter
    return None


def advanced_at(process: Process, step: LoopCounter | None = None) -> float:
    """Return when a process last got further through a loop that does not only count its tries."""
    latest = step.changed_at if step else NEVER
    for counter in process.counters:
        if counter.changed_at > latest:
            merit = merit_of(counter.name)
            if (
                merit > Merit.INDEX
                or (merit is not Merit.RETRIES and counter.loop_variable)
                or counter.name in ("index", "idx")
            ):
                latest = counter.changed_at
    return latest
