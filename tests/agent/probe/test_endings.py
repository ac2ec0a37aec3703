"""What a process leaves in its exit file: an uncaught exception, or the stack of a crash."""

import signal
import subprocess
import textwrap

import pytest

from hangwatch_agent.probe.client import Question
from hangwatch_agent.probe.crash_text import crashed_stack
from support.probes import link_to, probed, resume, uncaught
from support.programs import until

NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


def ended(start, source, *arguments, **options):
    """Runs a program that prints a pid and waits for a line, and links to that pid in between."""
    options = {"env": probed(), "stderr": subprocess.PIPE} | options
    child = start(NO_CORE + textwrap.dedent(source).lstrip(), *arguments, **options)
    link = link_to(int(child.said))
    resume(child)
    return child, link


@pytest.mark.parametrize("setup", ["pass", "sys.excepthook = lambda *_: None"])
def test_an_uncaught_exception_can_be_read_after_the_exit(python, start, tmp_path, setup):
    source = f"""
        import os, sys; {setup}
        def load(): raise ValueError('bad "batch"\\n\\u00e9')
        print(os.getpid()); input(); load()
    """
    child, link = ended(start, source, python=python)
    assert child.wait() == 1
    raised = uncaught(link)
    assert (raised.text, raised.uncaught) == ('ValueError: bad "batch"\n\u00e9', True)
    script = str(tmp_path / "program0.py")
    assert [frame[:3] for frame in raised.frames] == [(script, 3, "load"), (script, 4, "<module>")]
    assert link.facts.answer is None, "with no process group, there is no record to leave"


def test_an_exception_is_reported_though_a_thread_keeps_the_process_alive(python, start):
    source = """
        import os, threading; threading.Thread(target=threading.Event().wait).start()
        print(os.getpid()); input(); {}["lr"]
    """
    assert uncaught(ended(start, source, python=python)[1]).text == "KeyError: 'lr'"


@pytest.mark.parametrize(
    "show",
    ["sys.excepthook(*sys.exc_info())", "code.InteractiveInterpreter().runsource('1 / 0')"],
)
def test_an_exception_that_is_only_shown_is_not_reported(python, start, show):
    source = f"""
        import code, os, sys
        try: 1 / 0
        except ZeroDivisionError: {show}
        print(os.getpid()); input()
    """
    child, link = ended(start, source, python=python)
    assert child.wait() == 0
    link.read_exit_file()
    assert link.facts.uncaught is None


@pytest.mark.parametrize(
    ("error", "text"),
    [
        ("subprocess.CalledProcessError(2, 'ls')", "Command 'ls' returned non-zero exit status 2."),
        ("RuntimeError(KeyError(('lr', 1)))", "('lr', 1)"),
        ("type('E', (Exception,), {'__str__': lambda _: 'own'})('bad', object(), 3)", "bad, 3"),
    ],
)
def test_an_exceptions_text_is_made_without_the_jobs_code(python, start, error, text):
    source = f"import os, subprocess; print(os.getpid()); input(); raise {error}"
    assert uncaught(ended(start, source, python=python)[1]).text.partition(": ")[2] == text


CHILD = """
    import multiprocessing, os, sys, traceback
    def train(*_):
        try: {}["lr"]
        except KeyError: traceback.format_exc()
        print(os.getpid()); open(f"/proc/{os.environ['PARENT']}/fd/0").readline()
        raise ValueError("bad batch")
    if __name__ == "__main__":
        os.environ["PARENT"] = str(os.getpid())
        if sys.argv[1] == "torch":
            import torch; torch.multiprocessing.start_processes(train, start_method="fork")
        child = multiprocessing.get_context(sys.argv[1]).Process(target=train)
        child.start(); child.join(); print(child.exitcode)
"""


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_an_exception_that_ends_a_multiprocessing_child_is_reported(python, start, method):
    parent, link = ended(start, CHILD, method, python=python)
    assert uncaught(link).text == "ValueError: bad batch"
    assert parent.stdout.readline() == "1\n"
    assert "hangwatch_probe" not in parent.stderr.read()


