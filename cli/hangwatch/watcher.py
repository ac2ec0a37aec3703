"""The process that does the watching under `hangwatch run`."""

import contextlib
import logging
import mmap
import os
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn, TextIO

from hangwatch import output
from hangwatch.run_lines import RunLines
from hangwatch.run_verdict import RunVerdict
from hangwatch.watching import AgentOptions, watch
from hangwatch_proto.errors import HangwatchError

if TYPE_CHECKING:
    from hangwatch_agent.agent import Agent
    from hangwatch_agent.tracking.jobs.job import LocalJob

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    """The command-line options that only `run` has."""

    with_probe: bool
    quiet: bool
    kill_exit_code: int | None
    name: str
    no_retry_exit_code: int | None
    termination_log: Path


class _SharedFlag:
    """A truth value that the watcher sets for the supervisor. It holds if the watcher is killed."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1)

    def __bool__(self) -> bool:
        return bool(self._memory[0])

    def set(self, value: bool) -> None:
        self._memory[0] = value


class Watcher:
    """The supervisor's handle on the process that watches."""

    def __init__(self, watching: AgentOptions, run: RunOptions, program: str) -> None:
        # Were a standard stream closed, our pipe would take its number and be replaced.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
        os.close(spare)
        reading, self._pipe = os.pipe()
        self.has_killed_job = _SharedFlag()
        """Whether --kill-on ended the job's latest attempt."""
        self.is_job_hopeless = _SharedFlag()
        """Whether the latest attempt has failed in a way that no retry will help."""
        self.pid = os.fork()
        if self.pid == 0:
            os.close(self._pipe)
            _be_watcher(watching, run, program, reading, self)
        os.close(reading)
        os.set_blocking(self._pipe, False)

    def tell(self, what: Literal["job", "signal", "exit"], number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, f"{what} {number}\n".encode())


def _be_watcher(
    watching: AgentOptions,
    run: RunOptions,
    program: str,
    pipe: int,
    handle: Watcher,
) -> NoReturn:
    try:
        # Out of the job's session: Ctrl-C and Ctrl-Z are meant for the job, as are its streams.
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        # A scheduler signals every process of a job. We stay, to see how the job takes it.
        for number in signal.pthread_sigmask(signal.SIG_BLOCK, []) - {signal.SIGCHLD}:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        messages = os.fdopen(pipe)
        if first := messages.readline():
            lines = RunLines(
                handle.has_killed_job.set, quiet=run.quiet, expects_probe=run.with_probe
            )
            verdict = RunVerdict(
                handle.is_job_hopeless.set, run.no_retry_exit_code, run.termination_log
            )

            def follow(jobs: Sequence["LocalJob"]) -> None:
                verdict.follow(jobs)
                lines.follow(jobs)

            pid = int(first.split()[1])
            with watch(
                watching,
                pid,
                launched=program,
                job_name=run.name,
                stops_restarts=bool(run.no_retry_exit_code),
            ) as agent:
                agent.on_round, agent.commands.on_run_summary = follow, lines.take_summary
                agent.commands.on_verdict = verdict.follow
                signal.signal(signal.SIGTERM, lambda *_: agent.note_interrupt())
                threading.Thread(target=_relay, args=(messages, agent), daemon=True).start()
                agent.run()
            lines.close(agent.failed_exit_code)
            verdict.close(agent.exit_code)
    except HangwatchError as error:
        output.warn(f"{str(error).rstrip('.')}. The job runs on, unwatched.")
    except Exception:
        log.exception("the watcher failed. The job runs on, unwatched.")
    finally:
        os._exit(0)


def _relay(messages: TextIO, agent: "Agent") -> None:
    for what, number in map(str.split, messages):
        if what == "exit":
            agent.note_exit(int(number))
        elif int(number) == signal.SIGHUP:
            agent.note_hangup()
        else:
            agent.note_interrupt()
