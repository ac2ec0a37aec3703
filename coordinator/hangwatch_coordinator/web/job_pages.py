"""Serves `/jobs/ID`, and below it the job's stacks and each of its ranks."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus

from hangwatch_coordinator.explain.phrases import exception_lines
from hangwatch_coordinator.explain.readings import has_current_gpu
from hangwatch_coordinator.explain.wording import signal_name
from hangwatch_coordinator.export.groups import group_documents
from hangwatch_coordinator.export.history import history_document
from hangwatch_coordinator.export.status import rank_documents
from hangwatch_coordinator.export.steps import step_name
from hangwatch_coordinator.incidents.index import Filter, Index
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.documents import RankDocument
from hangwatch_coordinator.model.evidence import Exit, Node
from hangwatch_coordinator.model.findings import Diagnosis, Finding
from hangwatch_coordinator.model.runs import RunRecordDocument
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.timing import GpuUse
from hangwatch_coordinator.render.html import stack_view
from hangwatch_coordinator.render.html_live_map import SCALES, live_map
from hangwatch_coordinator.render.html_plots import Plot, Subject, plots
from hangwatch_coordinator.tracking.digest import JobDigest, JobView
from hangwatch_coordinator.web.condition import condition_of
from hangwatch_coordinator.web.incident_pages import Page
from hangwatch_coordinator.web.request import Refusal, Request, Response
from hangwatch_coordinator.web.run_pages import RunView

_LISTED_RANKS = 32
_SUBJECTS = (Subject.PROGRESS, Subject.MEMORY, Subject.GPU)


class RankRow(RankDocument):
    """A rank as `status --json` has it, with how it ended and the mean readings of its GPU."""

    ending: str
    own_bytes: int | None
    """The figure that its plot shows too."""
    gpu_use: GpuUse | None


def job_page(
    request: Request, index: Index, job_id: str, run: RunRecordDocument | None
) -> Response:
    overview, run_view = request.overview, RunView.of(run) if run else None
    everything = index.read(overview.engine.unsaved)
    own = [header for header in everything.headers if header["job"] == job_id]
    page = Page.of(everything._replace(headers=own, damaged=[]), request)
    job, view = overview.find(job_id), overview.engine.views.get(job_id)
    attempt = (
        next((each for each in run["history"] if each["job"] == job_id), None) if run else None
    )
    if job is None and (own or attempt):
        latest = own[0] if own else None
        values = {"view": run_view, "attempt": attempt, "latest": latest, "job_id": job_id}
        return request.page("past_job.html", refreshes=True, page=page, **values)
    if job is None:
        raise Refusal("There is no such job, or it ended too long ago.")
    scale = request.query.get("by", "activity")
    if scale not in SCALES:
        raise Refusal(f"`by` must be one of {', '.join(SCALES)}.", HTTPStatus.BAD_REQUEST)
    ranks = sorted(view.diagnosis.assessments, key=lambda each: each.rank.rank) if view else []
    times = view.diagnosis.job.timing.times if view else ()
    waiting = {time.rank: time.use.waiting for time in times if time.use}
    blamed = _blamed(view) if view else set()
    fault = view and (view.diagnosis.fault or view.diagnosis.growth)
    nodes = view.diagnosis.job.nodes if view else ()
    of_culprits = (node for node in nodes if not blamed.isdisjoint(node.ranks))
    node = (fault and fault.node) or next(of_culprits, job.tightest)
    return request.page(
        "job.html",
        condition=condition_of(job, own),
        map=live_map(ranks, waiting, blamed, scale, view.diagnosis.now) if view and ranks else None,
        ranks=_rank_rows(view, _listed_ranks(ranks, waiting, blamed)) if view else [],
        rank_count=len(ranks),
        missing=view.diagnosis.job.missing_ranks() if view else [],
        blamed=blamed,
        plots=_plots(request, job, node, blamed, blamed),
        step_name=view and step_name(view.diagnosis.step_key),
        page=page,
        view=run_view,
    )


def stacks_page(request: Request, index: Index, view: JobView) -> Response:
    job, diagnosis = JobDigest.of(view), view.diagnosis
    own = index.read(request.overview.engine.unsaved).where(Filter(job=job.id)).headers
    return request.page(
        "stacks.html",
        refreshes=False,
        condition=condition_of(job, own),
        stacks=stack_view(group_documents(diagnosis, _verdict(diagnosis))),
        world_size=diagnosis.job.world_size,
    )


def rank_page(request: Request, index: Index, view: JobView, number: int) -> Response:
    job, diagnosis = JobDigest.of(view), view.diagnosis
    node = next((node for node in diagnosis.job.nodes if number in node.ranks), None)
    rank = next((each for each in diagnosis.assessments if each.rank.rank == number), None)
    if node is None or rank is None:
        raise Refusal(f"No agent reports rank {number} of this job.")
    own = index.read(request.overview.engine.unsaved).where(Filter(job=job.id)).headers
    neighbours = [each for each in diagnosis.assessments if each.rank.node == rank.rank.node]
    neighbours.sort(key=lambda each: abs(each.rank.rank - number))
    documents = _rank_rows(view, neighbours[:_LISTED_RANKS])
    blamed = _blamed(view)
    alone = replace(diagnosis, assessments=[rank])
    return request.page(
        "rank.html",
        refreshes=False,
        condition=condition_of(job, own),
        rank=documents[0],
        exceptions=exception_lines([rank]),
        stacks=stack_view(group_documents(alone, _verdict(diagnosis))[:1]),
        neighbours=documents,
        blamed=blamed,
        plots=_plots(request, job, node, {number}, blamed),
    )


def find_rank(request: Request, job_id: str) -> Response:
    """Redirect to the rank of the given number, or to the first on the node of that name."""
    wanted, view = request.query.get("find", ""), request.overview.engine.views.get(job_id)
    ranks = view.diagnosis.job.ranks if view else ()
    numbers = [r.rank for r in ranks if str(r.rank) == wanted]
    numbers = numbers or [r.rank for r in ranks if r.node == wanted]
    if not numbers:
        raise Refusal(f"This job has no rank or node {wanted!r}.")
    return Response(HTTPStatus.SEE_OTHER, b"", headers=(("Location", f"ranks/{min(numbers)}"),))


def _rank_rows(view: JobView, chosen: Sequence[Assessment]) -> list[RankRow]:
    gpu_uses = {time.rank: time.gpu for time in view.diagnosis.job.timing.times}
    now = view.diagnosis.now
    documents = rank_documents(view.diagnosis, chosen, now)
    return [
        {
            **document,
            "ending": _ending(each.rank.exit),
            "own_bytes": None if each.rank.exit else each.rank.process.own_bytes,
            "gpu_use": gpu_uses.get(each.rank.rank) if has_current_gpu(each, now) else None,
        }
        for each, document in zip(chosen, documents, strict=True)
    ]


def _ending(end: Exit | None) -> str:
    if end is None or end.code is None:
        return ""
    if end.is_oom:
        return "killed for memory"
    return f"killed by {signal_name(-end.code)}" if end.code < 0 else f"exit code {end.code}"


def _verdict(diagnosis: Diagnosis) -> Finding | None:
    """Return the job's fault once it is due, and None while the job merely waits."""
    is_final = diagnosis.state in (State.DEADLOCKED, State.STALLED, State.FAILED)
    return diagnosis.fault if is_final else None