@pytest.mark.heavy
def test_an_exception_that_torch_hands_to_the_parent_is_reported(start):
    parent, link = ended(start, CHILD, "torch")
    assert uncaught(link).frames[0].function == "train"
    assert "ValueError: bad batch" in parent.stderr.read()


def test_an_exception_hidden_by_a_stuck_teardown_is_found(start):
    source = """
        import os
        try: 1 / 0
        finally: print(os.getpid()); input(); input()
    """
    link = ended(start, source)[1]
    link.ask(Question.EXCEPTION)
    raised = until(lambda: link.facts.handling)
    assert (raised.text, raised.uncaught) == ("ZeroDivisionError: division by zero", False)


CRASH = """
    import ctypes, faulthandler, os, threading
    def d\u00e9code(): {crash}
    print(os.getpid()); input(); {run}
"""
ON_A_THREAD = "threading.Thread(target=d\u00e9code).start()"


@pytest.mark.parametrize(
    ("crash", "run", "number"),
    [
        ("os.abort()", "d\u00e9code()", signal.SIGABRT),
        ("ctypes.memset(0, 0, 1)", ON_A_THREAD, signal.SIGSEGV),
    ],
)
def test_a_crash_leaves_the_stack_of_its_thread(python, start, crash, run, number):
    child, link = ended(start, CRASH.format(crash=crash, run=run), python=python)
    assert (child.wait(), child.stderr.read()) == (-number, "")
    assert link.crashed_stack()[0][1:3] == (3, "d\u00e9code")


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_jobs_own_faulthandler_is_left_its_output(python, start, when):
    run = "faulthandler.is_enabled() or faulthandler.enable(); d\u00e9code()"
    environment = probed(**{"PYTHONFAULTHANDLER": "1"} if when == "before" else {})
    source = CRASH.format(crash="os.abort()", run=run)
    child, link = ended(start, source, python=python, env=environment)
    assert "Fatal Python error: Aborted" in child.stderr.read()
    assert (child.wait(), link.crashed_stack()) == (-signal.SIGABRT, [])


@pytest.mark.parametrize(
    "then", ["faulthandler.enable(open(os.devnull, 'w'))", "os.fork() and os._exit(os.wait()[1])"]
)
def test_a_handler_that_the_job_has_set_stays(python, start, then):
    source = f"""
        import faulthandler, os, signal
        signal.signal(signal.SIGABRT, lambda *_: print("handled", flush=True))
        print(os.getpid()); input(); {then}
        os.kill(os.getpid(), signal.SIGABRT)
    """
    child, _ = ended(start, source, python=python)
    assert (child.stdout.read(), child.wait()) == ("handled\n", 0)


def test_the_crash_of_a_fork_is_not_taken_for_its_parents(python, start):
    run = "os.fork() or d\u00e9code(); print(os.wait()[1] & 127)"
    child, link = ended(start, CRASH.format(crash="os.abort()", run=run), python=python)
    assert (int(child.stdout.read()), link.crashed_stack()) == (signal.SIGABRT, [])


def test_a_crash_on_a_native_thread_shows_the_thread_in_a_collective_or_the_main_one():
    def dump(*files):
        thread = 'Thread 0x7f (most recent call first):\n  File "{}", line ??? in f\n\n'
        return "Fatal Python error: Aborted\n\n" + "".join(map(thread.format, files))

    c10d, probe = "/torch/distributed/distributed_c10d.py", "/hangwatch_probe/server.py"
    assert crashed_stack(dump("logger.py", c10d, probe, "train.py"))[0].file == c10d
    assert crashed_stack(dump("logger.py", "train.py", probe))[0].file == "train.py"
    assert crashed_stack(dump()) == []
