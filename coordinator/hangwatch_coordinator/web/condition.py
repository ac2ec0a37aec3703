"""Says how a job is doing: its state, and the warnings that the state alone would hide."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hangwatch_coordinator.explain.run_summary import summary_sentences
from hangwatch_coordinator.explain.wording import agree, listing, size
from hangwatch_coordinator.model.documents import HeaderDocument
from hangwatch_coordinator.model.terms import Kind, Resolution, State
from hangwatch_coordinator.tracking.digest import JobDigest

_LOW_MEMORY_SHARE = 0.1
"""Of the limit. With less than this free, a job is not shown as healthy."""
_TONES = {
    State.DEADLOCKED: "alarm",
    State.STALLED: "alarm",
    State.FAILED: "alarm",
    State.WAITING: "warning",
    State.UNKNOWN: "warning",
    State.SUSPENDED: "warning",
    State.RUNNING: "good",
}
_MOST_REPORTS = 3


class Badge(NamedTuple):
    """A word or two on a job, and the class in the style sheet that colours it."""

    text: str
    tone: str


class Condition(NamedTuple):
    """One job as the pages present it."""

    job: JobDigest
    badges: list[Badge]
    """The first stands for its state."""
    notes: list[str]
    reports: list[HeaderDocument]
    """The incidents that explain it."""

    @property
    def totals(self) -> list[str]:
        """Two sentences: how long the job ran and what it lost; its pause, memory and incidents."""
        return summary_sentences(self.job.run)[:2]

    @property
    def trouble(self) -> str:
        """The job's worst badge, or nothing. Waiting does not count: healthy jobs wait too."""
        badges = [b for b in self.badges if b.text not in (State.RUNNING, State.WAITING)]
        return next((b.text for b in badges if b.tone in ("alarm", "warning")), "")


def condition_of(job: JobDigest, incidents: Sequence[HeaderDocument]) -> Condition:
    """Return a job's badges and notes, given its own incidents with the newest first."""
    reports = [each for each in incidents if each["resolution"] != Resolution.RECOVERED]
    state, notes = Badge(job.state, _TONES.get(job.state, "")), [job.summary]
    warnings = _warnings(job) if job.ended_at is None else {}
    hang = next((each for each in reports if each["kind"] in (Kind.DEADLOCK, Kind.STALL)), None)
    if job.ended_at is not None and hang:
        state, notes = Badge("ended hung", "alarm"), [hang["summary"]]
    elif job.was_stopped:
        state = Badge("cancelled", "")
    elif warnings and state.tone == "good":
        state = state._replace(tone="")
    badges = [state, *(Badge(text, "warning") for text in warnings)]
    notes += warnings.values()
    return Condition(job, badges, list(filter(None, notes)), reports[:_MOST_REPORTS])


def _warnings(job: JobDigest) -> dict[str, str]:
    """Return the text of each warning badge of a running job, with a sentence about it."""
    found = {}
    node, free = job.tightest, job.headroom_bytes or 0
    if job.memory_warning:
        found["low memory"] = job.memory_warning
    elif node and node.memory and free < _LOW_MEMORY_SHARE * node.memory.limit_bytes:
        limit = f"{size(node.memory.limit_bytes)} ({node.memory.scope})"
        tense = "was last seen" if node.silent else "is"
        found["low memory"] = f"Only {size(free)} of {limit} {tense} free on {node.name}."
    for document in job.open_incidents:
        if document["kind"] == Kind.SLOW:
            found["slow"] = document["summary"]
        elif document["kind"] == Kind.TIMEOUT:
            found["near timeout"] = document["summary"]
        elif document["kind"] == Kind.DESYNC:
            found["desync"] = document["summary"]
        elif document["kind"] == Kind.MEMORY:
            found.setdefault("low memory", "")
    if silent := job.silent_nodes:
        agents = agree(len(silent), "agent", "agents")
        found["agent silent"] = f"No word from the {agents} on {listing(silent)}."
    return found


def troubles(conditions: Iterable[Condition]) -> str:
    """Count the jobs in trouble for the tab's title, as in `1 deadlocked, 2 low memory`."""
    counts = Counter(filter(None, (each.trouble for each in conditions)))
    return ", ".join(f"{count} {text}" for text, count in counts.items())
