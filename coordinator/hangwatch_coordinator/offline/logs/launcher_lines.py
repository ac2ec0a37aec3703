"""Reads the lines in which launchers, Slurm and the kernel say how processes ended."""

import re
import signal
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from hangwatch_coordinator.catalog import errors
from hangwatch_coordinator.catalog.errors.schedulers import OUT_OF_MEMORY
from hangwatch_coordinator.model.errors import Source
from hangwatch_coordinator.model.saved import ErrorLine
from hangwatch_coordinator.offline.logs.attempts import MOST_RANKS, Timeline, put_bounded
from hangwatch_coordinator.offline.logs.events import Ended, KernelKill, Where
from hangwatch_coordinator.offline.text import named_host, writer_of

_SIGNAL_TEXTS = {signal.strsignal(number): number for number in signal.Signals}
_ANY_TORCHRUN = "torchrun"
_MOST_FAILED_NODES = 4096
_NUMBERS = ("code", "signal", "rank", "task", "pid")
_LAUNCHER_PID = re.compile(r"[EWI]\d{3,4} [\d:.]+ (\d+) ")


def exit_code(text: str) -> int | None:
    """Return the code for "Killed", "SIGKILL" or "Exited with exit code 1".

    A signal gives the negative of its number.
    """
    if found := re.search(r"exit code (\d{1,3})", text):
        return int(found[1])
    name = re.sub(r" \(core dumped\)|\.\s*$", "", text).strip()
    number = _SIGNAL_TEXTS.get(name) or signal.Signals.__members__.get(name)
    return -number if number else None


