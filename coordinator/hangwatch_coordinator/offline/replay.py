"""Diagnoses a saved incident's evidence again, with today's rules."""

import re
from pathlib import Path

from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.export.incident import incident_document, timestamp
from hangwatch_coordinator.incidents import evidence_file, store
from hangwatch_coordinator.incidents.evidence_file import SavedEvidence
from hangwatch_coordinator.model.documents import IncidentDocument
from hangwatch_coordinator.model.terms import WARNINGS
from hangwatch_coordinator.render.text import incident_lines
from hangwatch_coordinator.storage.folders import new_id
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.formats.values import JUNK

_EVIDENCE = re.compile(rb'\s*\{\s*"format":\s*\d+,\s*"job":\s*\{')
# Every field may have the right type, and yet the whole be nothing that hangwatch would write.
_NONSENSE = (*JUNK, ArithmeticError, AssertionError)


def is_evidence(data: bytes) -> bool:
    """Return whether a file begins like the evidence that is stored with an incident."""
    return bool(_EVIDENCE.match(data))


def replay_evidence(path: Path, data: bytes) -> IncidentDocument:
    """Return the incident that stored evidence shows, without the report that was saved."""
    try:
        evidence = evidence_file.decode(data)
    except ValueError as error:
        raise HangwatchError(f"cannot replay {path}: {error}") from None
    return _diagnose(path, evidence, None)


def replay_folder(folder: Path) -> IncidentDocument:
    """Return an incident as its evidence is diagnosed now, or as saved if that is missing."""
    saved = store.read_document(folder) if (folder / store.DOCUMENT).exists() else None
    if saved is None or (folder / store.EVIDENCE).exists():
        return _diagnose(folder / store.EVIDENCE, store.read_evidence(folder), saved)
    return _as_saved(folder, saved, f"{store.EVIDENCE} is not beside it")


def _diagnose(
    path: Path, evidence: SavedEvidence, saved: IncidentDocument | None
) -> IncidentDocument:
    try:
        diagnosis = diagnose(*evidence)
        finding = max(
            diagnosis.findings,
            key=lambda each: (
                each.kind in WARNINGS and saved is not None and each.kind == saved["kind"],
                each.is_due,
            ),
            default=None,
        )
        if finding is None and saved:
            return _as_saved(path.parent, saved, "this version finds no fault in its evidence")
        if finding is None:
            raise HangwatchError(
                f"{path}: this evidence shows no hang, death, memory growth or slow rank"
            )
        document = incident_document(
            diagnosis,
            finding,
            incident_id=saved["id"] if saved else new_id(),
            opened_at=saved["opened_at"] if saved else timestamp(),
        )
        if saved:
            document["closed_at"], document["resolution"] = saved["closed_at"], saved["resolution"]
        if saved and (saved["kind"], saved["cause"]) != (finding.kind, finding.cause):
            document["observed"].append(f"It was saved as {saved['kind']}/{saved['cause']}.")
        incident_lines(document, full=True)
    except _NONSENSE:
        raise HangwatchError(f"cannot replay {path}: the incident contradicts itself") from None
    return document


def _as_saved(folder: Path, saved: IncidentDocument, why: str) -> IncidentDocument:
    try:
        saved["observed"].append(f"This is the report as it was saved: {why}.")
        incident_lines(saved, full=True)
    except _NONSENSE:
        path = folder / store.DOCUMENT
        raise HangwatchError(f"{path} is damaged: a field is missing or wrong") from None
    return saved
