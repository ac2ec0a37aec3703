"""The parsers that the agent and `analyze` share."""

import signal
import subprocess
import sys

from hangwatch_proto import limits
from hangwatch_proto.formats import faulthandler
from hangwatch_proto.formats.flight_recorder import member_runs

CRASH = "Fatal Python error: Bus error\n\n"


def thread(file, kind="Thread"):
    return f'{kind} 0x7f (most recent call first):\n  File "{file}", line 3 in f\n\n'


def test_faulthandlers_escapes_are_undone():
    dump = faulthandler.last_crash(CRASH + thread(r"/caf\xe9/\u8bad.py"))
    assert (dump.signal, dump.crashed_stack()) == (signal.SIGBUS, [("/café/训.py", 3, "f")])


def test_of_too_many_threads_the_main_and_the_current_one_are_kept():
    many = thread("pool.py") * limits.THREADS_PER_PROCESS
    text = CRASH + many + thread("crash.py", "Current thread") + many + thread("train.py")
    dump = faulthandler.last_crash(text)
    assert len(dump.threads) == limits.THREADS_PER_PROCESS
    assert (dump.crashed_stack()[0].file, dump.threads[-1][0].file) == ("crash.py", "train.py")


def test_members_become_ascending_runs():
    assert [list(run) for run in member_runs([9, 4, 0, 2, 8])] == [[0, 2, 4], [8, 9]]


def test_the_parsers_import_nothing_but_the_standard_library():
    script = """
import sys
before = set(sys.modules)
from hangwatch_proto.formats import faulthandler, flight_recorder, py_spy
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"hangwatch_proto"]
