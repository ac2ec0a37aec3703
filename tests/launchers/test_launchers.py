"""Real jobs under real launchers, watched by the installed commands."""

import os
import signal
from contextlib import ExitStack

import pytest

from launchers.cases import CASES, FRAMEWORK_CASES, LAUNCHER_CASES, Case
from launchers.launch import free_port, launch, missing_part
from launchers.observer import Observer, pids_of

pytestmark = pytest.mark.timeout(400)

UNDER_RUN = [*dict.fromkeys(["mp_spawn", "srun", *(case.name for case in FRAMEWORK_CASES)])]
BESIDE_AN_AGENT = [*(case.name for case in LAUNCHER_CASES), "lightning_log"]
HEALTHY = {
    "torchrun": Case("torchrun", "healthy.py plain", 0),
    "lightning": Case("lightning", "healthy.py lightning", 0, "python"),
    "mp_spawn": Case("mp_spawn", "healthy.py spawn", 0, "python"),
}


def cases(names, *, by_default=(), in_ci=()):
    """Mark all but a few cases as left out of the default suite, and most as left out of CI too."""
    marks = dict.fromkeys(by_default, ()) | dict.fromkeys(in_ci, pytest.mark.heavy)
    rest = (pytest.mark.heavy, pytest.mark.every_launcher)
    return [pytest.param(name, marks=marks.get(name, rest)) for name in names]


def installed(name):
    if part := missing_part(CASES[name]):
        pytest.skip(f"needs `tests/launchers/setup.sh {part}`")
    return CASES[name]


def thresholds(case):
    return ["--stall-after=8"] if case.kind == "stall" else []


def catch(observer, case, job):
    ranks = job.wait_for_ranks()
    return observer.assert_catches(case, ranks, {process.pid for process in job.processes()})


@pytest.mark.parametrize("name", cases(UNDER_RUN, by_default=["lightning_log"]))
def test_run_names_the_rank_and_the_line(name, tmp_path):
    case, observer = installed(name), Observer(tmp_path)
    # srun starts one `hangwatch run` for each rank, and they have to find each other.
    shared = [f"--coordinator=127.0.0.1:{free_port()}", "--serve"] if name == "srun" else []
    # DeepSpeed then has to compile an extension first: a long pause, and no hang.
    fresh = {"TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")}
    with launch(case, tmp_path, observer.run(*shared, *thresholds(case)), fresh) as job:
        incident = catch(observer, case, job)
        assert os.listdir(observer.state_dir / "incidents") == [incident["id"]]


@pytest.mark.parametrize("name", cases(BESIDE_AN_AGENT, in_ci=["torchrun_restarted"]))
def test_a_plain_agent_names_the_rank_and_the_line(name, tmp_path):
    case, observer = installed(name), Observer(tmp_path)
    with observer.agent(*thresholds(case)), launch(case, tmp_path) as job:
        incident = catch(observer, case, job)
    assert incident["attempt"] == (1 if case.launcher == "torchrun_restarts" else 0)


@pytest.mark.parametrize("ending", ["finish", "ctrl_c", "sigint", "sigterm"])
@pytest.mark.parametrize("name", cases(HEALTHY, in_ci=["torchrun"]))
def test_a_job_that_finishes_or_is_told_to_stop_raises_no_incident(name, ending, tmp_path):
    observer = Observer(tmp_path)
    with ExitStack() as stack:
        # Lightning takes SIGTERM quietly and its ranks then part badly. Only `run` sees why.
        wrapper = observer.run() if (name, ending) == ("lightning", "sigterm") else []
        if not wrapper:
            stack.enter_context(observer.agent())
        job = stack.enter_context(launch(HEALTHY[name], tmp_path, wrapper))
        ranks = job.wait_for_ranks()
        pids = {process.pid for process in job.processes()}

        def states():
            return [(found["state"], pids_of(found)) for found in observer.jobs(pids)]

        observer.until(lambda: states() == [("running", ranks)])
        [watched] = observer.jobs(pids)
        if ending == "finish":
            (tmp_path / "finish").touch()
        elif ending == "ctrl_c":
            os.killpg(job.process.pid, signal.SIGINT)
        else:
            job.process.send_signal(signal.Signals[ending.upper()])
        if (name, ending) == ("mp_spawn", "sigint"):  # The parent just waits for its ranks.
            observer.until(lambda: "KeyboardInterrupt" in job.log.read_text())
            (tmp_path / "finish").touch()
        over = ([("finished", ranks)], [("failed", ranks)], [])
        observer.until(lambda: states() in over)
        assert [incident["summary"] for incident in observer.incidents([watched["id"]])] == []
        assert states() != [("failed", ranks)]
