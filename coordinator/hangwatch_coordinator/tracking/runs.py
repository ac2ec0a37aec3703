"""Puts jobs together into runs, and has each run saved while it goes on."""

import math
import time
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from weakref import WeakValueDictionary

from hangwatch_coordinator.export.incident import timestamp
from hangwatch_coordinator.export.run import narrowed, run_record
from hangwatch_coordinator.incidents.adoption import this_coordinator
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.runs import (
    Outcome,
    RunDocument,
    RunRecordDocument,
    RunTotalsDocument,
    RunTrackingDocument,
)
from hangwatch_coordinator.storage.folders import new_id
from hangwatch_coordinator.tracking.attempt import Attempt
from hangwatch_coordinator.tracking.monitor import JobMonitor

_SAVE_S, _SAVE_SHARE, _LONGEST_SAVE_S = 2.0, 0.05, 60.0
"""A run is saved after this share of its age, within these bounds. A kill loses no more of it."""
_SAVES_PER_S = 10
"""With very many runs, each is saved so rarely that all together stay within this rate."""
_LATE_SAVE_S = 300.0
"""A save may be this late, or two hosts' clocks this far apart, before a run counts as lost."""
_GATHERING_S = 10.0
"""A job joins a run once all its nodes are heard or after this long, since any may identify it."""
_LONGEST_RUN_S = 1e9
"""A job that seems older than this has an agent that did not say when it started."""
_MOST_ATTEMPTS = 1000
_MOST_RESTING_RUNS = 200
"""Of the runs that have no job now, so many are kept in case another attempt follows."""

SaveRun = Callable[[str, RunRecordDocument | None], None]
"""Takes a run's id and its record, or None if the run is to be deleted. It must not block."""


class LiveRun:
    """One run that is going on, or that another attempt may yet continue."""

    def __init__(self, run_id: str, name: str, launch: str) -> None:
        self.id, self.name, self.launch = run_id, name, launch
        self.attempts: list[Attempt] = []
        """The oldest first."""
        self.epoch_s: float | None = None
        """What turns a time of the engine into one since the epoch. It is taken once, so that a
        wall clock that jumps changes no duration. None until a stored run is continued.
        """
        self.saved_at, self.expires_s = NEVER, 0.0
        self.saved: RunTotalsDocument | None = None
        """Its totals as they were last saved, which is at once when an attempt ends."""

    @classmethod
    def of(cls, stored: RunRecordDocument) -> "LiveRun":
        run = cls(stored["id"], stored["name"], stored["tracking"]["launch"])
        began_s = datetime.fromisoformat(stored["started_at"]).timestamp()
        run.attempts = [Attempt(began_s + each["start_s"], each) for each in stored["history"]]
        return run

    @property
    def ended_s(self) -> float:
        """Until when it is known to have run, in seconds since the epoch."""
        return self.attempts[-1].began_s + self.attempts[-1].document()["duration_s"]

    @property
    def can_go_on(self) -> bool:
        """Whether a new job of its launch would be its next attempt, and not a run of its own."""
        last = self.attempts[-1]
        is_full = len(self.attempts) >= _MOST_ATTEMPTS
        return not (last.still_runs or last.outcome == Outcome.FINISHED or is_full)

    def told(self, monitor: JobMonitor) -> RunTotalsDocument | None:
        """Return its totals for a node of this job whose ranks have ended.

        That node does not wait for the others, so it is told of a fault that the job is ending in.
        """
        diagnosis, is_running = monitor.diagnosis, self.attempts[-1].outcome == Outcome.RUNNING
        if self.saved and is_running and diagnosis and diagnosis.fault and diagnosis.fault.is_due:
            return self.saved | {"outcome": diagnosis.outcome.value}
        return self.saved

    def unwatched_attempt_of(self, uid: str) -> Attempt | None:
        unwatched = (each for each in self.attempts if each.monitor is None)
        return next((each for each in unwatched if uid in each.document()["processes"]), None)

    def record(self) -> RunRecordDocument:
        began_s, owner = self.attempts[0].began_s, this_coordinator()
        tracking = RunTrackingDocument(
            launch=self.launch, host=owner.host, pid=owner.pid, expires_s=self.expires_s
        )
        history = [a.document() | {"start_s": round(a.began_s - began_s, 1)} for a in self.attempts]
        return run_record(self.id, self.name, timestamp(_moment(began_s)), tracking, history)


