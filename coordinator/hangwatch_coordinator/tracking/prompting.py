"""Asks all agents of a large job for a heartbeat or for records, when it seems to have stopped.

With thousands of agents, each reports only every 15 s or more. But some report at every moment, and
those show when the job has stood still for long enough to ask the rest.

A record is Flight Recorder's list of a rank's collectives. The largest jobs are asked for their
records straight away, which saves one round of heartbeats, if `diagnosis/hangs/wanted_records.py`
wants those of the nodes that were just heard.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from hangwatch_coordinator.diagnosis.hangs.hang import are_records_wanted
from hangwatch_coordinator.diagnosis.hangs.wanted_records import unusual_pause_s
from hangwatch_coordinator.diagnosis.ranks.assess import assess_ranks, assess_without_records
from hangwatch_coordinator.diagnosis.ranks.limits import COUNTED_STILL_S, STILL_S
from hangwatch_coordinator.model.assessment import Assessment, RecordProof
from hangwatch_coordinator.model.evidence import NEVER, Job, Rank
from hangwatch_coordinator.model.findings import Diagnosis, Hang
from hangwatch_coordinator.model.terms import Activity
from hangwatch_coordinator.tracking.registry import LiveJob, LiveNode
from hangwatch_proto import pacing
from hangwatch_proto import watch_pb2 as pb

_SAMPLED_NODES = 8
"""So many nodes, heard since the last tick, stand for the whole job."""
_MARGIN_S = 0.5
"""Other nodes may have stopped this much later than the sampled ones."""
_SOON_S = 3.0
"""Reviews of a large job are held back if its agents will be asked within this time."""
_FIRST_ANSWER_TICKS, _NEXT_ANSWER_TICKS = 16, 6
"""The first answer, and each further one, is awaited for this many ticks.

