"""Answers to `status`, `dump`, `incidents` and `runs`."""

import asyncio
import time

from hangwatch_coordinator.export.status import job_document
from hangwatch_coordinator.incidents.index import Index
from hangwatch_coordinator.model.documents import StatusDocument
from hangwatch_coordinator.model.runs import RunRecordDocument
from hangwatch_coordinator.render.status_text import status_lines
from hangwatch_coordinator.rpc.answers import (
    HeadersAnswer,
    IncidentsAnswer,
    JobsAnswer,
    RenderedStatus,
    RunsAnswer,
)
from hangwatch_coordinator.runs.lookup import RunArchive
from hangwatch_coordinator.storage.folders import is_named
from hangwatch_coordinator.tracking.dumps import take_dumps
from hangwatch_coordinator.tracking.engine import Engine
from hangwatch_coordinator.tracking.fresh_stacks import freshen_stacks
from hangwatch_coordinator.tracking.monitor import JobMonitor
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.names import means_job


class Queries:
    """Answers queries, on the engine's thread. A subject that nothing matches gets no jobs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._index = Index(engine.publisher.store)

    async def status(self, query: pb.Query) -> JobsAnswer:
        await freshen_stacks(self.engine, self.monitors(query.subject), awaits_large_jobs=False)
        now = time.monotonic()
        jobs: list[StatusDocument | RenderedStatus] = []
        for monitor in self.monitors(query.subject):
            with self.engine.contained(monitor):
                diagnosis = monitor.diagnosis or monitor.diagnose(now)
                job = job_document(diagnosis, monitor.incidents.ids, monitor.pace, now)
                if query.rendered:
                    jobs.append(RenderedStatus(state=job["state"], lines=status_lines([job])))
                else:
                    jobs.append(StatusDocument(**job, run_summary=monitor.totals.summary()))
        return {"jobs": jobs, "names": self._names()}

    async def dump(self, query: pb.Query) -> JobsAnswer:
        monitors = [m for m in self.monitors(query.subject) if query.subject or m.reachable_nodes()]
        jobs = await take_dumps(self.engine, monitors, native=query.native)
        return {"jobs": jobs, "names": self._names()}

    async def incidents(self, query: pb.Query) -> IncidentsAnswer | HeadersAnswer:
        publisher = self.engine.publisher
        if query.rendered:
            headers, damaged = await asyncio.to_thread(self._index.read, publisher.unsaved())
            named = [each for each in headers if is_named(each["id"], query.subject)]
            return HeadersAnswer(headers=named, damaged=damaged)
        unsaved = [d for d in publisher.unsaved() if is_named(d["id"], query.subject)]
        stored = await asyncio.to_thread(publisher.store.listing, query.subject)
        by_id = {document["id"]: document for document in (*stored.incidents, *unsaved)}
        return IncidentsAnswer(incidents=list(by_id.values()), damaged=stored.damaged)

    def _names(self) -> list[str]:
        return sorted({monitor.job.name for monitor in self.monitors("")})

    def monitors(self, subject: str) -> list[JobMonitor]:
        """Return the monitors of the jobs that have this name, or else an id that starts so."""
        listed = [monitor for job, monitor in self.engine.monitors.items() if job.nodes]
        named = [each for each in listed if subject and means_job(subject, each.job.name)]
        return named or [each for each in listed if each.job.id.startswith(subject)]


async def answer_runs(archive: RunArchive, query: pb.Query) -> RunsAnswer | RunRecordDocument:
    """Return the record of the run whose id is the subject, or with no subject a list of all."""
    if query.subject:
        return await asyncio.to_thread(archive.record, query.subject)
    runs, damaged = await asyncio.to_thread(archive.listing)
    return RunsAnswer(runs=runs, damaged=damaged)
