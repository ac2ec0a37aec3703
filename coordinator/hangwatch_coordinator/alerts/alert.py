"""Words an alert, as a title and a body for people and as JSON for programs."""

import re
from dataclasses import dataclass
from typing import Literal

from hangwatch_coordinator.explain.attribution import answer_of
from hangwatch_coordinator.explain.wording import clipped, counted, job_title
from hangwatch_coordinator.model.documents import AlertDocument, IncidentDocument
from hangwatch_coordinator.model.terms import WARNINGS
from hangwatch_coordinator.render.lines import printable
from hangwatch_coordinator.render.text import ending

_BULKY = ("groups", "nodes", "history", "tracking")
_MOST_CULPRITS = 64
_MOST_NODES = 256
_PROSE_CHARS = 500
_MARKUP = re.compile(r"[@<>\[\]*~|\\]|(?<=:)/|(?<![^\W_])_|_(?![^\W_])")
_FULL_WIDTH = 0xFEE0
"""From an ASCII character to its wide twin, which looks alike and means nothing to a service."""


@dataclass(frozen=True)
class Alert:
    """The news that an incident has opened or closed."""

    event: Literal["opened", "closed"]
    incident: IncidentDocument
    folder: str | None
    report_url: str | None
    suppressed: int = 0
    """Earlier incidents of this job that came and went without an alert."""
    was_announced: bool = True
    """False for a closing whose opening was held back, and so never went out."""

    def whole(self) -> AlertDocument:
        """Return the alert with all of its incident, as a command gets it."""
        return {
            **self.incident,
            "event": self.event,
            "text": f"{self.title}\n{self.body}",
            "folder": self.folder,
            "report_url": self.report_url,
            "suppressed": self.suppressed,
        }

    def brief(self) -> dict[str, object]:
        """Return the alert without stacks and source, in a few kilobytes, as a webhook gets it."""
        kept = {name: value for name, value in self.whole().items() if name not in _BULKY}
        return kept | {
            "culprits": self.incident["culprits"][:_MOST_CULPRITS],
            "suspect_nodes": self.suspect_nodes,
        }

    def variables(self) -> dict[str, str]:
        """Return what a command gets in its environment, so that it needs no JSON parser."""
        return {
            "HANGWATCH_EVENT": self.event,
            "HANGWATCH_INCIDENT": self.incident["id"],
            "HANGWATCH_FAULT_OF": self.incident["fault_of"],
            "HANGWATCH_RETRY": self.incident["retry"],
            "HANGWATCH_SUSPECT_NODES": printable(",".join(self.suspect_nodes)),
        }

    @property
    def suspect_nodes(self) -> list[str]:
        return self.incident["suspect_nodes"][:_MOST_NODES]

    @property
    def is_warning(self) -> bool:
        return self.incident["kind"] in WARNINGS

    @property
    def title(self) -> str:
        incident = self.incident
        job = job_title(
            _without_markup(incident["job_name"]),
            incident["world_size"],
            len(incident["nodes"]),
            incident["attempt"],
        )
        if self.event == "opened":
            return f"{incident['kind'].upper()}: {job}"
        return f"Closed ({incident['resolution']}): {incident['kind']} in {job}"

    @property
    def body(self) -> str:
        incident = self.incident
        lines = [_without_markup(incident["summary"]), _without_markup(answer_of(incident))]
        if self.event == "opened":
            for label, texts in (("Likely", incident["likely"]), ("Next", incident["next"])):
                lines += [f"{label}: {_without_markup(t)}" for t in texts[:1]]
        else:
            lines.append(f"Closed: {ending(incident)}.")
        if self.suppressed:
            lines.append(f"No alert was sent for {counted(self.suppressed, 'earlier incident')}.")
        if self.folder or self.report_url:
            lines.append(f"Report: {self.report_url or 'hangwatch incidents ' + incident['id']}")
        else:
            lines.append("Its report is not saved. The coordinator's log has it.")
        return "\n".join(lines)


def _without_markup(text: str) -> str:
    """Make a job's text safe for any chat service, whose markup is always made of ASCII."""
    text = clipped(printable(text).replace("`", "'"), _PROSE_CHARS)
    return _MARKUP.sub(lambda match: chr(ord(match[0]) + _FULL_WIDTH), text)
