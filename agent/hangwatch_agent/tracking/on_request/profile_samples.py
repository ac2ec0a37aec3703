"""The samples of one profile on this node, kept as a tree of calls so that they stay small."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hangwatch_agent.base.frames import Place, RawFrame
from hangwatch_agent.stacks.recording import RecordedThread, Sample
from hangwatch_agent.stacks.source import Frame, SourceReader
from hangwatch_proto import profiling

_PROBE = "/hangwatch_probe/"
_INNERMOST_WITH_SOURCE = 200
"""A library's line is read only where it is innermost, since it may show a wait."""


class Target(NamedTuple):
    """A process to be sampled."""

    rank: int
    pid: int
    is_child: bool


class Recording(NamedTuple):
    """The samples of one process in one round. profile.proto explains the fields."""

    target: Target
    round: int
    rate: int
    threads: list[tuple[str, Counter[int]]]


class NodeSamples:
    """Collects recordings. It is not thread-safe."""

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.errors: dict[int, str] = {}
        self.calls: dict[tuple[int, int], int] = {}
        """The number of each call, by those of its parent and its frame."""
        self.places: dict[Place, int] = {}
        """The number of each frame."""
        self._innermost: Counter[Place] = Counter()

    def add(self, target: Target, round_: int, rate: int, threads: list[RecordedThread]) -> None:
        counted = []
        for thread in threads:
            stacks: Counter[int] = Counter()
            for sample, count in Counter(thread.samples).items():
                if sample and _PROBE not in sample[-1].file and (call := self._call(sample)):
                    stacks[call] += count
                    self._innermost[sample[0]] += count
            if stacks:
                counted.append((thread.name, stacks))
        self.recordings.append(Recording(target, round_, rate, counted))

    def frames(self, sources: SourceReader, pid: int) -> list[Frame]:
        """Return the sampled frames by number, with their source as the process `pid` sees it."""

        def annotate(places: Sequence[Place], *, libraries: bool) -> dict[Place, Frame]:
            raw = [RawFrame(*place, {}, {}, {}) for place in places]
            return dict(
                zip(places, sources.annotate(pid, 0, raw, libraries=libraries), strict=True)
            )

        innermost = [place for place, _ in self._innermost.most_common(_INNERMOST_WITH_SOURCE)]
        found = annotate(list(self.places), libraries=False) | annotate(innermost, libraries=True)
        return [found[place] for place in self.places]

    def _call(self, sample: Sample) -> int:
        call = 0
        for place in reversed(sample):
            if place not in self.places and len(self.places) >= profiling.FRAMES_PER_NODE:
                break
            key = call, self.places.setdefault(place, len(self.places))
            if key not in self.calls and len(self.calls) >= profiling.CALLS_PER_NODE:
                break
            call = self.calls.setdefault(key, len(self.calls) + 1)
        return call
