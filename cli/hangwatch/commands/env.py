"""`hangwatch env`."""

import os
import shlex

import click

from hangwatch_agent.probe.launch import probe_variables


@click.command("env")
def command() -> None:
    """Print the shell lines that put the probe into a job.

    After `eval "$(hangwatch env)"`, a job tells any hangwatch-agent on its node of its collectives
    and exceptions. Without an agent, the probe's thread sleeps.
    """
    for name, value in probe_variables(os.environ).items():
        click.echo(os.fsencode(f"export {name}={shlex.quote(value)}"))
