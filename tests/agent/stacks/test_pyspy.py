import json
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangwatch_agent.linux import procfs
from hangwatch_agent.stacks import pyspy
from hangwatch_proto import limits
from support.programs import seeded, until

TRAINER = """
    import threading
    class Trainer:
        def fit(self, step, password="hunter22", rate=0.5, offset=-3, huge=10**30, flag=True):
            print("ready"); input()
    threading.Thread(target=threading.Event().wait, name="logger").start()
    Trainer().fit(1840)
"""


def asleep(child):
    until(lambda: (call := procfs.system_call(child.pid, child.pid)) and call.name == "read")
    return child


def test_a_dump_has_threads_lines_and_integers_but_no_other_values(start, tmp_path):
    child = asleep(start(TRAINER))
    logger, main = threads = pyspy.dump(child.pid)
    assert (main.id, logger.name) == (child.pid, "logger")
    assert [(f.line, f.function) for f in main.frames] == [(4, "fit"), (6, "<module>")]
    assert main.frames[0].file == str(tmp_path / "program0.py")
    assert main.frames[0].integers == {"step": 1840, "offset": -3}
    assert "self" in main.frames[0].objects
    assert "hunter22" not in repr(threads)


def test_a_script_whose_path_is_not_utf8_keeps_a_frame(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / "train.py").write_text("import sys; print(flush=True); sys.stdin.read()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "train.py"], cwd=folder, **pipes) as child:
        child.stdout.readline()
        [main] = pyspy.dump(asleep(child).pid)
    assert main.frames[-1][:3] == (f"{tmp_path}/caf\ufffd/train.py", 0, "<module>")


def test_a_dump_does_not_wake_the_process(start):
    child = asleep(start(TRAINER))
    before = procfs.schedule(child.pid, child.pid)
    pyspy.dump(child.pid)
    assert procfs.schedule(child.pid, child.pid) == before


def test_a_stopped_process_is_read_and_stays_stopped(start):
    child = asleep(start(TRAINER))
    child.send_signal(signal.SIGSTOP)
    until(lambda: procfs.stat(child.pid).state == "T")
    assert pyspy.dump(child.pid)[-1].frames[0].function == "fit"
    assert procfs.stat(child.pid).state == "T"


def test_a_native_dump_adds_c_frames_and_lets_the_process_go_on(start):
    child = asleep(start("print('ready'); print(input())"))
    (thread,) = pyspy.dump(child.pid, native=True)
    assert any("libc" in frame.file for frame in thread.frames)
    assert child.communicate("alive\n")[0] == "alive\n"


def test_a_runaway_recursion_keeps_both_ends(start):
    source = """
        import sys
        def down(n):
            down(n - 1) if n else (print("ready"), input())
        down(900)
    """
    frames = pyspy.dump(asleep(start(source)).pid)[0].frames
    assert len(frames) == limits.FRAMES_PER_STACK
    assert (frames[0].integers, frames[-1].function) == ({"n": 0}, "<module>")


def test_a_process_that_is_not_python_or_is_gone_is_an_error():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child, pytest.raises(pyspy.StackError):
        pyspy.dump(child.pid)
    with pytest.raises(pyspy.StackError, match="py-spy failed: Failed to"):
        pyspy.dump(child.pid)


@pytest.fixture
def broken(tmp_path, monkeypatch):
    def install(script):
        path = tmp_path / "py-spy"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("HANGWATCH_PY_SPY", str(path))

    return install


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("kill -KILL $$", "py-spy failed: signal 9"),
        ("exit 3", "py-spy failed: exit code 3"),
        ("echo 'Error: torn\nbacktrace' >&2; exit 1", "py-spy failed: torn$"),
        (r"printf '\377\376'", "something other than stacks"),
        ("""echo '[{"frames": [{"name": 1}]}]'""", "something other than stacks"),
        ("exec cat /dev/zero", "printed over 32 MiB"),
    ],
)
def test_a_broken_py_spy_is_an_error_that_says_how(broken, script, message):
    broken(script)
    with pytest.raises(pyspy.StackError, match=message):
        pyspy.dump(os.getpid())


@pytest.mark.parametrize("streams", ["", ">&- 2>&-"])
def test_a_hung_py_spy_is_killed(broken, tmp_path, streams):
    broken(f"echo $$ > {tmp_path}/pid; exec sleep 600 {streams}")
    with pytest.raises(pyspy.StackError, match=r"did not answer within 0\.5 s"):
        pyspy.dump(os.getpid(), timeout_s=0.5)
    stat = f"/proc/{int((tmp_path / 'pid').read_text())}/stat"
    assert not os.path.exists(stat) or procfs.parse_stat(procfs.read(stat)).is_dying


def test_a_refusal_comes_with_a_remedy(broken):
    broken("echo 'Permission Denied: Try running again with elevated permissions' >&2; exit 1")
    with pytest.raises(pyspy.Denied, match=r"ptrace denied\. \w+"):
        pyspy.dump(os.getpid())


def test_a_missing_py_spy_is_named(monkeypatch):
    monkeypatch.setenv("HANGWATCH_PY_SPY", "/nowhere/py-spy")
    with pytest.raises(pyspy.StackError, match="cannot run /nowhere/py-spy: No such file"):
        pyspy.dump(os.getpid())


texts = st.text(st.characters(exclude_categories=()), max_size=8)
junk = st.none() | st.integers() | st.floats() | texts | st.lists(st.integers(), max_size=2)
local = st.fixed_dictionaries({"name": texts, "repr": junk | st.just("<T>"), "addr": junk})
frame = st.fixed_dictionaries(
    {"name": texts, "filename": texts | junk, "line": st.integers() | junk},
    optional={"locals": st.lists(local, max_size=2) | junk},
)
thread = st.fixed_dictionaries(
    {"frames": st.lists(frame, max_size=2)}, optional={"os_thread_id": junk, "thread_name": junk}
)


@seeded
@given(st.binary() | (st.lists(thread, max_size=2) | junk).map(lambda v: json.dumps(v).encode()))
def test_any_output_gives_an_error_or_stacks_that_fit_the_protocol(output):
    try:
        threads = pyspy.parse(output)
    except pyspy.StackError:
        return
    for thread in threads:
        assert 0 <= thread.id < 1 << 32
        for frame in thread.frames:
            assert 0 <= frame.line < 1 << 32
            assert all(isinstance(address, int) for address in frame.objects.values())
            (thread.name + frame.file + frame.function).encode()
