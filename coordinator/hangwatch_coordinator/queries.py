"""Answers to `status`, `dump` and `incidents`."""

import asyncio
import itertools
import time
from collections import defaultdict

from hangwatch_coordinator.case import Case
from hangwatch_coordinator.engine import Engine
from hangwatch_coordinator.jobs import Stream
from hangwatch_coordinator.report.groups import group_documents
from hangwatch_coordinator.report.lines import Document
from hangwatch_coordinator.report.status import job_document
from hangwatch_coordinator.report.status_text import status_lines
from hangwatch_coordinator.store import is_named
from hangwatch_coordinator.wording import listing
from hangwatch_proto import watch_pb2 as pb

_DUMP_WAIT_S = 6.0
_NATIVE_WAIT_S = 30.0
_REFRESHED_RANKS = 64


class Queries:
    """These run on the engine's thread. A subject that nothing matches gets an empty answer."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._dump_ids = itertools.count(1)

    async def status(self, query: pb.Query) -> Document:
        now, jobs = time.monotonic(), []
        for case in self._cases(query.subject):
            with self.engine.contained(case):
                look = case.look or case.diagnose(now)
                job = job_document(look.job, look.diagnosis, case.incidents.ids, now)
                if query.rendered:
                    job = {"state": job["state"], "lines": status_lines([job])}
                jobs.append(job)
                if look.job.world_size <= _REFRESHED_RANKS:  # Whoever looks once will look again.
                    case.refresh_stacks(now)
        return {"jobs": jobs}

    async def dump(self, query: pb.Query) -> Document:
        cases = [c for c in self._cases(query.subject) if query.subject or c.reachable_parts()]
        asked: dict[Stream, list[str]] = defaultdict(list)
        for case in cases:
            for live in case.reachable_parts():
                asked[live.stream].append(live.key)
        dump_id = next(self._dump_ids)
        for stream, keys in asked.items():
            request = pb.DumpRequest(id=dump_id, parts=keys, native=query.native)
            stream.send(pb.Command(dump=request))
        deadline = time.monotonic() + (_NATIVE_WAIT_S if query.native else _DUMP_WAIT_S)
        while time.monotonic() < deadline and any(
            stream.is_open and stream.answered_dump < dump_id for stream in asked
        ):
            await asyncio.sleep(0.02)
        jobs = []
        for case in cases:
            with self.engine.contained(case):
                jobs.append(_dump(case, dump_id, native=query.native))
        return {"jobs": jobs}

    async def incidents(self, query: pb.Query) -> Document:
        publisher = self.engine.publisher
        unsaved = [d for d in publisher.unsaved() if is_named(d["id"], query.subject)]
        stored = await asyncio.to_thread(publisher.store.listing, query.subject)
        by_id = {document["id"]: document for document in (*stored.incidents, *unsaved)}
        return {"incidents": list(by_id.values()), "damaged": stored.damaged}

    def _cases(self, subject: str) -> list[Case]:
        return [
            case
            for job, case in self.engine.cases.items()
            if job.parts and (job.id.startswith(subject) or job.name == subject)
        ]


def _dump(case: Case, dump_id: int, *, native: bool) -> Document:
    job, diagnosis, _, now = case.diagnose(time.monotonic())
    parts = [live for live in case.job.parts if not live.has_ended]
    notes = []
    if late := sorted({p.part.node for p in parts if p.stream.answered_dump < dump_id}):
        notes.append(f"No answer from the agent on {listing(late)}: its last stacks are shown.")
    closed = sorted({p.part.node for p in parts if not p.stream.allows_native})
    if native and closed:
        notes.append(
            f"No native stacks from {listing(closed)}: they pause a rank, so its agent must be "
            "started with --allow-native."
        )
    finding = diagnosis.finding if diagnosis.state in ("deadlocked", "stalled") else None
    return {
        "id": job.id,
        "name": job.name,
        "attempt": job.attempt,
        "state": diagnosis.state,
        "world_size": job.world_size,
        "groups": group_documents(job, diagnosis.assessments, finding, now, native=native),
        "notes": notes,
    }