class LauncherReader:
    """Reads one line at a time. Each method takes the match of its row in `_ROWS`."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._summaries: dict[str, dict[str, str]] = {}
        """The fields of a launcher's summary on one process that were read so far, by prefix."""

    def read(self, text: str, where: Where) -> bool:
        """Read a line, and return whether it was a launcher's, a scheduler's or the kernel's."""
        for row in _ROWS:
            if row.trigger in text and (found := re.search(row.pattern, text)):
                row.take(self, found, where)
                return True
        return any(each in text for each in errors.ENDING_TRIGGERS) and self._read_ending(
            text, where
        )

    def _read_ending(self, text: str, where: Where) -> bool:
        error, details = errors.find_error(Source.LOG_LINE, text)
        if error is errors.UNKNOWN_ERROR:
            return False
        self._timeline.pending.endings.setdefault(error, where)
        for node in islice(_hosts_in(details.get("nodes", "")), _MOST_FAILED_NODES):
            line = ErrorLine(error, node, f"Node failure on {details['nodes']}", str(where))
            put_bounded(self._timeline.pending.error_lines, line, where)
        self._timeline.cut()
        return True

    def _add_exit(self, key: object, ended: Ended) -> None:
        self._timeline.pending.exits[key] = ended
        self._timeline.cut()

    def first_failure(self, found: re.Match[str], where: Where) -> None:
        code, local_rank, pid = map(int, found.groups())
        launcher = _launcher(found)
        ended = Ended(code, where, local_rank=local_rank, pid=pid, launcher=launcher)
        # Older releases do not print their own pid, so two nodes' launchers look the same.
        self._add_exit(("launcher", launcher, pid if launcher == _ANY_TORCHRUN else 0), ended)

    def stopping(self, found: re.Match[str], where: Where) -> None:
        key, was_killed = (_launcher(found), int(found["pid"])), "Unable" in found[0]
        put_bounded(self._timeline.pending.stopped, key, was_killed)
        if key[0] not in (began := self._timeline.pending.stopping_at):
            put_bounded(began, key[0], where)

    def summary_field(self, found: re.Match[str], where: Where) -> None:
        fields = self._summaries.get(_prefix(found), {}) | found.groupdict()
        put_bounded(self._summaries, _prefix(found), fields)

    def summary_exit(self, found: re.Match[str], where: Where) -> None:
        """Read the exit code with which a summary on one process ends."""
        fields = self._summaries.pop(_prefix(found), {})
        if "rank" in fields or "task" in fields:
            self._add_process(fields | found.groupdict(), where)
        elif int(found["code"]) < 0:
            self._add_process({"code": found["code"]}, where)

    def process_exit(self, found: re.Match[str], where: Where) -> None:
        self._add_process(found.groupdict(), where)

    def _add_process(self, fields: Mapping[str, str], where: Where) -> None:
        """Add the exit that the named groups of some rows describe.

        It is given as a `code`, the number of a `signal`, or in `words`. The other groups are named
        after the fields of `Ended`.
        """
        numbers = {name: int(fields[name]) for name in _NUMBERS if name in fields}
        rank, task, words = numbers.get("rank"), numbers.get("task"), fields.get("words", "")
        code = numbers.get("code") or -numbers.get("signal", 0) or exit_code(words)
        if not (code and self._timeline.admits(rank or task or 0)):
            return
        ended = Ended(
            code,
            where,
            rank=rank,
            task=task,
            pid=numbers.get("pid", 0),
            host=named_host(fields.get("host", "")),
            launcher="unnamed" if "launcher" in fields else "",
            is_root_cause="is_root_cause" in fields,
        )
        keys = (("rank", rank), ("task", task), ("line", where))
        self._add_exit(next(key for key in keys if key[1] is not None), ended)

    def address(self, found: re.Match[str], where: Where) -> None:
        put_bounded(self._timeline.pending.hosts, found[2], found[1])

    def spawned_exit(self, found: re.Match[str], where: Where) -> None:
        if code := 1 if found[2].startswith("the following error") else exit_code(found[2]):
            ended = Ended(code, where, local_rank=int(found[1]), launcher="spawn")
            self._add_exit(("spawn", where.file, ended.local_rank), ended)

    def tasks(self, found: re.Match[str], where: Where) -> None:
        """Read srun's line on how some tasks ended.

        It says "Out Of Memory" of whichever task ends last, and not of the one that was killed.
        """
        pending, is_oom = self._timeline.pending, found[3].startswith("Out Of Memory")
        code = -signal.SIGKILL if is_oom else exit_code(found[3])
        if is_oom:
            pending.endings.setdefault(OUT_OF_MEMORY, where)
        for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", found[2]) if code else ():
            end = int(last or first)
            for task in range(int(first), end + 1 if self._timeline.admits(end) else MOST_RANKS):
                pending.exits["task", task] = Ended(code or 0, where, task=task, host=found[1])
        self._timeline.cut()

    def kernel_kill(self, found: re.Match[str], where: Where) -> None:
        is_of_cgroup = "cgroup" in found.string[: found.start()]
        kill = KernelKill(int(found[1]), found[2], int(found[3]) << 10, is_of_cgroup, where)
        put_bounded(self._timeline.kernel_kills, kill.pid, kill)

    def world_size(self, found: re.Match[str], where: Where) -> None:
        pending = self._timeline.pending
        size = int(found[1]) + ("peer ranks" in found[0])
        pending.world_size = max(pending.world_size, size if size <= MOST_RANKS else 0)


def _hosts_in(hosts: str) -> Iterator[str]:
    """Yield the names in one of Slurm's lists, such as `gpu[08-10,12],cpu1`."""
    for name, ranges, rest in re.findall(r"([\w.-]+)(?:\[([\d,-]+)\]([\w.-]*))?", hosts):
        if not ranges:
            yield name
        for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
            numbers = range(int(first), int(last or first) + 1)
            yield from (f"{name}{number:0{len(first)}}{rest}" for number in numbers)


def _prefix(found: re.Match[str]) -> str:
    return writer_of(found.string[: found.start()])


def _launcher(found: re.Match[str]) -> str:
    """Return what tells one torchrun from another: its pid, and any label before the line.

    In containers, the pid is the same on all nodes.
    """
    logged = _LAUNCHER_PID.search(found.string)
    return f"{_prefix(logged)} {logged[1]}" if logged else _ANY_TORCHRUN


class _Row(NamedTuple):
    """One kind of line: how it is found, and the method that reads it."""

    trigger: str
    """Plain text that it holds, by which a huge log is searched."""
    pattern: str
    take: Callable[[LauncherReader, re.Match[str], Where], None] = LauncherReader.process_exit


