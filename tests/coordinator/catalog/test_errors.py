"""The table of errors, which live jobs and logs share."""

import re

import pytest

from hangwatch.watching import exception_patterns
from hangwatch_agent.base.known_phrases import keep_known_phrases
from hangwatch_coordinator.catalog.errors import (
    ERRORS,
    UNKNOWN_ERROR,
    error_of_chain,
    find_error,
    kind_of_exception,
)
from hangwatch_coordinator.model.errors import Circumstance, ErrorKind, Source

CANCELLED = "error: *** JOB 1 ON n1 CANCELLED AT 2026-12-06T18:45:00"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("KeyError: 'label'", ErrorKind.OWN),
        ("RuntimeError: [gloo] Connection closed by peer [10.0.0.1]:5", ErrorKind.LOST_PEER),
        ("RuntimeError: NCCL error\nncclRemoteError: remote process exited", ErrorKind.LOST_PEER),
        ("DistBackendError: NCCL communicator was aborted on rank 1", ErrorKind.LOST_PEER),
        ("ConnectionResetError: Connection reset by peer", ErrorKind.OTHER_LOST_CONNECTION),
        ("RuntimeError: Timed out waiting 2000ms for recv operation", ErrorKind.TIMED_OUT),
        ("DistNetworkError: The client socket has timed out after 60s", ErrorKind.TIMED_OUT),
        ("ReadTimeout: HTTPSConnectionPool: Read timed out", ErrorKind.OTHER_TIMEOUT),
        ("DistNetworkError: The server socket has failed to listen", ErrorKind.OWN),
        ("RuntimeError: Detected mismatch between collectives on ranks", ErrorKind.CALLS_DIFFER),
        ("KeyboardInterrupt", ErrorKind.INTERRUPTED),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ", ErrorKind.OWN),
    ],
)
def test_an_exception_tells_whether_its_rank_failed_by_itself(text, kind):
    assert kind_of_exception(text) is kind


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (f"{CANCELLED} DUE TO NODE FAILURE, SEE SLURMCTLD LOG ***", ErrorKind.NODE_FAILURE),
        (f"{CANCELLED} DUE TO TIME LIMIT ***", ErrorKind.SCHEDULED_END),
        (f"{CANCELLED} ***", ErrorKind.TOLD_TO_STOP),
        ("error: Detected 1 oom_kill event in StepId=7.0", ErrorKind.OUT_OF_MEMORY),
        ("Killing JobId=7 on failed node n1", ErrorKind.NODE_FAILURE),
        ("requeue job JobId=7 due to failure of node n1", ErrorKind.NODE_FAILURE),
        ("Preempted to accommodate a workload (UID: 7)", ErrorKind.SCHEDULED_END),
        ("default-scheduler: preempting to accommodate a higher priority", ErrorKind.SCHEDULED_END),
        ("Time limit exhausted for JobId=7", ErrorKind.SCHEDULED_END),
        ("7.batch  batch  OUT_OF_ME+  0:125", ErrorKind.OUT_OF_MEMORY),
    ],
)
def test_a_line_tells_what_ended_the_job(line, kind):
    error = find_error(Source.LOG_LINE, line).error
    assert error.kind is kind
    assert any(trigger in line for trigger in error.triggers)


@pytest.mark.parametrize(
    "line", ["slurmstepd: Exceeded job memory limit at some point.", "store TIMEOUT: 0:30:00"]
)
def test_a_line_that_only_resembles_an_ending_is_none(line):
    assert find_error(Source.LOG_LINE, line).error is UNKNOWN_ERROR


