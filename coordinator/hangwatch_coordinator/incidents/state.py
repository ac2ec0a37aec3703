"""Holds what the coordinator remembers of an incident between one diagnosis and the next."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from enum import Enum, auto
from typing import NamedTuple

from hangwatch_coordinator.explain.tense import in_its_tense
from hangwatch_coordinator.export.incident import timestamp
from hangwatch_coordinator.model.documents import IncidentDocument, TrackingDocument
from hangwatch_coordinator.model.findings import Finding
from hangwatch_coordinator.model.terms import Activity, Cause, Kind, Resolution
from hangwatch_coordinator.render.tree import stack_of

_COMPARED = 16
"""Stack groups, and ranks of each, that are checked for movement."""


class Family(Enum):
    """The kinds of incident that can be revised into one another. A job has one open of each."""

    HANG = auto()
    DEATH = auto()
    MEMORY = auto()
    SLOW = auto()
    TIMEOUT = auto()
    DESYNC = auto()

    @classmethod
    def of(cls, kind: Kind) -> "Family":
        families = {
            Kind.DEATH: cls.DEATH,
            Kind.MEMORY: cls.MEMORY,
            Kind.SLOW: cls.SLOW,
            Kind.TIMEOUT: cls.TIMEOUT,
            Kind.DESYNC: cls.DESYNC,
        }
        return families.get(kind, cls.HANG)


class Owner(NamedTuple):
    """The coordinator process that looks after an incident."""

    host: str
    pid: int

    def tracking(self, processes: Iterable[str]) -> TrackingDocument:
        """Return what an incident keeps of its owner, and of the uids of its job's ranks."""
        return {"processes": sorted(processes), "host": self.host, "pid": self.pid}


class Conclusion(NamedTuple):
    """The kind, cause and culprits of an incident. If they change, it is reported again."""

    kind: Kind
    cause: Cause
    blamed: list[int]

    @classmethod
    def of(cls, finding: Finding) -> "Conclusion":
        return cls(finding.kind, finding.cause, finding.blamed)


@dataclass(frozen=True)
class Report:
    """One published version of an incident, and what the life cycle needs to know of it."""

    document: IncidentDocument
    id: str
    job_id: str
    opened: datetime
    closed: datetime | None
    resolution: Resolution | None
    conclusion: Conclusion
    places: Mapping[int, str]
    """Where some of the ranks that stood still were."""
    owner: Owner
    processes: frozenset[str]
    """The uids of some of its ranks, by which a later coordinator recognises the job."""

    @classmethod
    def read(cls, document: IncidentDocument) -> "Report":
        """Make the report of a document. Raises LookupError or ValueError if it is damaged."""
        tracking, groups = document["tracking"], document["groups"]
        still = [group for group in groups if group["activity"] != Activity.WORKING] or groups
        blamed = [culprit["rank"] for culprit in document["culprits"]]
        return cls(
            document,
            document["id"],
            document["job"],
            _moment(document["opened_at"]),
            _moment(document["closed_at"]) if document["closed_at"] else None,
            Resolution(document["resolution"]) if document["resolution"] else None,
            Conclusion(Kind(document["kind"]), Cause(document["cause"]), blamed),
            {
                number: place
                for group in still[:_COMPARED]
                for place in [stack_of(group["frames"]).place]
                for number in group["ranks"][:_COMPARED]
            },
            Owner(tracking["host"], tracking["pid"]),
            frozenset(tracking["processes"]),
        )

    @property
    def is_presumed_over(self) -> bool:
        """Whether it was closed only because a new coordinator did not hear of its job."""
        return self.document["tracking"].get("is_presumed_over", False)

    def presumed_over(self, last_seen: datetime | None) -> "Report":
        """Return it as closed at the last moment at which its job is known to have existed."""
        document = self.closed_document(Resolution.ENDED)
        document["closed_at"] = timestamp(max(self.opened, last_seen or self.opened))
        document["tracking"] = document["tracking"] | {"is_presumed_over": True}
        return Report.read(document)

    def reopened(self) -> "Report":
        tracking = self.owner.tracking(self.processes)
        return Report.read(
            self.document | {"closed_at": None, "resolution": None, "tracking": tracking}
        )

    def closed_document(self, resolution: Resolution) -> IncidentDocument:
        document = self.document | {"closed_at": timestamp(), "resolution": resolution}
        document["summary"] = in_its_tense(document, document["summary"])
        document["observed"] = [in_its_tense(document, text) for text in document["observed"]]
        return document


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(timezone.utc)


def age_s(moment: datetime) -> float:
    return max(0.0, (datetime.now(timezone.utc) - moment).total_seconds())


@dataclass
class OpenIncident:
    """An incident that is not closed yet. Times are on the coordinator's clock."""

    report: Report
    opened_at: float
    written_at: float
    seen_at: float
    """When diagnosis last found it."""
    moved_at: float | None = None
    """When a job that hung was first seen to move again."""
    was_aborted: bool = False
    was_found: bool = False
    """By this coordinator, which may also have adopted it."""

    @property
    def id(self) -> str:
        return self.report.id
