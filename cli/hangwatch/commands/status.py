"""`hangwatch status`."""

import sys
from pathlib import Path

import click

from hangwatch import client, options, output
from hangwatch_coordinator.report.status_text import status_lines
from hangwatch_proto.address import Address

_HUNG = 3


@click.command("status")
@click.argument("job", default="")
@options.json_option
@options.connection_options
def command(
    job: str, as_json: bool, coordinator: Address | None, state_dir: Path, tls_ca: Path | None
) -> None:
    """Show live jobs, or the one with this id or name.

    Exits with 3 while a job is deadlocked or stalled.
    """
    endpoints = client.find_endpoints(coordinator, state_dir, tls_ca)
    jobs, problems = client.ask_about_jobs(endpoints, "Status", job)
    for problem in problems:
        output.warn(problem)
    if as_json:
        output.print_json({"jobs": jobs})
    else:
        output.print_lines(status_lines(jobs))
    if any(job["state"] in ("deadlocked", "stalled") for job in jobs):
        sys.exit(_HUNG)
