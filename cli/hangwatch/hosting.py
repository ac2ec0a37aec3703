"""The options of whatever hosts a coordinator, and the starting of one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from hangwatch import options, output
from hangwatch.options import F, option
from hangwatch_coordinator.evidence import Thresholds
from hangwatch_coordinator.report.lines import span
from hangwatch_coordinator.report.text import ending, incident_lines
from hangwatch_coordinator.settings import Policy, Settings
from hangwatch_coordinator.store import KEPT_INCIDENTS
from hangwatch_proto.address import Address

if TYPE_CHECKING:
    from hangwatch_coordinator.host import Coordinator
    from hangwatch_coordinator.publisher import Event


@dataclass(frozen=True)
class Hosting:
    """One field for each option."""

    stall_after: float
    busy_after: float
    kill_on: Literal["deadlock", "stall"] | None
    kill_after: float
    keep_incidents: int
    tls_cert: Path | None
    tls_key: Path | None

    @classmethod
    def take(cls, values: dict[str, Any]) -> "Hosting":
        """Remove our options from a command's."""
        hosting = cls(**{field.name: values.pop(field.name) for field in fields(cls)})
        if (hosting.tls_cert is None) != (hosting.tls_key is None):
            raise click.UsageError("--tls-cert and --tls-key go together.")
        return hosting


def hosting_options(function: F) -> F:
    def time(name: str, default: float, text: str) -> Callable[[F], F]:
        return option(
            name,
            type=options.seconds,
            metavar="TIME",
            default=f"{default:g}s",
            show_default=True,
            help=text,
        )

    return options.combine(
        time("--stall-after", Thresholds.stall_after_s, "Report ranks that are blocked this long."),
        time(
            "--busy-after",
            Thresholds.busy_after_s,
            "Report ranks that keep others waiting this long with work.",
        ),
        option(
            "--kill-on",
            type=click.Choice(["deadlock", "stall"]),
            help="End the ranks of a hung job, so that it is restarted. `stall` covers deadlocks.",
        ),
        time(
            "--kill-after", Policy.kill_after_s, "With --kill-on: wait this long after the report."
        ),
        option(
            "--keep-incidents",
            type=click.IntRange(1),
            metavar="N",
            default=KEPT_INCIDENTS,
            show_default=True,
            help="Delete the oldest incidents beyond this many.",
        ),
        option("--tls-cert", type=options.path, metavar="FILE", help="Serve TLS with this chain."),
        option("--tls-key", type=options.path, metavar="FILE", help="The key of --tls-cert."),
    )(function)


@contextlib.contextmanager
def host(
    hosting: Hosting,
    listen: Address,
    state_dir: Path,
    *,
    advertise: str = "",
    partial_job_hint: str = "",
    ends_with_jobs: bool = False,
) -> Iterator["Coordinator"]:
    """Only an embedded coordinator, which no other agent knows of, has a `partial_job_hint`."""
    # Not at the top: `hangwatch run` must fork before gRPC is imported.
    from hangwatch_coordinator.host import Coordinator

    thresholds = Thresholds(stall_after_s=hosting.stall_after, busy_after_s=hosting.busy_after)
    settings = Settings(
        listen,
        state_dir,
        Policy(thresholds, hosting.kill_on, hosting.kill_after, partial_job_hint),
        advertise,
        hosting.tls_cert,
        hosting.tls_key,
        hosting.keep_incidents,
        is_private=bool(partial_job_hint),
    )
    coordinator = Coordinator(settings, [_print_event])
    try:
        yield coordinator
    finally:
        coordinator.stop(jobs_are_over=ends_with_jobs)


def _print_event(event: "Event") -> None:
    document = event.document
    if event.change in ("opened", "revised"):
        lines = incident_lines(document, folder=str(event.folder or ""))
    elif event.change == "closed" and document["resolution"] != "ended":
        lines = [[span(f"hangwatch: incident {document['id']} closed at {ending(document)}.")]]
    else:
        return
    with contextlib.suppress(OSError):
        output.print_lines([[], *lines, []], to_stderr=True)
