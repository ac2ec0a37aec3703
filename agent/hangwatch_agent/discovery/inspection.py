"""Reads what /proc and its stack say about a process that may be a rank."""

import os
import re

import psutil

from hangwatch_agent.discovery.launchers import LAUNCHERS, launcher_of_title
from hangwatch_agent.discovery.model import (
    Inspection,
    StackHints,
)
from hangwatch_agent.linux import procfs
from hangwatch_agent.linux.environment import current_environment
from hangwatch_agent.probe.client import ProbeLink
from hangwatch_agent.stacks import pyspy
from hangwatch_proto.formats.process_names import DATA_WORKER_NAME

_PROBE_ANSWER_S = 0.2
"""After this long py-spy is used, as a process that loads a library holds the GIL."""
_PYTHON = re.compile(r"(?:python|pypy)[\d.]*[a-z]?(?: \(deleted\))?$")
_BACKEND_THREADS = ("pt_gloo_runloop", "gloo_tcp_loop", "pt_nccl", "NCCL ")
_STORE_THREAD = "pt_tcpstore"
_RANK_VARIABLES = {"LOCAL_RANK", *(each.variables.rank for each in LAUNCHERS if each.variables)}
_LAUNCHER_PROGRAMS = {program for launcher in LAUNCHERS for program in launcher.programs}
_LAUNCHER_NAMES = {name for launcher in LAUNCHERS for name in launcher.process_names}
_OWN_PROGRAMS = {"hangwatch", "hangwatch-agent", "hangwatch-coordinator"}
_HELPERS = re.compile(
    r"/compile_worker/__main__\.py$|/hangwatch_agent/gpu/nvml\.py$"
    r"|^multiprocessing\.(?:resource|semaphore)_tracker$"
    r"|^(?:wandb|tensorboard|jupyter|jupyterlab)(?:\.(?!py$)\w+)*$"
    r"|(?:^|/)(?:wandb|tensorboard|jupyter(?:-[a-z]+)?|pip[\d.]*|conda)$"
    r"|(?:^|/)ray/_private/workers/\w+\.py$|^ray::IDLE"
)
"""Programs that carry a rank's variables and are no ranks, or not yet."""
_NOTEBOOK_KERNEL = re.compile(
    r"^ipykernel(?:_launcher)?(?:\.(?!py$)\w+)*$|/ipykernel_launcher\.py$"
)
"""It is no rank either, but its forks may be, as under accelerate's `notebook_launcher`."""


def inspect(pid: int, stat: procfs.Stat, earlier: Inspection | None) -> Inspection:
    """Read what a process is. What `earlier` found stays true unless it is now another program."""
    try:
        process = psutil.Process(pid)
        is_python = bool(_PYTHON.match(os.path.basename(os.readlink(f"/proc/{pid}/exe"))))
        if not is_python and stat.threads < 3:
            return Inspection(False)
        environment, arguments = process.environ(), process.cmdline()
        uid = process.uids().real
    except psutil.Error as error:
        raise OSError(str(error)) from None
    if not is_python and not any(name in environment for name in _RANK_VARIABLES):
        return Inspection(False)
    launcher = launcher_of_title("".join(arguments[:1]))
    title = re.findall(launcher.title, arguments[0])[0] if launcher.title else ""
    arguments = [title] if title else arguments
    before = earlier if earlier and earlier.arguments == arguments else Inspection(False)
    program, threads = launcher.job_name or program_of(arguments), procfs.thread_names(pid).values()
    found = Inspection(
        is_python=is_python or before.is_python,
        uid=uid,
        program=program,
        arguments=arguments,
        environment=environment,
        network=os.stat(f"/proc/{pid}/ns/net").st_ino,
        has_backend=before.has_backend
        or any(name.startswith(_BACKEND_THREADS) for name in threads),
        has_torch=before.has_torch,
        has_mpi=before.has_mpi,
        is_launcher=stat.name in _LAUNCHER_NAMES
        or os.path.basename(program) in _LAUNCHER_PROGRAMS | _OWN_PROGRAMS,
        is_helper=_is_helper(program, stat),
        is_multiprocessing_child=(stat.is_fork and not launcher.job_name)
        or "multiprocessing.spawn" in program,
        title=title,
        hosts_store=any(name.startswith(_STORE_THREAD) for name in threads),
    )
    if not (found.has_torch or found.is_launcher or found.is_helper):
        maps = procfs.read_text(f"/proc/{pid}/maps")
        found.is_python |= "/libpython" in maps
        found.has_torch, found.has_mpi = "/libtorch" in maps, "/libmpi" in maps
    if title and found.has_torch:
        found.environment = current_environment(pid) or before.environment or environment
    return found


def _is_helper(program: str, stat: procfs.Stat) -> bool:
    is_kernel = bool(_NOTEBOOK_KERNEL.search(program)) and not stat.is_fork
    return is_kernel or stat.name == DATA_WORKER_NAME or bool(_HELPERS.search(program))


def program_of(arguments: list[str]) -> str:
    """Return the script, the module after -m, or the multiprocessing module that -c imports."""
    words = iter(arguments[1:])
    for word in words:
        if word in ("-W", "-X", "--check-hash-based-pycs"):
            next(words, "")
        elif option := re.fullmatch(r"-[A-VYZabd-ln-z]*([mc])(.*)", word, re.S):
            value = option[2] or next(words, "")
            if option[1] == "m":
                return value
            module = re.match(r"from (multiprocessing\.\w+) import", value)
            return module[1] if module else "python"
        elif word == "-" or re.match(r"--\w", word):
            break  # What follows are the program's own arguments, which may be secret.
        elif not word.startswith("-"):
            return word
    # A process that has rewritten its title. The rest may be anything.
    return "".join(arguments[:1]).partition(" ")[0]


def read_hints(pid: int, probe: ProbeLink | None) -> StackHints:
    """Search the integers on a process's stacks for its rank. Raises StackError."""
    found = StackHints()
    dump = probe and probe.dump(_PROBE_ANSWER_S)
    threads = dump.threads[::-1] if dump else pyspy.dump(pid)  # The main thread comes last.
    for frame in (frame for thread in threads for frame in thread.frames):
        integers = frame.integers
        found.is_importing |= frame.file.startswith("<frozen importlib")
        if frame.file.endswith("torch/multiprocessing/spawn.py"):
            if frame.function == "_wrap" and found.spawn_index is None:
                found.spawn_index = integers.get("i")
            found.spawn_count = integers.get("nprocs", found.spawn_count)
        rank = integers.get("global_rank", integers.get("rank", -1))
        # Inside a library, these may describe a subgroup: the outermost frame wins.
        if 0 <= rank < integers.get("world_size", 0):
            found.rank, found.world_size = rank, integers["world_size"]
    return found