Ticks do not pass while the coordinator is busy, as seconds would.
"""


class HeartbeatAndRecordPrompter:
    """Asks one job's agents for heartbeats or records, and holds back reviews until they answer."""

    def __init__(self, job: LiveJob) -> None:
        self._job, self._is_large = job, job.identity[1] > pacing.PROMPTED_WORLD_SIZE
        self._sample: deque[LiveNode] = deque(maxlen=_SAMPLED_NODES)
        self._outside_calls: set[LiveNode] = set()
        """Nodes with a rank that has stopped calling, and is not known to wait in a call."""
        self._owing: dict[LiveNode, frozenset[int]] = {}
        """The nodes whose answer is awaited, each with the ranks whose records it was asked for."""
        self._ticks_left = 0
        self._prompted_at = self._called_at = self._about_to_ask_until = NEVER

    def holds_reviews(self, now: float) -> bool:
        """Return whether answers are awaited or soon asked for. A review would delay them."""
        return self._ticks_left > 0 or now < self._about_to_ask_until

    def hear(self, live: LiveNode) -> None:
        """Note a node's heartbeat, which may be an answer that is awaited."""
        self._sample.append(live)
        if self._is_large:
            self._note_counts(live)
        owed = self._owing.get(live)
        if owed is not None and all(
            rank.record or rank.record_error for rank in live.ranks if rank.rank in owed
        ):
            del self._owing[live]
            self._ticks_left = _NEXT_ANSWER_TICKS if self._owing else 1

    def expect_records(self, ranks: Iterable[int]) -> None:
        """Await the records of these ranks, for which their agents have just been asked."""
        wanted = frozenset(ranks)
        owed = ((live, wanted.intersection(live.node.ranks)) for live in self._job.nodes)
        self._expect({live: some for live, some in owed if some})

    def tick(self, last: Diagnosis, interval_s: float, now: float) -> bool:
        """Ask all agents if the nodes just heard stand still. Return whether the answers are in."""
        sample = set(self._sample)
        self._sample.clear()
        if self._ticks_left:
            self._ticks_left -= 1
            if not self._ticks_left:
                self._owing = {}
            return not self._ticks_left
        if sample and now - self._prompted_at >= interval_s / 2:
            self._prompt_if_decisive(sample, last, now)
        return False

    def _note_counts(self, live: LiveNode) -> None:
        """Note when a node's ranks last made a call, and whether any has stopped outside one."""
        self._outside_calls.discard(live)
        for rank in live.ranks:
            counts = rank.call_counts
            if counts and (
                counts.unfinished or counts.read_at - counts.changed_at < COUNTED_STILL_S
            ):
                self._called_at = max(self._called_at, counts.changed_at)
            else:
                self._outside_calls.add(live)

    def _prompt_if_decisive(self, sample: set[LiveNode], last: Diagnosis, now: float) -> None:
        """Ask all agents if the sampled nodes have stood still for long enough for a verdict."""
        fault = last.fault if isinstance(last.fault, Hang) else None
        if fault and fault.is_due:
            return
        ranks = [rank for live in sample for rank in live.ranks]
        job = Job("", "", last.job.world_size, ranks, resumed_at=last.job.resumed_at)
        views = assess_without_records(job, last.step_key, last.thresholds)
        assessments = assess_ranks(views, RecordProof())
        spans = list(map(_still_span, assessments))
        since, until = max(span[0] for span in spans), min(span[1] for span in spans)
        if until <= since:
            return
        first_at = since + _first_prompt_after_s(ranks, last) + _MARGIN_S
        due_at = fault.since + last.thresholds[fault.threshold] + _MARGIN_S if fault else NEVER
        if self._prompted_at < first_at <= until:
            is_typical = self._have_all_stopped_in_calls(since)
            for_records = is_typical and are_records_wanted(job, assessments, last.thresholds)
            self._prompt(sample, now, for_records=for_records)
        elif self._prompted_at < due_at <= until:
            self._prompt(sample, now, for_records=False)
        elif self._is_large and until < first_at < until + _SOON_S:
            self._about_to_ask_until = now + first_at - until + _MARGIN_S

    def _have_all_stopped_in_calls(self, since: float) -> bool:
        """Return whether all ranks of a large job have been in unfinished calls from about `since`.

        The sampled nodes then stand for the rest. Agents of a large job report at once if a rank
        stops outside a call, so their silence shows that none has.
        """
        return self._is_large and not self._outside_calls and self._called_at < since + _MARGIN_S

    def _prompt(self, heard: set[LiveNode], now: float, *, for_records: bool) -> None:
        """Ask all agents for their records, or else ask those not just heard for a heartbeat."""
        self._prompted_at, self._about_to_ask_until = now, NEVER
        nodes = [live for live in self._job.nodes if live.stream.is_open and not live.node.silent]
        if for_records:
            self._expect({live: frozenset(live.node.ranks) for live in nodes})
        else:
            self._expect({live: frozenset() for live in nodes if live not in heard})
        for live, ranks in self._owing.items():
            live.stream.send(
                pb.Command(records=[pb.RecordRequest(part=live.key, ranks=ranks)])
                if ranks
                else pb.Command(heartbeat_interval_s=live.stream.interval_s)
            )

    def _expect(self, owing: dict[LiveNode, frozenset[int]]) -> None:
        self._owing, self._ticks_left = owing, _FIRST_ANSWER_TICKS if owing else 0


def _still_span(each: Assessment) -> tuple[float, float]:
    """Return the start and end of the time in which a rank stood still.

    They are equal if it works or idles, unless its counts of calls show a wait.
    """
    if each.activity in (Activity.WORKING, Activity.IDLE):
        return each.unproven_wait or (each.until, each.until)
    return each.since, each.until


def _first_prompt_after_s(ranks: Sequence[Rank], last: Diagnosis) -> float:
    """Return how long the ranks must stand still before all agents are asked.

    Records may be asked for well before stacks alone can confirm a deadlock.
    """
    if not all(rank.call_counts for rank in ranks):
        return last.thresholds.confirm_after_s
    return max(STILL_S, unusual_pause_s(ranks))
