"""Sorts a rank's sampled threads by their role, and sums each role up."""

from collections import defaultdict
from collections.abc import Iterable

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import ENTRY_FUNCTIONS, has_mark, meaning_of
from hangwatch_coordinator.diagnosis.pace.profile.places import Places
from hangwatch_coordinator.model.profile import RankSamples, Role, ThreadSamples, Track
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Wait

_TRAINING_WAITS = (*WAITS_ON_PEERS, Wait.DATALOADER, Wait.DEVICE, Wait.BARRIER)
_IDLE_WAITS = (Wait.JOIN, Wait.FUTURE, Wait.QUEUE, Wait.LOCK, Wait.IO, Wait.SLEEP, Wait.EXITING)


def tracks_of(rank: RankSamples, places: Places) -> dict[Role, Track]:
    """Empty for a rank that was not sampled itself. Workers are averaged; other threads add up."""
    by_name: dict[str, list[ThreadSamples]] = defaultdict(list)
    workers, children = [], []
    for thread in rank.threads:
        if not thread.child_pid:
            by_name[thread.name or _entry(thread)].append(thread)
        elif any(has_mark(stack, Mark.DATA_WORKER) for stack in thread.stacks):
            workers.append(thread)
        else:
            children.append(thread)
    if not by_name:
        return {}
    training = by_name.pop(max(by_name, key=lambda name: _likeness_to_training(by_name[name])))
    threads = [thread for each in by_name.values() for thread in each]

    def track(counted: list[ThreadSamples], whole: list[ThreadSamples]) -> Track:
        whole_s, seconds = seconds_of(whole), places.seconds(counted)
        shares = {place: min(1.0, spent_s / whole_s) for place, spent_s in seconds.items()}
        return Track(rank.rank, counted, samples_of(whole), shares)

    # Children are sampled in turns, so how much is seen of them says nothing about their rank.
    other = track(threads, training)._replace(threads=threads + children)
    found = {Role.TRAINING: track(training, training), Role.OTHER: other}
    return found | ({Role.WORKERS: track(workers, workers)} if workers else {})


def samples_of(threads: Iterable[ThreadSamples]) -> int:
    return sum(sum(thread.counts) for thread in threads)


def seconds_of(threads: Iterable[ThreadSamples]) -> float:
    return sum(sum(thread.counts) / thread.rate for thread in threads)


def _entry(thread: ThreadSamples) -> str:
    """In place of a name, which py-spy does not always find."""
    stack = thread.stacks[thread.counts.index(max(thread.counts))]
    return "MainThread" if _is_program(stack) else f"{stack.user_frame and stack.user_frame.file}"


def _is_program(stack: Stack) -> bool:
    outermost = stack.frames[-1]
    return outermost.function in ENTRY_FUNCTIONS and outermost.location.short != "threading.py"


def _likeness_to_training(threads: list[ThreadSamples]) -> tuple[bool, bool, bool, int]:
    """It is the main thread, unless that only idles while another is at work in the user's code."""
    stacks = {stack for thread in threads for stack in thread.stacks}
    waits = {meaning_of(stack).wait for stack in stacks}
    trains = not waits.isdisjoint(_TRAINING_WAITS)
    is_main = any(map(_is_program, stacks))
    is_active = len(stacks) > 1 or not waits.issubset(_IDLE_WAITS)
    is_own = is_main or any(stack.user_frame for stack in stacks)
    return trains, is_active and is_own, is_main, len(stacks)
