"""The job cannot tell that the probe is there."""

import os
import subprocess
import threading

import pytest

from hangwatch_agent.linux import procfs
from hangwatch_agent.probe import descriptors
from hangwatch_agent.probe.client import Question
from support.probes import (
    TORCH_TABLES,
    answer,
    find_python,
    heavy,
    link_to,
    outcome,
    probed,
    resume,
)
from support.programs import until

JOBS = {
    "path": "import sys; print(sys.path, 'torch' in sys.modules, 'json' in sys.modules)",
    "exit code": "raise SystemExit(7)",
    "exception": "raise ValueError('bad batch')",
    "interrupt": "raise KeyboardInterrupt",
    "unprintable exception": "raise type('E', (Exception,), {'__str__': lambda self: 1 / 0})",
    "descriptor numbers": "import os; print(os.pipe())",
    "closed descriptors": """
        import os
        os.closerange(3, 1000)
        source, sink = os.pipe()
        for number in range(5, 250): os.dup2(sink, number)
        if not os.fork():
            for number in range(5, 250): os.write(number, b"x")
            os._exit(0)
        print(os.wait()[1], os.read(source, 999))
    """,
    "fork": """
        import os, sys
        if not os.fork(): sys.exit(3)
        print(os.wait()[1])
    """,
    "blocked signal": """
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.05)
        print(signal.sigwait([signal.SIGTERM]), signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """,
    "threads": "import threading; print([thread.name for thread in threading.enumerate()])",
    "multiprocessing": """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=lambda: 1 / 0)
        child.start(); child.join(); print(child.exitcode)
    """,
    "faulthandler": """
        import faulthandler as f, pickle
        print(f.is_enabled(), f.disable(), pickle.loads(pickle.dumps(f.enable))(), f.is_enabled())
        print(f.disable(), f.is_enabled())
    """,
    "abort": "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()",
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_behaves_the_same_with_the_probe(python, job):
    assert outcome(python, JOBS[job], probed()) == outcome(python, JOBS[job], None)


def test_a_job_ends_as_usual_though_its_agent_reads_nothing(python, start):
    source = "print('ready'); input(); raise SystemExit(7)"
    child = start(source, python=python, env=probed(), stderr=subprocess.PIPE)
    with descriptors.connect(child.pid) as link:
        with pytest.raises(BlockingIOError):
            until(lambda: not link.send(Question.RECORD.value * 4096))
        assert (*child.communicate("\n"), child.returncode) == ("", "", 7)


def test_a_job_never_finds_its_garbage_collector_switched_off(python):
    source = """
        import gc, sys, threading
        from hangwatch_probe.frames import stacks
        sys.setswitchinterval(1e-6)
        reader = threading.Thread(target=lambda: all(stacks() for _ in range(5000)))
        reader.start()
        seen = {gc.isenabled()}
        while reader.is_alive(): seen.add(gc.isenabled())
        print(seen)
    """
    assert outcome(python, source, probed()) == (0, "{True}\n", "")


def test_thresholds_that_the_job_sets_while_the_probe_is_awake_wait_until_it_sleeps(python):
    source = """
        import gc, time
        from hangwatch_probe import collector
        while collector.is_postponed(): time.sleep(0.01)
        collector.postpone()
        gc.set_threshold(500, 9)
        print(collector.is_postponed(), gc.get_threshold()[:2])
        collector.resume()
        gc.set_threshold(400)
        print(collector.is_postponed(), collector.get_threshold()[:2])
    """
    assert outcome(python, source, probed()) == (0, "True (500, 9)\nFalse (400, 9)\n", "")


HOLDS_A_BATCH = """
import gc, select, weakref
gc.set_threshold(0)
dump = lambda: pickle.dumps({})
def step():
    batch = set()
    print("ready")
    while not select.select([0], [], [], 0.01)[0]: group.sequence += 1
    return weakref.ref(batch)
batch = step()
deadline = time.monotonic() + 5
while batch() is not None and time.monotonic() < deadline: time.sleep(0.01)
print("freed" if batch() is None else "kept")
"""


def test_the_values_of_a_function_that_was_sampled_are_freed_without_a_collection(python, start):
    child = start(TORCH_TABLES + HOLDS_A_BATCH, python=python, env=probed())
    link = link_to(child.pid)
    link.follow()
    until(lambda: link.facts.counts and link.facts.counts.changes > 3)
    answer(link)
    assert child.communicate("\n")[0] == "freed\n"


DROPS_A_BATCH = """
import weakref
def train():
    batch, step = set(), 7
    alive, values = weakref.ref(batch), locals()
    values.clear()
    print("ready"); input()
    del batch
    print("freed" if alive() is None else "kept", len(values))
train()
"""


def test_reading_a_functions_locals_neither_keeps_them_nor_shows_in_locals(python, start):
    child = start(DROPS_A_BATCH, python=python, env=probed())
    link = link_to(child.pid)
    link.follow()
    until(lambda: link.facts.steps)
    assert "batch" in link.dump(20).threads[0].frames[0].hashes
    assert child.communicate("\n")[0] == "freed 0\n"


def test_a_closed_standard_stream_stays_closed(python):
    closing = ("sh", "-c", 'exec "$@" <&-', "sh")
    source = "import os; print(os.path.exists('/proc/self/fd/0'))"
    assert outcome(python, source, probed(), *closing) == (0, "False\n", "")


@pytest.mark.parametrize("version", heavy("3.12", "3.13"))
def test_a_fork_with_the_jobs_own_threads_is_still_warned_of(version):
    source = """
        import os, threading
        os.fork() or os._exit(0)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        os.fork() or os._exit(0)
    """
    errors = outcome(find_python(version), source, probed())[2]
    assert (errors.count("multi-threaded"), errors[:11]) == (1, "<string>:5:")


@pytest.mark.parametrize("version", ["ours", *heavy("2.7", "3.6", "3.7", "3.13")])
@pytest.mark.parametrize("body", [None, "print('theirs')", "import absent", "1 / 0"])
def test_an_existing_sitecustomize_runs_as_it_would_have(version, tmp_path, body):
    if body:
        (tmp_path / "sitecustomize.py").write_text(body)
    python, variables = find_python(version), {"PYTHONPATH": str(tmp_path)}
    variables["PYTHONDONTWRITEBYTECODE"] = "1"  # Python 2 would leave a file beside the source.
    source = "import sys; print(getattr(sys.modules.get('sitecustomize'), '__file__', '')[:60])"
    result = outcome(python, source, probed(**variables))
    assert result == outcome(python, source, os.environ | variables)
    assert ("theirs\n" in result[1]) == (body == "print('theirs')")


def test_questions_during_shutdown_do_not_change_the_exit(python, start):
    source = """
        import os, time
        class Late:
            def __del__(self, listdir=os.listdir, sleep=time.sleep, write=os.write):
                sleep(0.1)
                write(1, b"%d thread" % len(listdir("/proc/self/task")))
        late = Late()
        print("ready"); input()
    """
    child = start(source, python=python, env=probed(), stderr=subprocess.PIPE)
    link = link_to(child.pid)
    link.follow()
    answer(link)
    resume(child)
    until(lambda: link.ask(Question.RECORD) or child.poll() is not None)
    assert (child.returncode, *child.communicate()) == (0, "1 thread", "")


def test_the_probe_never_runs_without_an_agent(start):
    child = start("print('ready')\nwhile True: pass", env=probed())
    link = link_to(child.pid)
    link.follow()
    answer(link)
    link.hang_up()
    (probe,) = set(procfs.thread_ids(child.pid)) - {child.pid}

    def has_slept():
        before = procfs.schedule(child.pid, probe)
        threading.Event().wait(0.4)
        return procfs.schedule(child.pid, probe) == before

    until(has_slept)


REFUSING_HOOK = """
import sys, _thread
main = _thread.get_ident()
def hook(event, _):
    if {refuses}: raise PermissionError(event)
getattr(sys, "addaudithook", id)(hook)
"""
COLLECTS = """
import gc, weakref
class Cycle: pass
cycle = Cycle(); cycle.me = cycle; alive = weakref.ref(cycle); del cycle
kept = [[] for _ in range(100_000)]
print("collected" if alive() is None else "leaked")
"""


@pytest.mark.parametrize(
    ("refuses", "is_silent"),
    [
        ("event == 'sys.setprofile'", True),
        ("event == '_thread.start_new_thread'", True),
        ("event == 'sys.setprofile' and _thread.get_ident() != main", False),
    ],
)
def test_garbage_is_collected_though_an_audit_hook_stops_the_thread(
    python, tmp_path, refuses, is_silent
):
    (tmp_path / "sitecustomize.py").write_text(REFUSING_HOOK.format(refuses=refuses))
    code, output, errors = outcome(python, COLLECTS, probed(PYTHONPATH=str(tmp_path)))
    assert (code, output) == (0, "collected\n")
    assert not (is_silent and errors)


def test_an_audit_hook_never_runs_while_a_routine_reading_holds_frames(python, start):
    source = """
import _thread
events, main = set(), _thread.get_ident()
def hook(event, arguments):
    if _thread.get_ident() != main and types.FrameType in map(type, arguments): events.add(event)
def train():
    print("ready"); input()
    getattr(sys, "addaudithook", id)(hook)
    (lambda step: print("hooked") or input())(7)
train()
print(events)
"""
    child = start(TORCH_TABLES + source, python=python, env=probed())
    link = link_to(child.pid)
    until(lambda: link.dump(20))
    resume(child)
    child.stdout.readline()
    link.follow()
    until(lambda: link.facts.steps and link.dump(20))
    assert child.communicate("\n")[0] == "set()\n"


def test_a_fork_does_not_keep_its_parents_memory_open(python, start):
    source = """
        import glob, os
        print("ready"); input()
        def has_memory_open():
            return any(os.path.realpath(p).endswith("/mem") for p in glob.glob("/proc/self/fd/*"))
        if not os.fork(): os._exit(has_memory_open())
        print(os.wait()[1], has_memory_open())
    """
    child = start(source, python=python, env=probed())
    link = link_to(child.pid)
    until(lambda: link.dump(20))
    assert child.communicate("\n")[0] == "0 True\n"


def test_reading_an_objects_fields_runs_no_property_of_a_proxy(python):
    source = """
        from hangwatch_probe.support import fields
        class Plain: pass
        class Proxy(Plain): __dict__ = property(lambda self: print("ran"))
        proxy = Proxy(); proxy.step = 1
        print(fields(proxy))
    """
    assert outcome(python, source, probed()) == (0, "{'step': 1}\n", "")
