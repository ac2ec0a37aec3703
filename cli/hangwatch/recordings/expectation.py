"""The right answer for a job with a known fault, and the check of what was reported against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from hangwatch_coordinator.model.documents import CulpritDocument, IncidentDocument, OriginDocument
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.tracking.policy import Policy


class Report(NamedTuple):
    """One version of an incident, and when it was published."""

    at: float
    change: str
    document: IncidentDocument


class Judgement(NamedTuple):
    """Whether hangwatch was right, and what came, in words."""

    is_right: bool
    came: str


@dataclass(frozen=True)
class Expectation:
    """What must be reported for a job. Without a kind, nothing must."""

    ranks: int
    kind: str | None = None
    causes: tuple[str, ...] = ()
    """Any one of them."""
    culprit: int = 0
    places: tuple[str, ...] = ()
    """As "train.py:12". If there are any, the report must name one as the line to fix."""
    within_s: float = 0.0
    stall_after_s: float = Thresholds.stall_after_s

    def policy(self) -> Policy:
        return Policy(Thresholds(stall_after_s=self.stall_after_s))

    def describe(self) -> str:
        if self.kind is None:
            return "no incident"
        verdict = _verdict(self.kind, " or ".join(self.causes), [self.culprit], self.places[:1])
        return f"{verdict}, within {self.within_s:g} s"

    def judge(
        self, reports: Sequence[Report], fault_at: float | None, ranks_seen: int
    ) -> Judgement:
        """Judge every version of what was reported: a verdict that is corrected later is wrong."""
        if not reports:
            if ranks_seen != self.ranks:
                return Judgement(
                    False, f"no incident, with {ranks_seen} of {self.ranks} ranks seen"
                )
            return Judgement(self.kind is None, "no incident")
        first = reports[0]
        came = _describe(first.document)
        if fault_at is None or first.at < fault_at:
            return Judgement(False, f"{came}, while the job was healthy")
        came += f", after {first.at - fault_at:.1f} s"
        if not self._fits(first.document) or first.at - fault_at > self.within_s:
            return Judgement(False, came)
        for _, _, later in reports[1:]:
            if later["id"] != first.document["id"] or not self._fits(later):
                return Judgement(False, f"{came}; then {_describe(later)}")
        return Judgement(True, came)

    def _fits(self, incident: IncidentDocument) -> bool:
        return (
            incident["kind"] == self.kind
            and incident["cause"] in self.causes
            and _culprits(incident) == [self.culprit]
            and (not self.places or any(place in self.places for place in _places(incident)))
        )


def _culprits(incident: IncidentDocument) -> list[int]:
    return sorted({culprit["rank"] for culprit in incident["culprits"]})


def _places(incident: IncidentDocument) -> list[str]:
    """Return the lines that a report says to fix: its origin, or else where the culprits are."""
    origin = incident["origin"]
    places: Sequence[OriginDocument | CulpritDocument] = (
        [origin] if origin else incident["culprits"]
    )
    return sorted({f"{PurePath(p['file']).name}:{p['line']}" for p in places if p["file"]})


def _describe(incident: IncidentDocument) -> str:
    return _verdict(incident["kind"], incident["cause"], _culprits(incident), _places(incident))


def _verdict(kind: str, cause: str, ranks: Sequence[int], places: Sequence[str]) -> str:
    who = f"rank {','.join(map(str, ranks))}" if ranks else "no rank"
    return ", ".join([f"{kind} ({cause})", who, *places])
