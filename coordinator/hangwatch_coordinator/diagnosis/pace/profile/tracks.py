"""Sorts a rank's sampled threads by their role, and sums each role up."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from hangwatch_coordinator.catalog.meaning import ENTRY_FUNCTIONS, meaning_of
from hangwatch_coordinator.diagnosis.pace.profile.places import Places
from hangwatch_coordinator.diagnosis.ranks.dependencies import is_data_worker
from hangwatch_coordinator.diagnosis.ranks.training_thread import seen
from hangwatch_coordinator.model.memo import Memo
from hangwatch_coordinator.model.profile import RankSamples, Role, ThreadSamples, Track
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_proto.frames.uses import Use, use_of
from hangwatch_proto.training_thread import SeenStack, ThreadSigns, pick_training_thread, signs_in


def tracks_of(rank: RankSamples, places: Places) -> dict[Role, Track]:
    """Return a rank's shares of time by role, or nothing if it was not sampled itself.

    Its workers are averaged, and its other threads add up.
    """
    by_name: dict[str, list[ThreadSamples]] = defaultdict(list)
    workers, children = [], []
    for thread in rank.threads:
        if not thread.child_pid:
            by_name[thread.name or _entry(thread)].append(thread)
        elif any(map(is_data_worker, thread.stacks)):
            workers.append(thread)
        else:
            children.append(thread)
    if not by_name:
        return {}
    training = pick_training_thread(list(by_name.values()), _stacks_of, _signs_of)
    threads = [thread for each in by_name.values() if each is not training for thread in each]

    def track(counted: list[ThreadSamples], whole: list[ThreadSamples]) -> Track:
        whole_s, seconds = seconds_of(whole), places.seconds(counted)
        shares = {place: min(1.0, spent_s / whole_s) for place, spent_s in seconds.items()}
        return Track(rank.rank, counted, samples_of(whole), shares)

    # Children are sampled in turns, so how much is seen of them says nothing about their rank.
    other = track(threads, training)._replace(threads=threads + children)
    found = {Role.TRAINING: track(training, training), Role.OTHER: other}
    return found | ({Role.WORKERS: track(workers, workers)} if workers else {})


def use_share(track: Track, use: Use) -> float:
    """Return the share of a training thread's time that goes to one use, as status counts it."""
    timed = (each for thread in track.threads for each in thread.timed())
    spent_s = sum(seconds for stack, seconds in timed if _uses[stack] is use)
    return spent_s / seconds_of(track.threads) if spent_s else 0.0


def samples_of(threads: Iterable[ThreadSamples]) -> int:
    return sum(sum(thread.counts) for thread in threads)


def seconds_of(threads: Iterable[ThreadSamples]) -> float:
    return sum(sum(thread.counts) / thread.rate for thread in threads)


@Memo
def _uses(stack: Stack) -> Use:
    return use_of((frame.file for frame in stack.frames), meaning_of(stack).wait)


def _entry(thread: ThreadSamples) -> str:
    """Return a name for a thread that py-spy found none for: where it mostly is."""
    stack = thread.stacks[thread.counts.index(max(thread.counts))]
    return "MainThread" if _is_program(stack) else f"{stack.user_frame and stack.user_frame.file}"


def _is_program(stack: Stack) -> bool:
    outermost = stack.frames[-1]
    return outermost.function in ENTRY_FUNCTIONS and outermost.location.short != "threading.py"


def _stacks_of(threads: list[ThreadSamples]) -> list[SeenStack]:
    """Return the distinct stacks of one thread, over all rounds."""
    return list(map(seen, {stack for thread in threads for stack in thread.stacks}))


def _signs_of(threads: list[ThreadSamples], stacks: Collection[SeenStack]) -> ThreadSigns:
    is_main = any(_is_program(stack) for thread in threads for stack in thread.stacks)
    return signs_in(stacks, is_main=is_main)
