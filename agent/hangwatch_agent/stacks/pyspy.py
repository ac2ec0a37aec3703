"""Runs py-spy and reads its JSON."""

import contextlib
import json
import os
import selectors
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from hangwatch_agent.base.frames import RawFrame, RawThread
from hangwatch_agent.linux import procfs
from hangwatch_agent.linux.permissions import ptrace_remedy
from hangwatch_proto.formats import py_spy
from hangwatch_proto.formats.values import JUNK, clean

_SCRIPT = "<module>"
_TIMEOUT_S = 10.0
_MAX_OUTPUT_BYTES = 32 << 20

# The py-spy that was installed with us, even if the environment is not activated. It is looked up
# on import because sysconfig is not thread-safe before Python 3.12.
_FOLDERS = (
    sysconfig.get_path("scripts"),
    str(Path(sys.executable).parent),
    sysconfig.get_path("scripts", "posix_user"),
    *os.get_exec_path(),
)
_INSTALLED = shutil.which("py-spy", path=":".join(filter(os.path.isabs, _FOLDERS)))


class StackError(Exception):
    """A dump has failed, and the next one may succeed."""


class Denied(StackError):
    """Dumps will fail until someone changes a permission or installs py-spy."""


def executable() -> str | None:
    """Return the path of the py-spy to run, or None if there is none."""
    return os.environ.get("HANGWATCH_PY_SPY") or _INSTALLED


def dump(pid: int, *, native: bool = False, timeout_s: float = _TIMEOUT_S) -> list[RawThread]:
    """Return the Python threads of a process. Only `native` pauses it."""
    mode = ["--native"] if native else ["--nonblocking", "--locals"]
    threads = parse(Run(["dump", "--json", *mode], pid).output(timeout_s))
    main = threads[-1].frames if threads else None  # The oldest thread is last.
    if main is not None and all(frame.function != _SCRIPT for frame in main):
        main += _hidden_script(pid)
    return threads


def _hidden_script(pid: int) -> list[RawFrame]:
    """Return a frame without a line for the process's script, if its path is not UTF-8.

    py-spy leaves out the frames of such a file without a word. The stack would then look like that
    of an exit handler, and the report could not say that lines are missing.
    """
    try:
        arguments = procfs.read(f"/proc/{pid}/cmdline").split(b"\0")
        script = next((each for each in arguments if each.endswith(b".py")), b"__main__.py")
        path = os.path.join(os.readlink(b"/proc/%d/cwd" % pid), script).decode(errors="replace")
    except OSError:
        return []
    return [RawFrame(clean(path), 0, _SCRIPT, {}, {}, {})] if "\ufffd" in path else []


class Run:
    """One py-spy process, which starts at once. `output` must be called, and ends it.

    subprocess.run() would keep any amount of output, and wait for ever on a child in state D.
    """

    def __init__(self, arguments: list[str], pid: int) -> None:
        self.cpu_s = 0.0
        """What it has cost, once it has ended by itself."""
        self._target, program = pid, executable()
        if program is None:
            raise Denied("py-spy is not installed. Run `pip install py-spy` beside hangwatch.")
        try:
            # In a session of its own, so that Ctrl-Z cannot stop it while it holds a rank paused.
            self._child = subprocess.Popen(
                [program, *arguments, "--pid", str(pid)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise StackError(f"cannot run {program}: {error.strerror}") from None

    def interrupt(self) -> None:
        """Ask it to stop. `py-spy record` then writes what it has."""
        self._signal(signal.SIGINT)

    def output(self, timeout_s: float) -> bytes:
        """Wait for its end and return what it printed, or raise StackError."""
        deadline, child = time.monotonic() + timeout_s, self._child
        try:
            output, errors = self._read(deadline)
            code = self._reap(deadline)
        finally:
            if child.returncode is None:
                self._signal(signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in the kernel.
                    child.wait(0.2)
        if code is None:
            raise StackError(f"py-spy did not answer within {timeout_s:g} s")
        if code == 0:
            return output
        message = errors.decode(errors="replace").strip()
        if "permission denied" in message.lower() or "not permitted" in message:
            raise Denied(f"ptrace denied. {ptrace_remedy(self._target)}")
        reason = message.partition("\n")[0].removeprefix("Error: ")[:200]
        ending = f"exit code {code}" if code > 0 else f"signal {-code}"
        raise StackError(f"py-spy failed: {reason or ending}")

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # Gone, or set-uid.
            os.killpg(self._child.pid, number)

    def _read(self, deadline: float) -> tuple[bytes, bytes]:
        child, output, errors = self._child, bytearray(), bytearray()
        assert child.stdout and child.stderr
        with child.stdout, child.stderr, selectors.PollSelector() as selector:
            selector.register(child.stdout, selectors.EVENT_READ, output)
            selector.register(child.stderr, selectors.EVENT_READ, errors)
            while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
                for key, _ in ready:
                    key.data.extend(chunk := os.read(key.fd, 1 << 16))
                    if not chunk:
                        selector.unregister(key.fd)
                if len(output) + len(errors) > _MAX_OUTPUT_BYTES:
                    raise StackError(f"py-spy printed over {_MAX_OUTPUT_BYTES >> 20} MiB")
        return bytes(output), bytes(errors)

    def _reap(self, deadline: float) -> int | None:
        """Return its exit code, or None if it has not ended. Popen.wait() hides its CPU time."""
        child, pause_s = self._child, 0.0005
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored, which Popen copes with.
            while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
                if time.monotonic() > deadline:
                    return None
                time.sleep(pause_s := min(2 * pause_s, 0.05))
            _, status, usage = ended
            self.cpu_s = usage.ru_utime + usage.ru_stime
            child.returncode = os.waitstatus_to_exitcode(status)
        return child.poll()


def parse(output: bytes) -> list[RawThread]:
    """Return the threads in the output of `py-spy dump --json`."""
    try:
        threads = list(map(py_spy.read_thread, json.loads(output.decode(errors="replace"))))
    except JUNK:
        raise StackError("py-spy printed something other than stacks") from None
    return [
        RawThread(
            thread.os_id,
            thread.name,
            [RawFrame(*f.place, f.integers, f.objects, f.hashes) for f in thread.frames],
            thread.handle,
        )
        for thread in threads
    ]
