"""A profile in English: how its ranks compare, and which of them are missing from it."""

from collections import defaultdict
from statistics import fmean

from hangwatch_coordinator.diagnosis.pace.profile.tracks import use_share
from hangwatch_coordinator.explain.wording import agree, listing, ranks_phrase, sentence
from hangwatch_coordinator.model.profile import Difference, Gap, Place, Profile, RankLikeness, Role
from hangwatch_coordinator.model.terms import Wait
from hangwatch_proto.frames.uses import Use, use_of_wait

_NOTABLE_SHARE = 0.1
_MOST_NOTES = 4
_DOING = {Wait.DATALOADER: "waiting for data ", Wait.SLEEP: "asleep "}
_TOLD_USES = {
    Use.LOADING: "waiting for data",
    Use.COLLECTIVE: "collectives, in which the ranks communicate or wait for each other",
}
_SPENDS = {
    Role.TRAINING: "{ranks} {spend} {share} of {their} time",
    Role.WORKERS: "the DataLoader workers of {ranks} spend {share} of their time",
    Role.OTHER: "another thread of {ranks} spends {share} of the time",
}
_GAPS = {
    Gap.NO_TURN: "it has ended, or its node has more ranks than so short a profile reaches",
    Gap.NOT_BEGUN: "the agent on {nodes} did not answer. It is unreachable",
    Gap.BROKEN_OFF: "the agent on {nodes} began, but delivered nothing",
    Gap.BUSY: "the agent on {nodes} is taking another profile. Try again when that is done",
    Gap.DAMAGED: "the agent on {nodes} sent samples that cannot be read",
}


def summary(profile: Profile) -> str:
    if profile.verdict is RankLikeness.DIFFER:
        return _differing(profile)
    if profile.verdict is RankLikeness.TAKE_TURNS:
        where = f" at {_place(profile.turns_at)}" if profile.turns_at else ""
        return (
            f"The ranks take turns at being last: now one and now another spends longer{where}, "
            "and the rest wait. No rank is the slow one."
        )
    if profile.verdict is RankLikeness.ALIKE:
        closing = "The ranks do not differ."
    elif len(profile.tracks[Role.TRAINING]) == 1:
        closing = "Only one rank was sampled, so there is none to compare it with."
    else:
        closing = "There are too few samples to compare the ranks."
    return " ".join([*_where_time_goes(profile), closing])


def gap_reasons(profile: Profile) -> dict[str, list[int]]:
    """Return the ranks that have no samples, by the reason."""
    sampled = {track.rank for track in profile.tracks[Role.TRAINING]}
    groups = defaultdict(list)
    for rank in profile.ranks:
        if rank.rank not in sampled:
            groups[rank.gap, rank.error].append(rank)
    return {
        error or _GAPS.get(gap, "").format(nodes=listing(sorted({rank.node for rank in ranks}))): [
            rank.rank for rank in ranks
        ]
        for (gap, error), ranks in groups.items()
    }


def notes(profile: Profile, world_size: int) -> list[str]:
    found = [
        sentence(f"No samples of {ranks_phrase(ranks)}: {reason}")
        for reason, ranks in list(gap_reasons(profile).items())[:_MOST_NOTES]
    ]
    if missing := sorted(set(range(world_size)).difference(rank.rank for rank in profile.ranks)):
        found.append(f"No samples of {ranks_phrase(missing)}: not among the watched processes.")
    return found


def _differing(profile: Profile) -> str:
    first, *rest = profile.differences
    sentences = [_difference(first)]
    if first.role is Role.TRAINING and first.place.wait is Wait.DATALOADER:
        loading = (each for each in rest if each.role is Role.WORKERS and each.is_extra_work)
        sentences += [_difference(each) for each in loading if each.ranks == first.ranks][:1]
    if all(each.role is not Role.TRAINING for each in profile.differences):
        sentences.insert(0, "The training threads do not differ.")
    return " ".join(sentences)


def _difference(difference: Difference) -> str:
    ranks, place = ranks_phrase(difference.ranks, 3), difference.place
    spends = _SPENDS[difference.role].format(
        ranks=ranks,
        spend=agree(len(difference.ranks), "spends", "spend"),
        share=f"{difference.share:.0%}",
        their=agree(len(difference.ranks), "its", "their"),
    )
    where = "idle" if place.is_idle else f"{_DOING.get(place.wait, '')}at {_place(place)}"
    return sentence(f"{spends} {where}, against {difference.others_share:.0%} on the others")


def _where_time_goes(profile: Profile) -> list[str]:
    """Return the place with the most time, and the waits that are large though spread over more."""
    tracks, shares = profile.tracks[Role.TRAINING], defaultdict[Place, float](float)
    for place, share in (each for track in tracks for each in track.shares.items()):
        if place.caller_depth is None:
            shares[place] += share / len(tracks)
    if (top := max(shares, key=shares.__getitem__, default=None)) is None:
        return []
    where = f"{_DOING.get(top.wait, '')}at {_place(top)}"
    found = [f"The largest share of the time, {shares[top]:.0%}, is spent {where}."]
    top_use = Use.LOADING if top.wait is Wait.DATALOADER else use_of_wait(top.wait)
    for use, what in _TOLD_USES.items():
        share = fmean(use_share(track, use) for track in tracks)
        if share - shares[top] * (top_use is use) >= _NOTABLE_SHARE:
            found.append(f"{share:.0%} of the time goes to {what}.")
    return found


def _place(place: Place) -> str:
    if place.frame is None:
        return place.call
    inside = f", in {place.call}" if place.call and place.wait not in _DOING else ""
    return f"{place.frame.place} ({place.frame.function}{inside})"
