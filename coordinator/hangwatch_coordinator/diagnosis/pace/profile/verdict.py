"""Makes the profile of a job from the samples of its ranks."""

from collections.abc import Iterable

from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.profile.comparison import Comparison
from hangwatch_coordinator.diagnosis.pace.profile.places import Places
from hangwatch_coordinator.diagnosis.pace.profile.tracks import tracks_of
from hangwatch_coordinator.model.profile import (
    Difference,
    Profile,
    RankLikeness,
    RankSamples,
    Role,
    Track,
)


def profile_of(samples: Iterable[RankSamples], lost_to_nobody: float = 0.0) -> Profile:
    """Return where the time of these ranks goes, and where they differ.

    `lost_to_nobody` is the share of time that the job has lately lost with no rank to blame.
    It tells of turns that are too short to show from one round to the next.
    """
    ranks, places = sorted(samples, key=lambda rank: rank.rank), Places()
    tracks: dict[Role, list[Track]] = {role: [] for role in Role}
    for rank in ranks:
        for role, track in tracks_of(rank, places).items():
            tracks[role].append(track)
    comparisons = {role: Comparison(role, tracks[role], places) for role in Role}
    training = comparisons[Role.TRAINING]
    if len(training.tracks) < 2:
        return Profile(ranks, tracks, RankLikeness.UNKNOWN, [])
    differences = sorted((d for c in comparisons.values() for d in c.differences()), key=_order)
    if not any(each.role is Role.TRAINING for each in differences):
        waited = sum(s for t in training.tracks for p, s in t.shares.items() if p.waits_on_others)
        waited, uneven = waited / len(training.tracks), training.uneven_places()
        shows_loss = limits.NOTABLE_LOSS <= lost_to_nobody <= waited / limits.SEEN_OF_THE_LOSS
        if shows_loss or (uneven and waited >= limits.PROFILE_GAP):
            turns_at = next((place for place in uneven if not place.waits_on_others), None)
            return Profile(ranks, tracks, RankLikeness.TAKE_TURNS, differences, turns_at)
    return Profile(
        ranks, tracks, RankLikeness.DIFFER if differences else RankLikeness.ALIKE, differences
    )


def _order(difference: Difference) -> tuple[bool, int, float]:
    gap = abs(difference.share - difference.others_share)
    return not difference.is_extra_work, list(Role).index(difference.role), -gap