_PID, _CODE = r"(?P<pid>\d{1,10})", r"(?P<code>-?\d{1,3})"
_RANK, _HOST = r"(?P<rank>\d{1,6})", r"(?P<host>\S{1,200})"
_ALONE = r"(?:^[>`\s]*|\dZ |\])"
"""What may stand before a line of the shell's: quoting, a time or a progress bar."""
_ROWS = (
    # torchrun
    _Row(
        "exitcode",
        rf"failed \(exitcode: {_CODE}\) local_rank: (\d{{1,4}}) \(pid: {_PID}\)",
        LauncherReader.first_failure,
    ),
    _Row("exitcode", rf"exitcode\s*: {_CODE} \(pid: {_PID}\)", LauncherReader.summary_exit),
    _Row("exitcode", r"\bexitcode\s*: (?P<code>-\d\d?)\b"),
    _Row("host      : ", f"host      : {_HOST}", LauncherReader.summary_field),
    _Row("host : ", rf"\bhost : {_HOST}", LauncherReader.summary_field),
    _Row("(local_rank: ", rf"rank\s*: {_RANK} \(local_rank: ", LauncherReader.summary_field),
    _Row("Root Cause (", r"(?P<is_root_cause>Root Cause) \(first", LauncherReader.summary_field),
    _Row(" closing signal ", f"Sending process {_PID} closing signal", LauncherReader.stopping),
    _Row(", forcefully exiting", f"Unable to shutdown process {_PID}", LauncherReader.stopping),
    # The shell
    _Row(
        ": line ",
        rf": line \d+: +{_PID} (?P<words>[A-Z][a-z]+(?: [a-z]+){{0,3}}?)"
        r"(?:$| (?: +|(?=\()).*(?:python|torchrun|deepspeed|accelerate))",
    ),
    _Row(" (core dumped)", rf"{_ALONE}(?P<words>[A-Z][a-z ]{{5,25}}) \(core dumped\)\W*$"),
    _Row("Killed", rf"{_ALONE}(?P<words>Killed)\W*$"),
    # torch.multiprocessing, Lightning and DeepSpeed
    _Row(
        " terminated with ",
        r"[Pp]rocess (\d{1,4}) terminated with (?:signal )?(.*)",
        LauncherReader.spawned_exit,
    ),
    _Row(" terminated with ", rf"\[rank: {_RANK}\] Child process with PID {_PID} \D+ code {_CODE}"),
    _Row(" terminated with ", rf"(?P<launcher>Child process) with PID \d+ \D+ code {_CODE}"),
    _Row("exits with return code", f"(?P<launcher>return code) = {_CODE}"),
    # mpirun. Its summary's number is a rank unless the process is a launcher.
    _Row(
        " exited on signal ",
        rf"rank {_RANK} with PID \S+ on node {_HOST} exited on signal (?P<signal>\d\d?)",
    ),
    _Row(
        "Process name: [[",
        r"Process name: \[\[\d+,\d+\],(?P<task>\d{1,6})\]",
        LauncherReader.summary_field,
    ),
    _Row("Exit code:    ", rf"Exit code:    {_CODE}\b", LauncherReader.summary_exit),
    # Slurm and the kernel
    _Row(" WTERMSIG ", r"_job_complete: .* WTERMSIG (?P<signal>[1-9]\d?)\b"),
    _Row("srun: error: ", rf"error: {_HOST}: tasks? ([\d,-]+): (.*)", LauncherReader.tasks),
    _Row(
        "Killed process ",
        rf"Killed process {_PID} \((.{{1,40}}?)\).* anon-rss:(\d{{1,12}})kB",
        LauncherReader.kernel_kill,
    ),
    # The job's hosts and size, from NCCL, gloo, Lightning and DeepSpeed
    _Row(
        "NCCL INFO Bootstrap",
        r"([\w.-]{1,200}):\d+:\d+ \[\d+\] NCCL INFO Bootstrap ?: Using \S+?:(\S{1,100}?)<",
        LauncherReader.address,
    ),
    _Row(" nranks ", r"NCCL INFO .* nranks (\d{1,6})\b", LauncherReader.world_size),
    _Row(" peer ranks. ", r"is connected to (\d{1,6}) peer ranks", LauncherReader.world_size),
    _Row("processes registered", r"Starting with (\d{1,6}) processes", LauncherReader.world_size),
    _Row("dist_world_size=", r"dist_world_size=(\d{1,6})\b", LauncherReader.world_size),
)
TRIGGERS = tuple(dict.fromkeys(row.trigger for row in _ROWS)) + errors.ENDING_TRIGGERS