ANSWERS = {
    "code no": [
        "RuntimeError: result type Float can't be cast to the desired output type Long",
        "RuntimeError: Expected a 'cuda' device type for generator but found 'cpu'",
        "RuntimeError: Unknown model (tiny)",
        "RuntimeError: Lightning can't create new processes if CUDA is already initialized.",
        "Exception: the name is not valid",
        "InstantiationException: 'Model' object has no attribute 'head'",
        "einops.EinopsError: Error while processing a pattern",
        "AssertionError: No inf checks were recorded for this optimizer.",
        "KeyError: 'label'",
        "TypeError: wait() got an unexpected keyword argument 'timeout'",
        "ValueError: too many values to unpack (expected 2)",
        "ValueError: optimizer got an empty parameter list",
        "ValueError: Expected input batch_size (32) to match target batch_size (16).",
        "ValueError: The model did not return a loss from the inputs",
        "ValueError: Some specified arguments are not used by the HfArgumentParser",
        "ValueError: The truth value of an array with more than one element is ambiguous.",
        "AssertionError: assert len(a) == len(b)",
        "ray.exceptions.RayTaskError(KeyError): ray::Actor.fit()",
        "InductorError: IndexError: list index out of range",
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x3 and 5x6)",
        "RuntimeError: Expected to have finished reduction in the prior iteration",
        "RuntimeError: batch_size must be positive",
        "RuntimeError: CUDA error: device-side assert triggered",
    ],
    "code unknown": [
        "AssertionError",
        "AssertionError: found NaNs in the loss",
        "ValueError: matrix contains invalid numeric entries",
        "ValueError: Expected loc to satisfy the constraint Real(), but found invalid values",
        "RuntimeError: all elements of input should be between 0 and 1",
        "OverflowError: cannot convert float infinity to integer",
        "RuntimeError: disagreement between rank0 and rank7",
        "ValueError: the loss is nan",
        "ValueError: bad batch",
        "ValueError: could not convert string to float: ''",
        "ValueError: invalid literal for int() with base 10: 'seven'",
        "ValueError: empty range for randrange() (0, 0, 0)",
        "ValueError: need at least one array to stack",
        "NCCL WARN Message truncated : received 1024 bytes instead of 8",
        "NCCL WARN NET/Socket : peer 10.0.0.2<5> message truncated : receiving 9 bytes instead of",
        "FloatingPointError: Minimum loss scale reached (0.0001).",
        "OSError: [Errno 39] Directory not empty: 'tmp-500' -> 'step-500'",
        "Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x7f",
    ],
    "setup no": [
        "RuntimeError: Current CUDA Device does not support bfloat16.",
        "RuntimeError: Failed to import a.b because of the following error: undefined name",
        "ValueError: 4 GiB KV cache is needed, which is larger than the available KV cache memory",
        "ValueError: numpy.dtype size changed, may indicate binary incompatibility.",
        "RuntimeError: launcher 'pdsh' not installed.",
        "RuntimeError: Triton Error [CUDA]: device kernel image is invalid",
        "yaml.scanner.ScannerError: mapping values are not allowed here",
        "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory",
        "DistBackendError: NCCL error Last error: Multiple Ranks are using the same GPU/Partition",
        "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a (size 9)",
        "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
        "OSError: [Errno 122] Disk quota exceeded",
        "RuntimeError: received 0 items of ancdata",
        "RuntimeError: CUDA error: invalid device ordinal",
        "ModuleNotFoundError: No module named 'einops'",
        "KeyError: 'LOCAL_RANK'",
        "UsageError: No API key configured.",
        "NotImplementedError: Using RTX 3090 or 4000 series doesn't support faster communication",
        "RuntimeError: HIP error: invalid device function",
        "ResourceExhaustedError: disk quota exceeded",
        "ImportError: cannot import name 'IncompleteRead' from 'urllib3'",
        "ImportError: libtorch_cuda.so: undefined symbol: ncclCommAbort",
        "AttributeError: module 'httpx' has no attribute 'ReadTimeout'",
        "MisconfigurationException: You requested gpu: [0, 1] But your machine only has: [0]",
        "NCCL WARN Bootstrap Root : mismatch in info from procs, nranks 8 vs 4",
        "NCCL WARN Call to ibv_reg_dmabuf_mr failed with error Cannot allocate memory",
        "NCCL WARN socketStartConnect: Connect to 172.17.0.1<5> failed : Connection refused",
        "NCCL WARN socketStartConnect: Connect to 172.17.0.2<5> failed : No route to host",
        "RuntimeError: operator torchvision::nms does not exist",
        "RuntimeError: unable to open shared memory object </torch_1>: Too many open files (24)",
        "GatedRepoError: 401 Client Error. Cannot access gated repo",
    ],
    "setup unknown": [
        "RuntimeError: Dataset not found or corrupted.",
        "RuntimeError: Failed to import a because of the following error: [Errno 2] No such file "
        "or directory: '/a/.triton/b.tmp'",
        "ValueError: Total available GPUs 0 is less than total desired GPUs 8",
        "OSError: [Errno 16] Device or resource busy: '/a/cache/b.so'",
        "ImportError: /home/a/.triton/cache/41ce/cuda_utils.so: file too short",
        "ImportError: /a/torch_extensions/py311/fused_adam.so: cannot open shared object file",
        "NoCredentialsError: Unable to locate credentials",
        "MisconfigurationException: No supported gpu backend found!",
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 101: invalid device "
        "ordinal",
        "FileNotFoundError: [Errno 2] No such file or directory: 'a.pt'",
        "ModuleNotFoundError: No module named 'transformers_modules.a'",
        "AssertionError: No GPU is available",
        "ERROR: Unexpected bus error. This might be caused by insufficient shared memory (shm).",
        "NCCL WARN Call to connect failed : Connection timed out",
        "MisconfigurationException: You requested gpu: [0] But your machine only has: []",
        "RuntimeError: Error 804: forward compatibility was attempted on non supported HW",
        "NCCL WARN Error while attaching to shared memory segment /dev/shm/nccl-a (size 9)",
        "RuntimeError: Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "RuntimeError: unable to open shared memory object </torch_1> in read-write mode",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: connect() timed out. Original timeout was 60000 ms.",
        "OSError: [Errno 37] No locks available",
        "Failed to initialize NVML: Unknown Error",
        "UnpicklingError: A load persistent id instruction was encountered",
        "NCCL WARN NET/OFI Couldn't open AV. RC: -22, ERROR: Invalid argument",
        "RuntimeError: CUDA error: out of memory",
        "DistNetworkError: The server socket has failed to listen. name: EADDRINUSE",
    ],
    "machine elsewhere": [
        "AcceleratorError: CUDA error: uncorrectable ECC error encountered",
        "DistBackendError: ncclCommAbort Cuda failure 'uncorrectable NVLink error detected'",
        "NVMLError_ResetRequired: GPU requires restart",
        "RuntimeError: Error 802: system not yet initialized",
        "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU "
        "Reset Required)",
        "nvidia-nvswitch1: SXid (PCI:0000:aa:00.0): 20034, Fatal, Link 12",
        "NCCL WARN NET/IB : mlx5_0:1 async fatal event: local catastrophic error",
        "NCCL WARN NET/IB : mlx5_0:1 Got async error event: local catastrophic error",
    ],
    "network elsewhere": [
        "NET/IB: Got completion from peer 10.0.0.2<5> with status=IBV_WC_RETRY_EXC_ERR(12)",
        "NET/IB : Got completion from peer 10.0.0.2<5> with error 12, opcode 0",
    ],
    "network yes": [
        "HTTPError: HTTP Error 503: Service Unavailable",
        "HTTPError: HTTP Error 403: rate limit exceeded",
        "HfHubHTTPError: Server error '502 Bad Gateway' for url",
        "ClientError: An error occurred (SlowDown) when calling the GetObject operation",
        "ReadTimeout: HTTPSConnectionPool(host='a', port=443): Read timed out.",
        "ChunkedEncodingError: Connection broken: IncompleteRead(5 bytes read)",
    ],
    "network unknown": [
        "ConnectionError: Caught ConnectionError in DataLoader worker process 2.",
        "redis.exceptions.ConnectionError: Error 111 connecting to cache:6379.",
        "SSLError: [SSL: DECRYPTION_FAILED_OR_BAD_RECORD_MAC] decryption failed",
        "URLError: <urlopen error [Errno -3] Temporary failure in name resolution>",
        "OSError: [Errno 101] Network is unreachable",
        "HTTPError: 403 Client Error: Request has expired",
        "OSError: [Errno 116] Stale file handle",
        "NCCL WARN NET/OFI Request completed with error. RC: 21",
    ],
    "unknown unknown": [
        "RuntimeError: Expected block->next == nullptr to be true, but got false.",
        "RuntimeError: tensor.defined() INTERNAL ASSERT FAILED",
        "RuntimeError: Invalid argument",
        "RuntimeError: Caught an unknown exception!",
        "RuntimeError: invalid stored block lengths",
        "RuntimeError: Invalid loss: 1e9",
        "RuntimeError: the loss is not valid",
        "Exception: expected 200, got 500",
        "Exception: invalid JSON in the judge's answer",
        "RuntimeError: the download failed: 'NoneType' object has no attribute 'read'",
        "Exception: invalid token from the server",
        "ReadTimeout: HTTPConnectionPool(host='localhost', port=8000): Read timed out.",
        "RuntimeError: the job was preempted, and must stop",
        "ValueError: failed to fetch shard 12",
        "AssertionError: the loss has diverged",
        "AssertionError: can only join a child process",
        "RuntimeError: CUDA error: unspecified launch failure",
        "RuntimeError: Watchdog caught collective operation timeout",
        "RuntimeError: NCCL error: unhandled system error",
        "RuntimeError: the shard failed",
        "RuntimeError: CUDA error: invalid device function",
        "RuntimeError: could not download the tensors of shard 3",
        "RuntimeError: posix_fallocate failed",
        "NCCL WARN socketStartConnect: Connect to 172.17.0.2<5> failed : Connection refused",
        "RuntimeError: Address family not supported by protocol",
        "RuntimeError: expected 512 bytes from the server, and got 3",
        "ValueError: checksum of shard 7 is wrong, try again",
        "ValueError",  # Under --no-source, that may be all of any message.
        "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x1 (GPU Reset "
        "Required) to 0x0 (None)",
        "nvidia-nvswitch1: SXid (PCI:0000:aa:00.0): 12028, Non-fatal, Link 32",
        "amdgpu: ring gfx timeout, but soft recovered",
    ],
}