def _blamed(view: JobView) -> set[int]:
    """Return the culprits of the job's fault, or else those of its open incidents."""
    verdict = _verdict(view.diagnosis)
    reported = {each["rank"] for document in view.open_incidents for each in document["culprits"]}
    return set(verdict.blamed) if verdict else reported


def _listed_ranks(
    ranks: Sequence[Assessment], waiting: Mapping[int, float], blamed: set[int]
) -> Sequence[Assessment]:
    """Choose the ranks to list, which in a small job are all.

    In a large job they are the culprits, those with the rarest activities, and those that wait
    least.
    """
    if len(ranks) <= _LISTED_RANKS:
        return ranks
    counts = Counter(each.activity for each in ranks)

    def order(each: Assessment) -> tuple[bool, int, float]:
        return each.rank.rank not in blamed, counts[each.activity], waiting.get(each.rank.rank, 1)

    return heapq.nsmallest(_LISTED_RANKS // 2, ranks, key=order)


def _plots(
    request: Request, job: JobDigest, node: Node | None, first_ranks: set[int], blamed: set[int]
) -> list[Plot]:
    if node is None or not node.history:
        return []
    is_over = job.ended_at is not None
    until = node.history[-1].at if is_over else max(request.overview.engine.now, node.heard_at)
    history = history_document(node, node.history, first_ranks, until)
    return plots([history], _SUBJECTS, blamed, job.paused_s, "end" if is_over else "now")
