"""Describes a profile's whole stacks, for a flame graph."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from hangwatch_coordinator.explain.wording import ranks_phrase
from hangwatch_coordinator.model.documents import (
    FlameFrameDocument,
    FlameGraphDocument,
    FlameViewDocument,
)
from hangwatch_coordinator.model.profile import Profile, Role, ThreadSamples
from hangwatch_coordinator.model.stacks import Frame, Stack

_MOST_SINGLE_RANKS = 16
_MOST_GROUPS = 3


def stacks_document(profile: Profile) -> FlameGraphDocument:
    """Return the seconds spent in each call, for each view of the ranks and role of thread."""
    table, groups = _CallTable(), _groups(profile)
    views: list[FlameViewDocument] = []
    for title, ranks in groups.items():
        roles = {}
        for role, tracks in profile.tracks.items():
            threads = (
                thread for track in tracks if track.rank in ranks for thread in track.threads
            )
            if seconds := table.seconds(threads, with_names=role is Role.OTHER):
                roles[role.value] = [(call, round(spent, 3)) for call, spent in seconds.items()]
        views.append({"title": title, "roles": roles})
    return {
        "frames": table.frames,
        "calls": list(table.calls),
        "views": views,
        "whole": list(groups).index("all ranks"),
    }


def _groups(profile: Profile) -> dict[str, set[int]]:
    """Return the ranks of each view by its title: those that differ, the rest, all, and each."""
    sampled = [track.rank for track in profile.tracks[Role.TRAINING]]
    apart = list({ranks_phrase(d.ranks, 3): set(d.ranks) for d in profile.differences}.items())
    groups = dict(apart[:_MOST_GROUPS])
    if rest := set(sampled).difference(*groups.values()) if groups else None:
        groups["the other ranks"] = rest
    groups["all ranks"] = set(sampled)
    if 1 < len(sampled) <= _MOST_SINGLE_RANKS:
        groups |= {ranks_phrase([rank]): {rank} for rank in sampled}
    return groups


class _CallTable:
    """A table that gives each frame and each call a number when it is first met."""

    def __init__(self) -> None:
        self.frames: list[FlameFrameDocument] = []
        self.calls: dict[tuple[int, int], int] = {}
        self._numbers: dict[Frame | str, int] = {}
        self._innermost = cache(self._add)

    def seconds(self, threads: Iterable[ThreadSamples], *, with_names: bool) -> dict[int, float]:
        """Return the time in each innermost call. `with_names` puts each thread under its name."""
        found: dict[int, float] = defaultdict(float)
        for thread in threads:
            name = (
                f"{'child ' if thread.child_pid else ''}thread {thread.name}" if with_names else ""
            )
            for stack, seconds in thread.timed():
                found[self._innermost(stack, name)] += seconds
        return found

    def _add(self, stack: Stack, name: str) -> int:
        """Number the calls of a stack, and return the number of the innermost."""
        call = -1
        frames: list[Frame | str] = [*(stack.own_frames or stack.frames), *filter(None, [name])]
        for frame in reversed(frames):
            if frame not in self._numbers:
                self._numbers[frame] = len(self.frames)
                self.frames.append(_frame(frame))
            call = self.calls.setdefault((call, self._numbers[frame]), len(self.calls))
        return call


def _frame(frame: Frame | str) -> FlameFrameDocument:
    if isinstance(frame, str):
        return {"function": frame, "file": "", "line": 0, "place": "", "source": "", "package": ""}
    return {
        "function": frame.function,
        "file": frame.file,
        "line": frame.line,
        "place": frame.place,
        "source": frame.text,
        "package": frame.location.package,
    }