@pytest.mark.parametrize(("answer", "text"), [(a, text) for a in ANSWERS for text in ANSWERS[a]])
def test_an_error_tells_whose_fault_it_is_and_whether_a_retry_helps(answer, text):
    error = find_error(Source.EXCEPTION, text).error
    without_source = keep_known_phrases(text, exception_patterns())
    assert find_error(Source.EXCEPTION, without_source).error is error
    assert f"{error.fault_of} {error.retry}" == answer


@pytest.mark.parametrize(
    ("last", "earlier", "answer"),
    [
        ("KeyError: 'a'", "HTTPError: HTTP Error 503", "network yes"),
        ("HTTPError: HTTP Error 503", "KeyError: 'a'", "network yes"),
        ("AttributeError: no attribute 'read'", "TimeoutError: timed out", "unknown unknown"),
        ("RuntimeError: it failed", "KeyError: 'a'", "unknown unknown"),
        ("RuntimeError: inline_container.cc . unexpected pos 4", "Disk quota exceeded", "setup no"),
        ("TypeError: not callable", "KeyError: 'a'", "code no"),
        ("ConnectionError: no shard", "HTTPError: HTTP Error 503", "network yes"),
    ],
)
def test_a_plain_bug_explains_a_chain_only_if_nothing_from_outside_is_in_it(last, earlier, answer):
    error = error_of_chain(*(find_error(Source.EXCEPTION, text).error for text in (last, earlier)))
    assert f"{error.fault_of} {error.retry}" == answer


def test_a_row_with_a_circumstance_fits_only_under_it():
    text = "RuntimeError: Gloo connectFullMesh failed with Connection refused"
    assert "restart" not in find_error(Source.EXCEPTION, text).error.cause
    assert "restart" in find_error(Source.EXCEPTION, text, (Circumstance.RESTART,)).error.cause


@pytest.mark.parametrize("error", ERRORS, ids=range(len(ERRORS)))
def test_each_row_can_be_found_and_reported(error):
    re.compile(error.pattern)
    is_for_logs = error.source is Source.LOG_LINE
    assert error.triggers or not is_for_logs
    assert error.cause or not error.triggers
