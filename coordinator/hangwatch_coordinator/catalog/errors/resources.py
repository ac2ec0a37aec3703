"""The rows for what a node can run out of: disks, /dev/shm, memory, descriptors and ports."""

from hangwatch_coordinator.catalog.errors.peers import WORKER
from hangwatch_coordinator.catalog.errors.rows import (
    BAD_SETUP,
    NCCL_WARNING,
    OUTAGE_THAT_MAY_LAST,
    SETUP_THAT_MAY_PASS,
    TYPE,
    UNKNOWN,
    row,
)

ENLARGE_SHM = (
    "Enlarge /dev/shm (`--shm-size` in Docker, a `medium: Memory` emptyDir in Kubernetes), or use "
    "fewer workers."
)
_FREE_SPACE = (
    "Check the free space and the quota where that line writes, on that rank's node. Do not use "
    "the file or checkpoint that was being written."
)

SHM_IS_FULL = "/dev/shm is full: DataLoader workers pass their batches through it."

WORKER_BUS_ERROR = row(
    rf"{WORKER}is killed by signal: (?P<signal>Bus(?: error|$))",
    BAD_SETUP,
    SHM_IS_FULL,
    ENLARGE_SHM,
    triggers=("signal: Bus",),
)
LATE_BUS_ERROR = row(
    WORKER_BUS_ERROR.pattern,
    SETUP_THAT_MAY_PASS,
    "A DataLoader's worker had a bus error, though earlier batches had fitted. /dev/shm filled up "
    "later, or a file that the worker had mapped became unreadable.",
    f"Check the file system of any dataset that is mapped into memory. {ENLARGE_SHM}",
)
"""The same error after a log has shown steps. The text alone never leads to this row."""

ROWS = (
    row(
        r"Error while creating shared memory segment|failed to extend /dev/shm/nccl"
        r"|Call to posix_fallocate failed",
        BAD_SETUP,
        "NCCL could not get shared memory: /dev/shm is too small.",
        "Enlarge /dev/shm (`--shm-size` or `--ipc=host` in Docker, a `medium: Memory` emptyDir in "
        "Kubernetes). NCCL_SHM_DISABLE=1 avoids it, but is slower.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"Error while attaching to shared memory segment",
        SETUP_THAT_MAY_PASS,
        "NCCL could not open another rank's shared memory. That rank had failed, /dev/shm is too "
        "small, or the ranks do not share it.",
        "Read the other ranks' logs. Enlarge and share /dev/shm (`--ipc=host` in Docker), or try "
        "NCCL_CUMEM_HOST_ENABLE=0.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"(?:shared memory|</torch_|/dev/shm).*No space left on device"
        r"|unable to write to file </torch_",
        BAD_SETUP,
        SHM_IS_FULL,
        ENLARGE_SHM,
        triggers=("</torch_",),
    ),
    WORKER_BUS_ERROR,
    row(
        r"insufficient shared memory \(shm\)",
        SETUP_THAT_MAY_PASS,
        "A DataLoader's worker had a bus error. Usually /dev/shm is full. Otherwise, a file that "
        "it had mapped became unreadable.",
        ENLARGE_SHM,
        triggers=("shared memory (shm)",),
    ),
    row(
        r"No space left on device|[Dd]isk quota exceeded|Not enough disk space|OutOfDiskError",
        BAD_SETUP,
        "A disk is full, or its quota is used up.",
        _FREE_SPACE,
        triggers=("[Errno 28]", "[Errno 122]"),
    ),
    row(
        r"unable to (?:open shared memory object|mmap .*</torch_)(?!.*(?:Too many|allocate memory))"
        r"|(?i:(?:creat|allocat)\w+ shared memory|shared memory manager)|torch_shm_manager at",
        SETUP_THAT_MAY_PASS,
        "The job could not get shared memory. /dev/shm is too small, or the process has as many "
        "files open as it may.",
        f"{ENLARGE_SHM} Raise `ulimit -n` too.",
    ),
    row(
        r"PytorchStreamWriter failed writing|inline_container\S* \. ?unexpected pos",
        SETUP_THAT_MAY_PASS,
        "torch could not write a file to its end, which usually means that a disk is full.",
        _FREE_SPACE,
    ),
    row(
        r"Too many open files|received 0 items of ancdata",
        BAD_SETUP,
        "The process has as many files open as it may. Each tensor that is kept from a "
        "DataLoader's worker holds one.",
        "Raise `ulimit -n`, or call `torch.multiprocessing.set_sharing_strategy('file_system')`. "
        "Copy what you keep from a batch.",
        triggers=(*NCCL_WARNING, "[Errno 24]"),
    ),
    row(
        r"ibv_(?:reg_\w+|create_[cq][qp]) failed.*Cannot allocate memory",
        BAD_SETUP,
        "InfiniBand could not pin memory, because the limit on locked memory is too low.",
        "Set `ulimit -l unlimited` for the ranks (`--ulimit memlock=-1` in Docker, "
        "PropagateResourceLimitsExcept=MEMLOCK in Slurm).",
        triggers=NCCL_WARNING,
    ),
    row(
        rf"{TYPE}_?(?:Array)?MemoryError|DefaultCPUAllocator: (?:can't allocate|not enough) memory"
        r"|Cannot allocate memory|std::bad_alloc|killed due to the node running low on memory"
        r"|paging file is too small|ObjectStoreFullError"
        r"|[1-9]\d* Workers \(tasks / actors\) killed due to memory pressure",
        BAD_SETUP,
        "The job needs more host memory than it can get.",
        "Ask for more memory, use fewer DataLoader workers, or load less at once.",
    ),
    row(
        r"can't start new thread|pthread_create failed|[Tt]hread creation failed"
        r"|fork: (?:retry: )?Resource temporarily unavailable",
        SETUP_THAT_MAY_PASS,
        "The user or the container has as many threads as it may.",
        "Raise `ulimit -u` or the container's limit on pids, or lower OMP_NUM_THREADS and the "
        "number of workers.",
    ),
    row(
        r"server socket has failed to listen|[Aa]ddress already in use|EADDRINUSE",
        SETUP_THAT_MAY_PASS,
        "The port is taken, by another job or by what is left of an earlier one.",
        "Choose another port (`--master-port`, or `--standalone` on one node), or end the process "
        "that `ss -ltnp` shows on it.",
    ),
    row(
        r"Stale (?:NFS )?file handle|Transport endpoint is not connected: |transport endpoint "
        r"shutdown|Remote I/O error",
        OUTAGE_THAT_MAY_LAST,
        "A shared file system failed, or another node replaced a file that was open here.",
        "Check the mount on that node, and retry. Keep caches that all ranks write, such as "
        "TRITON_CACHE_DIR, on a local disk.",
    ),
    row(
        r"No locks available|File too large|File name too long|AF_UNIX path too long"
        r"|\[Errno (?:18|38|95)\]|database is locked",
        SETUP_THAT_MAY_PASS,
        "The file system does not allow what the job did there. Shared ones often limit locks, "
        "links, names and sizes.",
        "Put that path, or the cache or TMPDIR that holds it, on a local disk and under a short "
        "name.",
    ),
    row(
        r"Input/output error",
        UNKNOWN,
        "A disk or a shared file system failed to read or write, or the job's terminal closed.",
        "Look in `dmesg` on that node, and check the mount that the line uses.",
    ),
)
