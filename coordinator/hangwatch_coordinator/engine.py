"""The coordinator without its transport: heartbeats in, commands and incidents out.

It has no clock and no thread of its own. Call it from one thread only.
"""

import logging
import os
import socket
import time
from collections.abc import Callable

from hangwatch_coordinator.adoption import Orphans, age_s
from hangwatch_coordinator.case import Case
from hangwatch_coordinator.evidence import NEVER
from hangwatch_coordinator.incidents import closed
from hangwatch_coordinator.intake import Intake, SharedStacks
from hangwatch_coordinator.jobs import LiveJob, Registry, Stream
from hangwatch_coordinator.publisher import Publisher
from hangwatch_coordinator.settings import Policy
from hangwatch_proto import watch_pb2 as pb

log = logging.getLogger(__name__)

TICK_S = 0.25
_HEARTBEATS_PER_S = 600
"""In all. With more agents than this, each is asked to report less often."""
_DIAGNOSIS_SHARE = 0.2
_IDLE_REVIEW_S = 1.0
_FROZEN_S = 4.0
_ORPHANS_KEPT_S = 600.0


class Engine:
    def __init__(self, policy: Policy, publisher: Publisher, orphans: Orphans, now: float) -> None:
        self.cases: dict[LiveJob, Case] = {}
        self.streams: set[Stream] = set()
        self.publisher = publisher
        self._policy, self._orphans = policy, orphans
        self._registry, self._stacks = Registry(), SharedStacks()
        self._owner = {"host": socket.gethostname(), "pid": os.getpid()}
        self._unacknowledged: dict[Stream, tuple[int, float]] = {}
        self._heard: set[LiveJob] = set()
        self._started_at = self._ticked_at = now
        self._deaf_until = NEVER
        self._last_error = ""

    @property
    def interval_s(self) -> float:
        return float(1 + len(self.streams) // _HEARTBEATS_PER_S)

    def connect(self, send: Callable[[pb.Command], None]) -> Stream:
        stream = Stream(Intake(self._stacks), send, interval_s=self.interval_s)
        self.streams.add(stream)
        send(pb.Command(heartbeat_interval_s=stream.interval_s))
        return stream

    def disconnect(self, stream: Stream) -> None:
        stream.is_open = False
        self.streams.discard(stream)
        self._unacknowledged.pop(stream, None)

    def receive(self, stream: Stream, heartbeat: pb.Heartbeat, now: float) -> None:
        """Raises Refused."""
        self._registry.take(stream, heartbeat, now)
        stream.allows_native, stream.allows_kill = heartbeat.allows_native, heartbeat.allows_kill
        stream.answered_dump = max(stream.answered_dump, heartbeat.answers_dump)
        for live in stream.parts.values():
            case = self.cases.get(live.job)
            if case is None:
                case = Case(live.job, self._policy, self.publisher, self._owner)
                self.cases[live.job] = case
            live.history.add(live.part, live.ranks, case.look and case.look.diagnosis.step_key)
            live.part.history = live.history.of(live.part)
            self._heard.add(live.job)
            if live.has_ended:
                self._unacknowledged.setdefault(stream, (heartbeat.sequence, now))
        if stream.interval_s != self.interval_s:
            stream.interval_s = self.interval_s
            stream.send(pb.Command(heartbeat_interval_s=stream.interval_s))

    def tick(self, now: float) -> None:
        # After we ourselves were frozen, every agent looks silent until it has been heard again.
        if now - self._ticked_at > _FROZEN_S + self.interval_s:
            self._deaf_until = now + 2 + self.interval_s
        started = time.monotonic()
        if now >= self._deaf_until:
            for case in list(self.cases.values()):
                is_stale = case.look is None or now - case.look.now >= _IDLE_REVIEW_S
                if now >= case.due_at and (case.job in self._heard or is_stale):
                    self._review(case, now)
            self._acknowledge()
        if self._orphans and now - self._started_at > _ORPHANS_KEPT_S:
            for document in self._orphans.give_up():
                self.publisher.publish("closed", closed(document, "ended"))
        self._ticked_at = now + time.monotonic() - started

    def _review(self, case: Case, now: float) -> None:
        self._heard.discard(case.job)
        if case.has_expired(now):
            case.incidents.close_all("ended")
            self._registry.forget(case.job)
            del self.cases[case.job]
            return
        started = time.thread_time()
        try:
            for document in (
                self._orphans.claim(set(case.job.uids.values())) if self._orphans else ()
            ):
                case.job.id = document["job"]
                case.incidents.adopt(document, age_s(document["opened_at"]), now)
            case.review(now)
        except Exception as error:  # One job's odd evidence must not blind us to the others.
            if repr(error) != self._last_error:
                self._last_error = repr(error)
                log.exception("could not diagnose job %s; carrying on", case.job.id)
        case.due_at = now + min(3.0, (time.thread_time() - started) / _DIAGNOSIS_SHARE)

    def _acknowledge(self) -> None:
        """An agent keeps a death, and stays, until it has been judged and published."""
        for stream, (sequence, heard_at) in list(self._unacknowledged.items()):
            ended = [self.cases.get(live.job) for live in stream.parts.values() if live.has_ended]
            if self.publisher.is_idle and all(c is None or c.is_settled(heard_at) for c in ended):
                del self._unacknowledged[stream]
                stream.send(pb.Command(acknowledged=sequence))
