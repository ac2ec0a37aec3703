"""The rows for the lines in which a scheduler or a launcher says what ended the job."""

from hangwatch_coordinator.catalog.errors.rows import (
    BAD_MACHINE,
    BAD_SETUP,
    PREEMPTED,
    SETUP_THAT_MAY_PASS,
    Answer,
)
from hangwatch_coordinator.catalog.errors.signals import HANGUP
from hangwatch_coordinator.model.errors import ErrorKind, KnownError, Source
from hangwatch_coordinator.model.terms import FaultOf, Retry

_STOPPED = FaultOf.SCHEDULER, Retry.UNKNOWN
_CANCELLED = r"\*\*\* .* CANCELLED AT .*"
_SLURM = (" CANCELLED AT ",)
_SIGNAL = (" death signal", " got signal: ")
_MORE_TIME = (
    "Resume from the last checkpoint, or ask for more time. If its last output is much older than "
    "its end, it hung: `hangwatch run` shows where."
)
_RESUBMIT = "Nothing is wrong with the job. Submit it again, to resume from its last checkpoint."


def _state(name: str) -> str:
    """Return the pattern for a job's state, as sacct, scontrol and seff print it."""
    return rf"|\b{name}[A-Z]*\+? +\d+:\d+|State(?:=|: ){name}"


def _ending(
    pattern: str,
    triggers: tuple[str, ...],
    kind: ErrorKind,
    answer: Answer,
    cause: str,
    advice: str = "",
) -> KnownError:
    return KnownError(Source.LOG_LINE, pattern, kind, cause, advice, *answer, triggers=triggers)


# These two are also concluded from other lines than their own, such as a launcher's traceback.
OUT_OF_MEMORY = _ending(
    r"Detected \d+ oom.kill event|exceeded memory limit \(\d+ > \d+\), being"
    r"|[Rr]eason\W+OOMKilled|OOMKilled\W+true|\d/\d +OOMKilled|PBS: job killed: v?mem"
    r"|TERM_MEMLIMIT: job killed|Exceeded job memory limit(?! at some)" + _state("OUT_OF_ME"),
    ("kill event", " memory limit", "OOMKilled", "PBS: job killed", "TERM_MEMLIMIT", "OUT_OF_ME"),
    ErrorKind.OUT_OF_MEMORY,
    BAD_SETUP,
    "A process of the job was killed for lack of host memory.",
    "Ask for more memory, or run the job under `hangwatch run`, which shows who takes it and how.",
)
SIGNALLED = _ending(
    r"Received \S+ death signal|SignalException: Process \d+ got signal",
    _SIGNAL,
    ErrorKind.TOLD_TO_STOP,
    _STOPPED,
    "The job was told to stop by a signal.",
)

NOT_STARTED = (
    _ending(
        r"error: (?:Task launch for \S+ failed|Unable to (?:create (?:job )?step"
        r"|allocate resources))",
        ("error: Task launch for", "srun: error: Unable to"),
        ErrorKind.SCHEDULED_END,
        _STOPPED,
        "Slurm could not start the job's tasks.",
        "Read the reason in srun's line. Check that the step asks for no more than the job was "
        "given.",
    ),
    _ending(
        r"error: execve\(\): [\w.-]+: No such file",
        ("error: execve(): ",),
        ErrorKind.SCHEDULED_END,
        BAD_SETUP,
        "Slurm did not find the job's program in PATH.",
        "Activate the job's environment before srun, or give the program's whole path.",
    ),
    _ending(
        r"error: execve\(\): ",
        ("error: execve(): ",),
        ErrorKind.SCHEDULED_END,
        SETUP_THAT_MAY_PASS,
        "Slurm could not run the job's program on a node.",
        "Check that the file in that line is there on every node, and is executable.",
    ),
)
"""After these, no signal ended the job: its program never ran."""

ROWS = (
    OUT_OF_MEMORY,
    _ending(
        r"(?:error: Node failure on|Killing (?:JobId|job_id).{1,40} on failed node"
        r"|requeue .{1,40} due to failure of node) (?P<nodes>[\w.,\[\]-]+)"
        rf"|{_CANCELLED}NODE FAILURE" + _state("NODE_FAIL"),
        (*_SLURM, "Node failure on", " on failed node ", "to failure of node ", "NODE_FAIL"),
        ErrorKind.NODE_FAILURE,
        BAD_MACHINE,
        "Slurm ended the job because a node failed.",
        "`sinfo -R` shows which nodes are down, and why.",
    ),
    _ending(
        _CANCELLED + "TIME LIMIT|Time limit exhausted for JobId" + _state("TIMEOUT"),
        (*_SLURM, "Time limit exhausted", " TIMEOUT", "=TIMEOUT"),
        ErrorKind.SCHEDULED_END,
        PREEMPTED,
        "Slurm ended the job at its time limit.",
        _MORE_TIME,
    ),
    _ending(
        _CANCELLED + "PREEMPTION" + _state("PREEMPTED"),
        (*_SLURM, "PREEMPTED"),
        ErrorKind.SCHEDULED_END,
        PREEMPTED,
        "Slurm preempted the job.",
        _RESUBMIT,
    ),
    _ending(
        _CANCELLED + "JOB REQUEUE",
        _SLURM,
        ErrorKind.SCHEDULED_END,
        PREEMPTED,
        "Slurm ended the job to requeue it.",
        "Slurm starts it again by itself.",
    ),
    _ending(
        r"PBS: job killed: walltime|TERM_RUNLIMIT: job killed",
        ("PBS: job killed", "TERM_RUNLIMIT"),
        ErrorKind.SCHEDULED_END,
        PREEMPTED,
        "The scheduler ended the job at its time limit.",
        _MORE_TIME,
    ),
    *NOT_STARTED,
    _ending(
        r"The node was low on resource: |ephemeral local storage usage exceeds"
        r"|exceeded its local ephemeral|Usage of EmptyDir volume \S+ exceeds",
        ("low on resource", "ephemeral local", "local ephemeral", "Usage of EmptyDir"),
        ErrorKind.SCHEDULED_END,
        SETUP_THAT_MAY_PASS,
        "Kubernetes evicted the pod, for lack of memory or local disk space.",
        "Request as much of that resource as the pod uses, and write large files to a volume.",
    ),
    _ending(
        r"Preempted by .{1,200} on node|Preempted in order to admit|PreemptionByScheduler"
        r"|[Pp]reempt(?:ed|ing) to accommodate a|imminent node shutdown|EvictionByEvictionAPI",
        ("Preempt", "preempting to", "imminent node shutdown", "EvictionByEvictionAPI"),
        ErrorKind.SCHEDULED_END,
        PREEMPTED,
        "Kubernetes took the pod's node away from it.",
        _RESUBMIT,
    ),
    _ending(
        r"(?:Job was active|on the node) longer than (?:the )?specified deadline",
        ("specified deadline",),
        ErrorKind.SCHEDULED_END,
        PREEMPTED,
        "Kubernetes ended the job at its deadline.",
        "Resume from the last checkpoint, or raise `activeDeadlineSeconds`.",
    ),
    _ending(
        _CANCELLED, _SLURM, ErrorKind.TOLD_TO_STOP, _STOPPED, "The job was cancelled through Slurm."
    ),
    _ending(
        r"Received (?:1|\S*SIGHUP) death signal|SignalException: Process \d+ got signal: 1\b",
        _SIGNAL,
        ErrorKind.TOLD_TO_STOP,
        PREEMPTED,
        f"The job was ended by SIGHUP. {HANGUP.cause}",
        HANGUP.advice,
    ),
    SIGNALLED,
)
