"""Describes a profile as the document that `profile --json` prints."""

from collections import defaultdict
from collections.abc import Sequence

from hangwatch_coordinator.diagnosis.pace.profile.tracks import use_share
from hangwatch_coordinator.explain.profile import gap_reasons, notes, summary
from hangwatch_coordinator.export.pace import as_percent
from hangwatch_coordinator.model.documents import (
    PlaceDocument,
    PlaceFields,
    ProfileDocument,
    ProfileHeading,
)
from hangwatch_coordinator.model.profile import Place, Profile, Role, Track
from hangwatch_coordinator.model.terms import Wait
from hangwatch_proto.frames.uses import Use

_LEAST_SHARE = 0.005
_MOST_PLACES = 50


def profile_document(profile: Profile, job: ProfileHeading) -> ProfileDocument:
    training = {track.rank: track for track in profile.tracks[Role.TRAINING]}
    workers = {
        track.rank: len({thread.child_pid for thread in track.threads})
        for track in profile.tracks[Role.WORKERS]
    }
    errors = {rank: reason for reason, ranks in gap_reasons(profile).items() for rank in ranks}
    return {
        **job,
        "verdict": profile.verdict,
        "summary": summary(profile),
        "differences": [
            {
                "role": each.role,
                "ranks": each.ranks,
                "percent": as_percent(each.share),
                "others_percent": as_percent(each.others_share),
                **_place(each.place),
            }
            for each in profile.differences
        ],
        "places": _places(profile.tracks[Role.TRAINING]),
        "worker_places": _places(profile.tracks[Role.WORKERS]),
        "ranks": [
            {
                "rank": rank.rank,
                "node": rank.node,
                "samples": track.samples if (track := training.get(rank.rank)) else 0,
                "workers": workers.get(rank.rank, 0),
                "collective_percent": _use_percent(track, Use.COLLECTIVE),
                "data_percent": _use_percent(track, Use.LOADING),
                "error": errors.get(rank.rank),
            }
            for rank in profile.ranks
        ],
        "notes": notes(profile, job["world_size"]),
    }


def _places(tracks: Sequence[Track]) -> list[PlaceDocument]:
    """Return the places that take the most time, by their mean share over all the tracks."""
    shares = defaultdict(list)
    for track in tracks:
        for place, share in track.shares.items():
            if place.caller_depth is None:
                shares[place].append(share)
    means = {place: sum(each) / len(tracks) for place, each in shares.items()}
    return [
        {
            "percent": as_percent(means[place]),
            "least_percent": as_percent(min(shares[place]) * (len(shares[place]) == len(tracks))),
            "most_percent": as_percent(max(shares[place])),
            **_place(place),
        }
        for place in sorted(means, key=means.__getitem__, reverse=True)[:_MOST_PLACES]
        if means[place] >= _LEAST_SHARE
    ]


def _place(place: Place) -> PlaceFields:
    frame = place.frame
    return {
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
        "function": frame.function if frame else None,
        "source": (frame.text or None) if frame else None,
        "call": place.call or None,
        "wait": "idle" if place.is_idle else None if place.wait is Wait.NONE else place.wait,
    }


def _use_percent(track: Track | None, use: Use) -> float | None:
    return as_percent(use_share(track, use)) if track else None