class Runs:
    """All runs of one coordinator. Call it from the engine's thread only."""

    def __init__(
        self, save: SaveRun = lambda *_: None, stored: Iterable[RunRecordDocument] = ()
    ) -> None:
        """Set up the runs. `stored` are those that an earlier coordinator has left."""
        self._save_run = save
        self._placed: dict[JobMonitor, tuple[LiveRun, Attempt]] = {}
        self._resting = {run.id: run for run in map(LiveRun.of, stored)}
        """The runs that have no job now, by id, with the one that has rested longest first."""
        self._latest: WeakValueDictionary[tuple[str, str], LiveRun] = WeakValueDictionary()
        """By launch and name."""
        self._by_process: WeakValueDictionary[str, LiveRun] = WeakValueDictionary()
        """By the uids of some ranks of each attempt that has no monitor."""
        for run in self._resting.values():
            self._latest[run.launch, run.name] = run
            for attempt in run.attempts:
                self._by_process.update(dict.fromkeys(attempt.document()["processes"], run))

    def adopt(self, monitor: JobMonitor) -> None:
        """Continue the attempt that these same processes were, if there is one."""
        if monitor in self._placed or not self._by_process:
            return
        uid = next((uid for uid in monitor.job.uids.values() if uid in self._by_process), "")
        if (run := self._by_process.pop(uid, None)) and (attempt := run.unwatched_attempt_of(uid)):
            attempt.resume(monitor)
            run.epoch_s = attempt.began_s - monitor.job.started_at
            self._place(monitor, run, attempt)

    def follow(self, monitor: JobMonitor, now: float) -> None:
        """Take in a job's newest diagnosis, and save its run if that is due."""
        job, diagnosis = monitor.job, monitor.diagnosis
        if diagnosis is None or (monitor not in self._placed and _is_gathering(diagnosis)):
            return
        if abs(now - job.started_at) > _LONGEST_RUN_S:
            return
        run, attempt = self._placed.get(monitor) or self._add(monitor, now)
        has_news = attempt.follow() or run.saved is None
        is_due = now - run.saved_at >= self._interval_s(now - job.started_at)
        if has_news or (is_due and attempt.outcome == Outcome.RUNNING):
            self._save(run, now)

    def forget(self, monitor: JobMonitor, now: float) -> None:
        """Save the last of a job that is watched no longer."""
        if monitor not in self._placed:
            return
        run, attempt = self._placed.pop(monitor)
        if not monitor.job.nodes:  # Its agent took it back: a lone process was one of many ranks.
            run.attempts.remove(attempt)
            if not run.attempts:
                self._save_run(run.id, None)
                return
        attempt.follow(is_last_look=True)
        self._save(run, now)
        self._by_process.update(dict.fromkeys(attempt.document()["processes"], run))
        attempt.monitor = None
        if not any(each.monitor for each in run.attempts) and run.can_go_on:
            self._resting[run.id] = run
            if len(self._resting) > _MOST_RESTING_RUNS:
                del self._resting[next(iter(self._resting))]

    def hand_over(self, monitor: JobMonitor, now: float) -> None:
        """Save the run of a job that goes on as the coordinator stops, for the next to continue."""
        if not monitor.job.nodes:
            self.forget(monitor, now)
        elif (placed := self._placed.get(monitor)) and placed[1].outcome == Outcome.RUNNING:
            self._save(placed[0], now)

    def record_of(self, subject: str) -> RunRecordDocument | None:
        """Return the present record of a watched run, by its id or that of one of its jobs."""
        found = (run for m, (run, _) in self._placed.items() if subject in (run.id, m.job.id))
        return next((run.record() for run in found), None)

    def as_last_saved(self) -> dict[str, RunDocument]:
        """Return the run of each watched job by the job's id. This adds up no timeline."""
        return {m.job.id: run.saved for m, (run, _) in self._placed.items() if run.saved}

    def last_seen(self, job_id: str) -> datetime | None:
        """Return until when an earlier coordinator is known to have watched a job."""
        for run in self._resting.values():
            for attempt in run.attempts:
                if (document := attempt.document())["job"] == job_id:
                    return _moment(attempt.began_s + document["duration_s"])
        return None

    def _add(self, monitor: JobMonitor, now: float) -> tuple[LiveRun, Attempt]:
        """Make a job the next attempt of its launch's run, or else the first of a new run."""
        job, epoch_s = monitor.job, time.time() - now
        found = (self._latest.get((launcher, job.name)) for launcher in job.launch.launchers)
        alike = (run for run in found if run and run.attempts)
        run = max(alike, key=lambda each: each.attempts[-1].began_s, default=None)
        if run is None or not run.can_go_on:
            run = LiveRun(new_id(epoch_s + job.started_at), job.name, job.launch.id)
            run.epoch_s = epoch_s
        elif run.epoch_s is None:
            run.epoch_s = max(epoch_s, run.ended_s - job.started_at)
        attempt = Attempt(run.epoch_s + job.started_at)
        attempt.monitor = monitor
        run.attempts = sorted([*run.attempts, attempt], key=lambda each: each.began_s)
        return self._place(monitor, run, attempt)

    def _place(
        self, monitor: JobMonitor, run: LiveRun, attempt: Attempt
    ) -> tuple[LiveRun, Attempt]:
        self._resting.pop(run.id, None)
        self._placed[monitor] = run, attempt
        run.launch, monitor.totals.run_totals = monitor.job.launch.id, lambda: run.told(monitor)
        self._latest[run.launch, run.name] = run
        return run, attempt

    def _interval_s(self, age_s: float) -> float:
        by_age_s = min(_LONGEST_SAVE_S, max(_SAVE_S, _SAVE_SHARE * age_s))
        return max(by_age_s, len(self._placed) / _SAVES_PER_S)

    def _save(self, run: LiveRun, now: float) -> None:
        run.saved_at = now
        run.expires_s = round(time.time() + self._interval_s(math.inf) + _LATE_SAVE_S)
        self._save_run(run.id, record := run.record())
        run.saved = narrowed(record, RunTotalsDocument)


def _is_gathering(diagnosis: Diagnosis) -> bool:
    """Return whether a young job has nodes that are yet to be heard."""
    job = diagnosis.job
    is_young = diagnosis.now - job.known_since < _GATHERING_S
    return is_young and len(job.ranks) < job.world_size and not any(r.exit for r in job.ranks)


def _moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, timezone.utc)
