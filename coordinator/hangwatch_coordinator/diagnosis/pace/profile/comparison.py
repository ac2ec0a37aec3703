"""Finds the places at which ranks differ by more than chance explains.

Shares are compared as asin(sqrt(share)), whose variance over n samples is 1/(4n) at any share.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean, median, median_low
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.gaps import exceeds_chance
from hangwatch_coordinator.diagnosis.pace.profile.places import Places
from hangwatch_coordinator.diagnosis.pace.profile.tracks import samples_of, seconds_of
from hangwatch_coordinator.model.profile import Difference, Place, Role, ThreadSamples, Track
from hangwatch_coordinator.model.terms import Wait

_RANKS_BY_ROUND = 32
"""So many are enough to show how ranks vary from round to round."""


class _Round(NamedTuple):
    """One rank's samples in one round."""

    samples: int
    shares: dict[Place, float]


class Comparison:
    """Compares one role across the ranks that have enough samples of it."""

    def __init__(self, role: Role, tracks: Sequence[Track], places: Places) -> None:
        self.tracks = [track for track in tracks if track.samples >= limits.PROFILE_SAMPLES]
        self._role, self._places = role, places
        shares = (each for track in self.tracks for each in track.shares.items())
        notable = (place for place, share in shares if share >= limits.PROFILE_GAP)
        self._notable = [p for p in dict.fromkeys(notable) if role is not Role.OTHER or _works(p)]

    def differences(self) -> list[Difference]:
        """Return the places at which ranks differ.

        A calling line is given only for what the places inside it leave unexplained.
        """
        if len(self.tracks) < 2:
            return []
        found: list[Difference] = []
        for place in sorted(self._notable, key=_innermost_first):
            for difference in self._at(place):
                is_own = place.caller_depth is None
                if is_own or (difference.is_extra_work and not self._explained(difference, found)):
                    found.append(difference)
        return [each for each in found if self._role is not Role.OTHER or each.is_extra_work]

    def uneven_places(self) -> list[Place]:
        """Return the places where now one rank and now another takes longer, innermost first."""
        found = {}
        for place in self._notable:
            ratio, degrees = self._unevenness(place)
            if degrees >= limits.UNEVEN_DEGREES and ratio > max(
                limits.UNEVEN_RATIO, _by_chance(degrees)
            ):
                found[place] = ratio
        return sorted(found, key=lambda place: (_innermost_first(place), -found[place]))

    def _at(self, place: Place) -> Iterator[Difference]:
        shares = {track.rank: track.shares.get(place, 0.0) for track in self.tracks}
        usual = median_low(shares.values())
        apart = [
            track for track in self.tracks if abs(shares[track.rank] - usual) >= limits.PROFILE_GAP
        ]
        if not apart:
            return
        count, unevenness = len(self.tracks), max(1.0, self._unevenness(place)[0])
        among = count * len(self._notable)
        usual_variance = min(1, 2 / count) / (4 * median(t.samples for t in self.tracks))
        sides: dict[bool, list[int]] = {True: [], False: []}
        for track in apart:
            share, variance = shares[track.rank], 1 / (4 * track.samples) + usual_variance
            variance *= 1 if share > limits.LONE_FACTOR * usual else unevenness
            distance, error = abs(_angle(share) - _angle(usual)), math.sqrt(variance)
            if exceeds_chance(distance, error, among=among, margin=limits.PROFILE_MARGIN):
                sides[share > usual].append(track.rank)
        rest = shares.keys() - sides[True] - set(sides[False])
        others_share = fmean(shares[rank] for rank in rest)
        for ranks in filter(None, sides.values()):
            share = fmean(shares[rank] for rank in ranks)
            yield Difference(self._role, place, ranks, share, others_share)

    def _explained(self, caller: Difference, inner: list[Difference]) -> bool:
        """Return whether the places that are known to differ make up half of a caller's."""
        rank = caller.ranks[0]
        known = {each.place: each for each in inner if each.is_extra_work and rank in each.ranks}
        track = next(track for track in self.tracks if track.rank == rank)
        paths = (self._places.of(stack) for thread in track.threads for stack in thread.stacks)
        inside = {p for path in paths if caller.place in path for p in path if p in known}
        explained = sum(known[place].share - known[place].others_share for place in inside)
        return explained >= (caller.share - caller.others_share) / 2

    def _unevenness(self, place: Place) -> tuple[float, int]:
        """Return how many times more the ranks part between rounds than sampling explains.

        The degrees of freedom come with it.
        What all ranks do in a round and what a rank does in all
        rounds are taken out, and so is the most uneven rank, which may be so by itself.
        """
        angles = [
            {number: _angle(each.shares.get(place, 0.0)) for number, each in rounds.items()}
            for rounds in self._rounds
        ]
        by_round: dict[int, list[float]] = defaultdict(list)
        for row in angles:
            for number, angle in row.items():
                by_round[number].append(angle)
        middles = {number: median(each) for number, each in by_round.items() if len(each) > 1}
        sums = []
        for row, rounds in zip(angles, self._rounds, strict=True):
            if offsets := {n: angle - middles[n] for n, angle in row.items() if n in middles}:
                own = fmean(offsets.values())
                squares = (4 * rounds[n].samples * (off - own) ** 2 for n, off in offsets.items())
                sums.append((sum(squares), len(offsets) - 1))
        kept = sorted(sums)[:-1]
        if not (degrees := sum(count for _, count in kept)):
            return 1.0, 0
        return sum(total for total, _ in kept) / degrees * len(sums) / len(kept), degrees

    @cached_property
    def _rounds(self) -> list[dict[int, _Round]]:
        if self._role is Role.OTHER:  # Their shares are of another thread's time.
            return []
        stride = math.ceil(len(self.tracks) / _RANKS_BY_ROUND) or 1
        return [self._by_round(track) for track in self.tracks[::stride]]

    def _by_round(self, track: Track) -> dict[int, _Round]:
        rounds: dict[int, list[ThreadSamples]] = defaultdict(list)
        for thread in track.threads:
            rounds[thread.round].append(thread)
        return {
            number: _Round(
                samples_of(threads),
                {p: s / seconds_of(threads) for p, s in self._places.seconds(threads).items()},
            )
            for number, threads in rounds.items()
        }


def _by_chance(degrees: int) -> float:
    """Return the most that chance makes of a ratio of variances, after Wilson and Hilferty."""
    spread = 2 / (9 * degrees)
    return (1 - spread + limits.UNEVEN_ERRORS * math.sqrt(spread)) ** 3


def _works(place: Place) -> bool:
    """Return whether a place is work. Where the other threads only wait is of no interest."""
    return place.frame is not None and place.wait is Wait.NONE and place.caller_depth is None


def _innermost_first(place: Place) -> float:
    return -math.inf if place.caller_depth is None else -place.caller_depth


def _angle(share: float) -> float:
    return math.asin(math.sqrt(min(1.0, share)))
