"""Tiny real programs for the collectors to look at."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from hypothesis import settings

NOBODY = 65534

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

# Yama lets a process be read only by its ancestors, and py-spy is a sibling.
_ADMIT_TESTS = f"import ctypes; ctypes.CDLL(None).prctl(0x59616D61, {os.getpid()}, 0, 0, 0); "


def until(condition, timeout_s=20):
    """Wait for `condition` to return something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def running(script, source, *arguments, python=sys.executable, env=os.environ, **options):
    """Run `source`, from its first line of output until the block ends. That line is `.said`."""
    script.write_text(_ADMIT_TESTS + textwrap.dedent(source).lstrip("\n"))
    with subprocess.Popen(
        [python, script, *map(str, arguments)],
        # Unlike `python -u`, the variable also reaches each Python that the program starts.
        env={**env, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as child:
        try:
            child.said = child.stdout.readline().strip()
            assert child.said, "the program ended before it was ready"
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
