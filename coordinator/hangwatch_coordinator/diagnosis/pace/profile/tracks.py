"""Sorts a rank's sampled threads by their role, and sums each role up."""

from collections import defaultdict
from collections.abc import Iterable

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import ENTRY_FUNCTIONS, has_mark, meaning_of
from hangwatch_coordinator.diagnosis.pace.profile.places import Places
from hangwatch_coordinator.model.profile import RankSamples, Role, ThreadSamples, Track
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Wait
from hangwatch_proto.training_thread import ThreadSigns, pick_training_thread

_TRAINING_WAITS = (*WAITS_ON_PEERS, Wait.DATALOADER, Wait.DEVICE, Wait.BARRIER)
_IDLE_WAITS = (Wait.JOIN, Wait.FUTURE, Wait.QUEUE, Wait.LOCK, Wait.IO, Wait.SLEEP, Wait.EXITING)


def tracks_of(rank: RankSamples, places: Places) -> dict[Role, Track]:
    """Return a rank's shares of time by role, or nothing if it was not sampled itself.

    Its workers are averaged, and its other threads add up.
    """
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
    training = pick_training_thread(by_name.values(), _signs_of, _is_autograds)
    threads = [thread for each in by_name.values() if each is not training for thread in each]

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
    """Return a name for a thread that py-spy found none for: where it mostly is."""
    stack = thread.stacks[thread.counts.index(max(thread.counts))]
    return "MainThread" if _is_program(stack) else f"{stack.user_frame and stack.user_frame.file}"


def _is_program(stack: Stack) -> bool:
    outermost = stack.frames[-1]
    return outermost.function in ENTRY_FUNCTIONS and outermost.location.short != "threading.py"


def _signs_of(threads: list[ThreadSamples]) -> ThreadSigns:
    """Return what the samples of one thread, over all rounds, show of whether it trains."""
    stacks = {stack for thread in threads for stack in thread.stacks}
    waits = {meaning_of(stack).wait for stack in stacks}
    is_main = any(map(_is_program, stacks))
    is_active = len(stacks) > 1 or not waits.issubset(_IDLE_WAITS)
    return ThreadSigns(
        trains=not waits.isdisjoint(_TRAINING_WAITS),
        works=is_active and (is_main or any(stack.user_frame for stack in stacks)),
        is_main=is_main,
        weight=(len(stacks),),
    )


def _is_autograds(threads: list[ThreadSamples]) -> bool:
    """Return whether torch started a thread: its outermost frame is always torch's own."""
    stacks = (stack for thread in threads for stack in thread.stacks)
    return all(stack.frames[-1].location.package == "torch" for stack in stacks)
