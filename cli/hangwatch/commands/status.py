"""`hangwatch status`."""

import sys
from pathlib import Path

import click

from hangwatch import client, options, output
from hangwatch_coordinator.model.documents import Document
from hangwatch_coordinator.render.lines import join_blocks, span
from hangwatch_coordinator.render.status_text import status_lines
from hangwatch_proto.address import Address

_HUNG = 3


@click.command("status")
@click.argument("job", default="")
@options.option("--watch", is_flag=True, help="Keep showing them, until Ctrl-C.")
@options.json_option
@options.connection_options
def command(
    job: str,
    watch: bool,
    as_json: bool,
    coordinator: Address | None,
    state_dir: Path,
    tls_ca: Path | None,
    plaintext: bool,
) -> None:
    """Show live jobs, or the one with this id or name.

    Exits with 3 while a job is deadlocked or stalled.
    """

    def ask(*, rendered: bool = False) -> tuple[list[Document], list[str]]:
        endpoints = client.find_endpoints(coordinator, state_dir, tls_ca, plaintext)
        return client.ask_about_jobs(endpoints, "Status", job, rendered=rendered)

    if watch:
        from hangwatch import live  # Not at the top: rich would slow down every other `status`.

        live.watch(ask, as_json=as_json)
        return
    jobs, problems = ask(rendered=not as_json)
    for problem in problems:
        output.warn(problem)
    if as_json:
        output.print_json({"jobs": jobs})
    else:
        blocks = [[[span(*part) for part in line] for line in each["lines"]] for each in jobs]
        output.print_lines(join_blocks(blocks) or status_lines([]))
    if any(job["state"] in ("deadlocked", "stalled") for job in jobs):
        sys.exit(_HUNG)
