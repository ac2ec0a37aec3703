"""Puts into words how the first rank to fail came to its end."""

import signal

from hangwatch_coordinator.catalog.errors import STALE_ADDRESS_ERROR
from hangwatch_coordinator.diagnosis.deaths.first_failure import is_in_collective
from hangwatch_coordinator.explain import phrases
from hangwatch_coordinator.explain.calls import describe_call
from hangwatch_coordinator.explain.explanation import Explanation
from hangwatch_coordinator.explain.wording import (
    duration,
    ranks_phrase,
    sentence,
    signal_name,
    size,
)
from hangwatch_coordinator.model.evidence import NEVER, Job, OomVerdict
from hangwatch_coordinator.model.findings import Crash, EarlyExit, NodeLoss, UncaughtException
from hangwatch_coordinator.model.stacks import user_frame_of

_SIGNAL_ADVICE: dict[int, tuple[str, str]] = {
    signal.SIGKILL: (
        "A person, a scheduler, or a daemon such as systemd-oomd or earlyoom sent it.",
        "Look in the scheduler's log and `journalctl` for that moment. A smaller batch will "
        "not help.",
    ),
    signal.SIGTERM: (
        "Something asked this one rank to stop, and not its launcher.",
        "Look in the scheduler's log and `journalctl` for that moment.",
    ),
    signal.SIGSEGV: (
        "Native code crashed.",
        "Run it under `hangwatch run`, or with PYTHONFAULTHANDLER=1, to get the exact line.",
    ),
    signal.SIGBUS: (
        "A file that it had mapped into memory was cut short or replaced, or its file system is "
        "full.",
        "Find what it maps (a dataset's cache, `mmap`, `np.memmap`), and who else writes to that.",
    ),
    signal.SIGABRT: (
        "Native code aborted: a C++ exception, a failed assertion, or NCCL's watchdog.",
        "Read the last lines of that rank's log.",
    ),
}
_FULL_SHM = (
    "/dev/shm is full: DataLoader workers pass their batches through it.",
    "Enlarge it (`--shm-size` in Docker, a `medium: Memory` emptyDir in Kubernetes), or use fewer "
    "workers.",
)
_SMALL_SHM = (
    "/dev/shm is so small that a batch can fill it between two readings. Otherwise, a file that "
    "the worker had mapped was cut short.",
    _FULL_SHM[1],
)
_MISMATCH = (
    "It aborted inside a collective. gloo does that when the ranks pass tensors of different "
    "sizes, and the rank that aborts need not be the one that is wrong.",
    "Make every rank pass that call the same shape and dtype. Pad what depends on the data.",
)
_STALE_STORE = (
    "This is a restart, and torchrun keeps its store from one attempt to the next. A rank read the "
    "address of a dead peer from it. The script is not at fault.",
    "Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, and with `--standalone` or "
    "`--rdzv-backend c10d` in place of `--master-port`.",
)
_NEARLY_FULL = 0.8
_SMALL_SHM_BYTES = 1 << 30


def explain_crash(finding: Crash, job: Job) -> Explanation:
    first, dead = finding.culprits[0], finding.exit
    number, named = first.rank.rank, phrases.who([first.rank])
    if finding.is_worker:
        named = f"DataLoader worker {dead.pid} of {named}"
    if dead.code is None:
        result = Explanation(
            sentence(
                f"{named} ended first. This kernel does not tell its exit status; Linux 6.15 and "
                "newer do"
            ),
            [sentence(f"not an OOM kill: {dead.oom_proof}")] if dead.oom is OomVerdict.NO else [],
            next=[f"Read rank {number}'s log, and the launcher's last lines for its exit code."],
        )
    elif dead.code < 0:
        result = _explain_signal(finding, named, -dead.code)
    else:
        result = Explanation(
            sentence(f"{named} failed first, with exit code {dead.code}"),
            next=[
                f"Read rank {number}'s log: the other ranks' errors follow from it. "
                "`hangwatch run` shows an exception here."
            ],
        )
    if first.frame and dead.stack_at > NEVER and not dead.stack_is_exact:
        age = duration(dead.at - dead.stack_at)
        result.observed.append(
            f"Its last stack, at {first.frame.place}, was taken {age} before the end."
        )
    return result


def _explain_signal(finding: Crash, named: str, number: int) -> Explanation:
    dead, memory = finding.exit, finding.memory
    summary, observed = sentence(f"{named} was killed by {signal_name(number)}"), []
    likely, todo = _SIGNAL_ADVICE.get(number, ("", "Read the last lines of that rank's log."))
    if number == signal.SIGKILL:
        if dead.oom is OomVerdict.NO:
            summary += " It was not the kernel's OOM killer."
        else:
            likely = "Either the OOM killer or another process sent it."
        observed.append(sentence(dead.oom_proof or "no OOM evidence could be read"))
        if memory:
            used, limit = size(memory.used_bytes), size(memory.limit_bytes)
            observed.append(f"{used} of {limit} ({memory.scope}) was in use.")
    if number == signal.SIGBUS and memory and memory.shm_size_bytes:
        used, limit = size(memory.shm_used_bytes), size(memory.shm_size_bytes)
        observed.append(f"/dev/shm held {used} of {limit} at the last reading.")
        if memory.shm_used_bytes > _NEARLY_FULL * memory.shm_size_bytes:
            likely, todo = _FULL_SHM
        elif finding.is_worker and memory.shm_size_bytes <= _SMALL_SHM_BYTES:
            likely, todo = _SMALL_SHM
    if dead.stack_is_exact and (frame := user_frame_of(dead.stack)):
        summary += f" It was in {phrases.call_of(dead.stack)} at {frame.place}."
        todo = (
            f"Look at {frame.place}, and the last lines of that rank's log."
            if number == signal.SIGSEGV
            else todo
        )
    if is_in_collective(dead):
        likely, todo = _MISMATCH
        observed += [
            sentence(
                f"the last collective of {ranks_phrase(ranks)} was "
                f"{describe_call(call)}{phrases.at(user_frame_of(call.site))}"
            )
            for call, ranks in finding.peer_calls[:2]
        ]
    return Explanation(summary, observed, [likely] if likely else [], [todo])


def explain_exception(finding: UncaughtException, job: Job) -> Explanation:
    rank, _, frame = finding.culprits[0]
    summary = sentence(f"{phrases.who([rank])} failed first, with an exception{phrases.at(frame)}")
    summary += f" {finding.failure.text}"
    if job.attempt and STALE_ADDRESS_ERROR.search(finding.failure.text):
        likely, todo = _STALE_STORE
        return Explanation(summary, likely=[likely], next=[todo])
    return Explanation(
        summary,
        next=[f"Fix the exception{phrases.at(frame)}. The other ranks' errors follow from it."],
    )


def explain_early_exit(finding: EarlyExit, job: Job) -> Explanation:
    leavers = phrases.who([culprit.rank for culprit in finding.culprits])
    return Explanation(
        sentence(
            f"{leavers} exited with code 0 before the others were done, and rank "
            f"{finding.first_failed.rank} then failed"
        ),
        likely=[
            "It ran out of data, stopped early or swallowed an exception, and its peers lost their "
            "connection to it."
        ],
        next=["Read the end of its log. Have all ranks stop at the same step."],
    )


def explain_node_loss(finding: NodeLoss, job: Job) -> Explanation:
    return Explanation(
        f"Node {finding.node.name} fell silent, agent included, just before rank "
        f"{finding.first_failed.rank} failed. That it took the job down is inferred.",
        next=["Check whether the node or its container went down, and why."],
    )
