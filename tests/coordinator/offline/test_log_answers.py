"""Whose fault the failure in a log is, and whether a retry helps.

The logs are made up, in the formats that the real programs print. Their answers are model-labelled.
"""

import json
import re

import pytest

from support.analyzing import analyzed, incidents_in, timed_out, words
from support.saved_dumps import write
from support.saved_logs import LOGS, prefixed, raised

MADE_UP = LOGS / "made_up"
ANSWERS = json.loads((MADE_UP / "answers.json").read_text())
SAYS = {
    "cuda-oom.log": ("tune_heron.py:118", "batch"),
    "device-assert.log": ("index out of range", "The GPU is fine", "CUDA_LAUNCH_BLOCKING=1"),
    "disk-full.log": ("A disk is full", "Do not use the file"),
    "duplicate-gpu.log": ("same GPU", "torch.cuda.set_device(LOCAL_RANK)"),
    "ecc.log": ("memory is faulty", "dcgmi diag"),
    "hub-download.log": ("503", "download what the job needs before"),
    "hydra-ray.log": ("score_riddles.py:19", "ZeroDivisionError"),
    "ib-completion.log": ("from fir-17 to 10.40.2.18 (fir-18)", "mlx5_2", "Rank 2 reported it"),
    "new-year.log": ("illegal memory access", "Ranks 0-1 failed or were stopped afterwards"),
    "node-failure.log": ("a node failed", "sinfo -R"),
    "nvlink.log": ("An NVLink", "Rank 0 failed or was stopped afterwards"),
    "one-line-minus-nine.log": ("Host memory probably", "On rowan-10, run `sudo dmesg"),
    "port-in-use.log": ("29500", "The launcher on ivy-09", "--master-port"),
    "preemption.log": ("preempted", "Submit it again"),
    "python-bug.log": ("train_quail.py:52", "AttributeError"),
    "requeued-then-finished.log": ("preempted", "nothing is left to do"),
    "rocm-gpu-hang.log": ("An AMD GPU hung", "on other nodes too"),
    "sigbus-shm.log": ("/dev/shm", "--shm-size"),
    "socket-wrong-interface.log": ("docker0", "NCCL_SOCKET_IFNAME"),
    "time-limit.log": ("time limit", "ask for more time"),
    "two-calls-differ.log": ("collective 4012", "rank 0 called broadcast"),
    "xid-79.log": ("Xid 79", "fell off the bus", "dcgmi diag"),
}
PASTED = {
    "as written": str,
    "on one line": lambda text: " ".join(text.split()),
    "with escaped line ends": lambda text: text.replace("\n", "\\n"),
    "in Markdown": lambda text: f"It fails like this:\n\n```shell\n{text}```\n\nAny idea?\n",
    "in backticks": lambda text: f"`{text.strip()}`",
    "with Markdown's escapes": lambda text: re.sub(r"[][_*]", r"\\\g<0>", text),
    "logged as warnings": prefixed("WARNING [run.py:3] "),
    "cut at 80 columns": lambda text: re.sub(r".{80}(?=.)", "\\g<0>\n", text),
    "cut at 131 columns": lambda text: re.sub(r".{131}(?=.)", "\\g<0>\n", text),
    "padded with spaces": lambda text: "".join(f"{line:160}\n" for line in text.splitlines()),
    "quoted": prefixed("> "),
    "kubectl": prefixed("[pod/job-0/pytorch] "),
    "Ray": prefixed("\x1b[36m(RayTrainWorker pid=412, ip=10.0.0.7)\x1b[0m "),
}
XID = "May 19 14:03:26 {} kernel: NVRM: Xid (PCI:0000:c1:00): {}, pid=7, name=python\n"
EXIT = "E0519 14:03:29.4 88 api.py:869] failed (exitcode: 1) local_rank: 1 (pid: 50) of binary\n"
WARN = "n1:70:75 [2] misc/socket.cc:484 NCCL WARN {}\n"
C10D = "[W socket.cpp:6] [c10d] The client socket has failed to connect to [n1]:5 (errno: {})\n"
NOT_PULLED = "  Warning  Failed   {} kubelet  Error: ErrImagePull\n"
STARTED = "  Normal   Started  {} kubelet  Started container pytorch\n"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
STEPS = "".join(f"step {n} loss 0.25\n" for n in range(6))


def answer(document):
    return document["fault_of"], document["retry"], document["suspect_nodes"]


def in_function(error, file="/job/t.py"):
    """Return a traceback that does not reach the program's outermost frame."""
    return raised(None, error).replace("<module>", "work").replace("/job/t.py", file)


@pytest.mark.parametrize("form", PASTED)
@pytest.mark.parametrize("name", ANSWERS)
def test_each_log_gets_its_answer_however_it_is_pasted(tmp_path, name, form):
    document = analyzed(tmp_path, {"job": PASTED[form]((MADE_UP / name).read_text())})
    right, node = ANSWERS[name], ANSWERS[name]["node"]
    assert document["fault_of"] in right["fault_of"]
    assert document["retry"] in right["retry"]
    assert right["ranks"] in (None, [each["rank"] for each in document["culprits"]])
    assert document["suspect_nodes"] == ([node] if right["fault_of"] == ["machine"] else [])
    assert (node or "") in document["summary"] + json.dumps(document["culprits"])
    assert [text for text in SAYS[name] if text not in words(document)] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I get `KeyError: 'label'` on the first batch", ("code", "no", [])),
        ("[rank3]: torch.OutOfMemoryError: CUDA out of memory.", ("setup", "no", [])),
        ("CUDA error: uncorrectable ECC error encountered", ("machine", "elsewhere", [])),
        ("  what():  CUDA error: device-side assert triggered", ("code", "no", [])),
        ("RuntimeError: NCCL error\nLast error:\nNo socket interface found", ("setup", "no", [])),
        (WARN.format("Connect to 10.0.0.2<5> failed : No route to host"), ("setup", "unknown", [])),
        (WARN.format("Cuda failure 'out of memory'"), ("setup", "unknown", [])),
        (XID.format("n7", 48) + "kernel: eth0: link up\n" * 2000, ("machine", "elsewhere", ["n7"])),
        ("[ 81.000123] NVRM: Xid (PCI:0000:c1:00): 31, pid=7", ("code", "unknown", [])),
        (in_function("TypeError: 'NoneType' is not callable"), ("code", "no", [])),
        (in_function("OSError", "/lib/site-packages/vllm/a.py"), ("unknown", "unknown", [])),
        (
            "Error executing job with overrides: []\n" + in_function("OSError"),
            ("unknown",) * 2 + ([],),
        ),
        ("step 5\nSegmentation fault (core dumped)\n", ("unknown", "unknown", [])),
        (
            WARN.format(
                "connect to 10.0.0.2<5> returned No route to host, exceeded error retry count"
            ),
            ("setup", "unknown", []),
        ),
        (
            WARN.format("Net : failed") + "n1:70:75 [2] NCCL INFO net.cc:40 -> 2",
            ("unknown", "unknown", []),
        ),
        (
            "srun: error: Node failure on n[09-10],m1",
            ("machine", "elsewhere", ["m1", "n09", "n10"]),
        ),
        (raised(0, "BackendCompilerFailed: raised:") + "[rank0]: KeyError: 3", ("code", "no", [])),
        ("_OSError: [Errno 24] Too many open files_", ("setup", "no", [])),
        ("[rank3]: Cuda failure 802 'system not yet initialized'", ("machine", "elsewhere", [])),
        ("slurmstepd: error: execve(): python: Permission denied", ("setup", "unknown", [])),
        ("    assert a == b\nAssertionError\n", ("code", "unknown", [])),
        ("mlx5: n1: got completion with error:", ("network", "unknown", [])),
        ("1234  train  gpu  8  NODE_FAIL  1:0", ("machine", "elsewhere", [])),
        ('  File "a.py", line 11\n9, in f\n    raise Lost(', ("unknown", "unknown", [])),
        ("RuntimeError:\n  Before it\n  has finished its bootstrapping phase", ("code", "no", [])),
        (
            raised(2, "RuntimeError: Failed to import it:") + "[rank2]: a.so: undefined symbol: f",
            ("setup", "no", []),
        ),
        ("  what():  HIP error: hipErrorNoDevice", ("setup", "unknown", [])),
        ("ValueError:\nthe server sent 3 bytes", ("unknown", "unknown", [])),
        (
            "error: *** JOB 6 ON n1 CANCELLED AT 2026-08-12T02:06:12 DUE TO JOB REQUEUE ***\n"
            "srun: error: n1: tasks 2-3: Exited with exit code 1",
            ("scheduler", "yes", []),
        ),
        ("Training finished\nERROR saving: Disk quota exceeded", ("setup", "no", [])),
        ("JobState=TIMEOUT Reason=TimeLimit", ("scheduler", "yes", [])),
        ("Expected all tensors to be on the same device", ("code", "no", [])),
        (
            in_function("OSError: [Errno 28] No space left on device")
            + raised(
                None, "RuntimeError: [enforce fail at inline_container.cc] . unexpected pos 4"
            ),
            ("setup", "no", []),
        ),
        ("step 5\nKilled\n", ("unknown", "unknown", [])),
        ("Received 1 death signal, shutting down workers", ("scheduler", "yes", [])),
        ("Message: The node was low on resource: memory.", ("setup", "unknown", [])),
        ("[rank1]: RuntimeError: Detected mismatch between collectives", ("code", "no", [])),
        (WARN.format("Net : Connection closed by remote peer"), ("unknown", "unknown", [])),
        (WARN.format("nvmlInit_v2() failed: Unknown Error"), ("setup", "unknown", [])),
        ("n1 [0] a.h:18 WARN Call to connect failed : No route to host", ("setup", "unknown", [])),
        (
            "[W socket.cpp:6] [c10d] The client socket has failed to connect to [n1]:5 (errno: 110",
            ("setup", "unknown", []),
        ),
        ("Child process with PID 6 terminated with code 1.", ("unknown", "unknown", [])),
        ("RuntimeError: DataLoader worker (pid 4) is killed by signal: Bus", ("setup", "no", [])),
        ("(raylet) 3 Workers (tasks / actors) killed due to memory pressure", ("setup", "no", [])),
        ("caught collective operation timeout: WorkNCCL(SeqNum=2", ("unknown", "unknown", [])),
        ("Loss is nan, stopping training", ("code", "unknown", [])),
        ("pyarrow.lib.ArrowInvalid: Column 1 is too short", ("code", "unknown", [])),
        ("An error occurred: KeyError('label')", ("code", "no", [])),
        ("Tried to allocate 20.00 MiB (GPU 0; 2.00 GiB total", ("setup", "no", [])),
        ("  Warning  BackOff  kubelet  Back-off restarting it", ("unknown", "unknown", [])),
    ],
    ids=range(50),
)
def test_a_fragment_is_enough(tmp_path, text, expected):
    assert answer(analyzed(tmp_path, {"job": text})) == expected


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'label'\n" + STEPS,
        in_function("KeyError: 'label'") + "Training finished\n",
        in_function("KeyError: 'label'") + "bad record, skipping it\n",
        "Exception ignored in: <function __del__>\n" + in_function("AssertionError"),
        "--- Logging error ---\n" + in_function("TypeError: not all arguments converted"),
        in_function("OSError: [Errno 16] busy", "/usr/lib/python3.11/multiprocessing/util.py"),
        "io.py:13: UserWarning: Failed to load the extension: ImportError: libjpeg.so.8",
        "WARNING: the step is left out: CUDA out of memory. Tried to allocate 2.00 GiB",
        '    raise RuntimeError("CUDA out of memory")',
        "val MeanSquaredError: 0.25",
        '        Locals:\n            message: "RuntimeError: CUDA out of memory"',
        WARN.format("Failed to open libibverbs.so[.1]"),
        WARN.format("NET/IB : mlx5_0:1 Got async event : port error"),
        WARN.format("NET/IB : mlx5_0:1 Got async error event: port error"),
        WARN.format("NET/IB : mlx5_0:1 Got async error event: port active"),
        WARN.format("Connect to 10.0.0.2<5> returned Connection refused, retrying (1/34)"),
        WARN.format("Connect to 10.0.0.2<5> failed : No route to host") + STEPS,
        WARN.format("Connection closed by remote peer") + "NCCL INFO a.cc:58 -> 6\n" + STEPS,
        "Training finished\n" + WARN.format("Net : Connection closed by remote peer"),
        WARN.format("NET/OFI aws-ofi-nccl initialization failed"),
        "[W socket.cpp:6] [c10d] The client socket has failed to connect to [n1]:5 (errno: 99 - C",
        "[W socket.cpp:6] The client socket has failed to connect to [n1]:5 (system error: 10049",
        WARN.format("NET/IB : Unable to open device mlx5_0"),
        WARN.format("Failed to open libnvidia-ml.so.1"),
        WARN.format("Could not open XML topology file /a.xml : No such file or directory"),
        "26/01/05 10:00:01 WARN NativeCodeLoader: Unable to load native-hadoop library",
        "val_loss improved from inf, early stopping counter 0/5",
        "max_steps: inf, stopping criterion: epochs",
        "val MeanAbsoluteError - 0.031",
        "[rank0]: mylib.callbacks.ModelCheckpoint: saved best.pt",
        "Dataset not found locally, downloading",
        "Found 0 files in cache",
        "Device does not support bfloat16, using float16",
        "The scheduler is conditioned on metric val_loss",
        "ERROR the cache is cold\n" + STEPS,
        "ERROR the cache is cold\n" + "loading\n" * 50,
        "ERROR the cache is cold\nTraining finished\n",
        "Training finished\nterminate called without an active exception\n",
        "ERROR the server is busy\nRetrying in 5 s\n",
        "wandb: Network error (ReadTimeout), entering retry loop.",
        "epoch 3 test error: 0.25\nbest loss inf\nexit code 0\nlog_level=ERROR\ntimeout 1800",
        "df: /root/.triton/autotune: No such file or directory",
        "E0000 00:00:17.1 9 cuda_dnn.cc:83] Unable to register cuDNN factory",
        "n1:7:7 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file",
        "[W822 03:54:49.6 TCPStore.cpp:125] recvValue failed with error: Broken pipe",
        XID.format("n7", 63),
        XID.format("n7", 79) + STEPS,
    ],
    ids=range(47),
)
def test_warnings_and_errors_that_the_job_survived_are_no_incident(tmp_path, text):
    assert incidents_in(write(tmp_path, {"job": text})) == []


@pytest.mark.parametrize(
    ("healthy", "failed"),
    [
        (
            NOT_PULLED.format("2m") + STARTED.format("1m"),
            STARTED.format("2m") + NOT_PULLED.format("1m"),
        ),
        (
            NOT_PULLED.format("pod/a") + STARTED.format("pod/a"),
            NOT_PULLED.format("pod/a") + STARTED.format("pod/b"),
        ),
        (STARTED.format("1m"), "FATAL the shard is gone\n" + STARTED.format("1m")),
        (C10D.format(22), C10D.format(113)),
        (C10D.format(111), C10D.format(110)),
        (C10D.format(113) + "[Gloo] Rank 0 is connected to 1 peer ranks. Expe", C10D.format(113)),
        (C10D.format(110) + "NCCL INFO comm 0x5 rank 0 - Init COMPLETE", C10D.format(110)),
        ("A checkpoint is saved when the job has received SIGTERM.", "Process 7 received SIGTERM"),
        ("A worker that has received SIGTERM saves", "Received SIGTERM, and will save"),
        ("It has not received SIGTERM", "It could not start, and exited with code 2"),
        ("received SIGTERM: False", "[rank: 0] Received SIGTERM: 15"),
        ("Saving on signal SIGUSR1 is enabled", "When I train, the process exits on signal 11"),
        ("Mail is sent if the job failed", "The job failed"),
        ("The script will exit with code 1 on errors", "It will be fixed. Exit code: 1"),
        ("continue on error: true", "error: true labels are missing"),
    ],
    ids=range(15),
)
def test_a_setback_that_was_overcome_or_only_spoken_of_is_no_incident(tmp_path, healthy, failed):
    assert incidents_in(write(tmp_path, {"job": healthy})) == []
    assert len(incidents_in(write(tmp_path, {"job": failed}))) == 1


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (raised(1, "RuntimeError: CUDA error: an illegal memory access") + EXIT, "machine"),
        (timed_out(0, at="14:13:26").replace("E1206", "E0519"), "machine"),
        (
            "error: *** JOB 1 ON n1 CANCELLED AT 2026-05-19T18:45:00 DUE TO TIME LIMIT ***",
            "machine",
        ),
        (raised(1, "KeyError: 'label'") + EXIT, "code"),
        (
            raised(1, "RuntimeError: CUDA error: unknown error") + EXIT.replace("0519", "0619"),
            "unknown",
        ),
    ],
    ids=["a symptom", "a timeout", "a time limit", "a bug of its own", "another month"],
)
def test_an_xid_explains_what_a_broken_gpu_can_cause_on_that_day(tmp_path, job, expected):
    document = analyzed(tmp_path, {"job": job, "kernel": XID.format("n7", 79)})
    assert document["fault_of"] == expected
    assert document["suspect_nodes"] == ["n7"] * (expected == "machine")


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (XID.format("n7", 109), "code"),
        (XID.format("n7", 43), "code"),
        (XID.format("n7", 109).replace("14:03", "16:03"), "machine"),
        (XID.format("n7", 109).replace("c1:", "c2:"), "machine"),
        (XID.format("n8", 109), "machine"),
        (XID.format("n7", 79), "machine"),
    ],
    ids=["timeout", "reset", "hours later", "another GPU", "another host", "off the bus"],
)
def test_an_xid_that_follows_from_the_programs_own_blames_no_machine(tmp_path, later, expected):
    job = raised(1, "RuntimeError: CUDA error: an illegal memory access") + EXIT
    document = analyzed(tmp_path, {"job": job, "kernel": XID.format("n7", 31) + later})
    assert answer(document)[:2] == (expected, "unknown" if expected == "code" else "elsewhere")


@pytest.mark.parametrize(
    "line",
    [
        "2026-05-19 14:03:26 CRITICAL the shard is gone",
        "F0519 14:03:26.1 7 pool.cc:9] no slot left",
        "slurmstepd: error: pyxis: the container did not start",
        "what():  no slot left",
        "watchdog: BUG: soft lockup - CPU#7 stuck for 23s!",
        "terminate called without an active exception",
        "the step ended with exit status 3",
        "Sending process 44259 closing signal SIGTERM",
        "trainer-0   0/1   CrashLoopBackOff   14   11m",
    ],
)
def test_a_last_line_in_the_form_of_an_error_is_quoted_as_unknown(tmp_path, line):
    document = analyzed(tmp_path, {"job": f"{STEPS * 3000}{line}\ncleaning up\n"})
    assert answer(document) == ("unknown", "unknown", [])
    assert line in document["summary"]


def test_a_traceback_that_is_cut_off_before_its_exception_is_a_failure(tmp_path):
    text = raised(2, "KeyError").removesuffix("[rank2]: KeyError\n")
    summary = analyzed(tmp_path, {"job": text})["summary"]
    assert summary.startswith("Rank 2 failed")
    assert "cut off before the exception" in summary


@pytest.mark.parametrize(
    "rows",
    [[f"step {n} loss ".ljust(80, "5") for n in range(3)], ["NAME   READY".ljust(77) + "AGE"]],
    ids=["steps", "a table"],
)
def test_lines_that_only_happen_to_be_as_wide_as_a_terminal_stay_apart(tmp_path, rows):
    assert "SIGKILL" in analyzed(tmp_path, {"job": "\n".join([*rows, "Killed\n"])})["summary"]


def test_of_several_last_errors_the_one_that_the_table_knows_counts(tmp_path):
    text = "ERROR the save failed\nwrite: Disk quota exceeded\nERROR giving up\n"
    assert answer(analyzed(tmp_path, {"job": text})) == ("setup", "no", [])


@pytest.mark.parametrize(
    "files",
    [
        {"job.err": "ERROR the cache is cold\n", "job.out": STEPS + "Training finished\n"},
        {"run.sh": 'echo "ERROR: no data"\n', "job.out": STEPS},
    ],
    ids=["finished in another file", "a script"],
)
def test_the_form_of_an_error_is_not_enough_in_the_folder_of_a_healthy_job(tmp_path, files):
    assert incidents_in(write(tmp_path, files)) == []


@pytest.mark.parametrize(
    ("text", "node"),
    [
        ("gpu-7: [rank3]: ERROR the shard is gone", "gpu-7"),
        ("(Worker pid=4, ip=10.0.0.7) [rank3]: KeyError: 'a'", "10.0.0.7"),
        ("[pod/job-0/pytorch] [rank3]: KeyError: 'a'", "job-0"),
        ("stderr: [rank3]: KeyError: 'a'", None),
        ("3: FATAL the shard is gone", None),
        ("(VllmWorker rank=3 pid=9) ERROR the shard is gone", None),
        ("(Worker_TP3 pid=9) ERROR 08-28 07:32:18 [a.py:5] KeyError: 'a'", None),
        ("[2026-01-29 08:52:43 TP3] KeyError: 'a'", None),
        ("2026-01-29 08:52:43 local_rank=1 rank=3 ERROR KeyError: 'a'", None),
        ("[Rank 3] FATAL the shard is gone", None),
        (prefixed("[rank 3] ")(raised(None, "KeyError: 'a'")), None),
        ("rank3]: KeyError: 'a'", None),
        ("[3]<stderr>:KeyError: 'a'", None),
        ("AssertionError: Rank 3: found NaN in local grad norm", None),
        ("  Process name: [[29973,1],3]\n  Exit code:    1", None),
    ],
)
def test_a_prefix_gives_the_rank_and_the_node(tmp_path, text, node):
    culprits = analyzed(tmp_path, {"job": text})["culprits"]
    assert [(each["rank"], each["node"]) for each in culprits] == [(3, node)]


@pytest.mark.parametrize(
    "prefix", ["lora_rank=3", "local rank=3", "waiting for rank 3:", "(Worker_PP1_TP3 pid=9)"]
)
def test_another_number_in_a_prefix_is_no_rank(tmp_path, prefix):
    assert analyzed(tmp_path, {"job": f"{prefix} KeyError: 'a'"})["culprits"] == []


@pytest.mark.parametrize(
    ("check", "retry"),
    [("i < size", "no"), ("input_val >= zero", "unknown"), ("0 <= p4 && p4 <= 1", "unknown")],
)
def test_a_kernels_check_of_values_may_pass_next_time(tmp_path, check, retry):
    text = f"Loss.cu:9: block: [0,0,0], thread: [1,0,0] Assertion `{check}` failed.\n"
    text += raised(1, "RuntimeError: CUDA error: device-side assert triggered")
    assert answer(analyzed(tmp_path, {"job": text})) == ("code", retry, [])


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("len(a) == len(b)", ("code", "no")),
        ("not torch.isnan(loss)", ("code", "unknown")),
        ("(high >= low).all()", ("code", "unknown")),
        ("os.path.exists(name)", ("setup", "unknown")),
    ],
)
def test_an_assertion_without_a_message_is_judged_by_its_line(tmp_path, check, expected):
    text = f'  File "t.py", line 3, in <module>\n    assert {check}\nAssertionError\n'
    assert answer(analyzed(tmp_path, {"job": text}))[:2] == expected


@pytest.mark.parametrize(("before", "retry"), [("", "no"), (STEPS, "unknown")])
def test_a_workers_bus_error_may_pass_if_earlier_batches_had_fitted(tmp_path, before, retry):
    document = analyzed(tmp_path, {"job": before + (MADE_UP / "sigbus-shm.log").read_text()})
    assert answer(document) == ("setup", retry, [])
    assert ("earlier batches had fitted" in words(document)) is bool(before)


@pytest.mark.parametrize(
    ("peers", "retry"),
    [
        ("", "unknown"),
        (timed_out(0), "no"),
        (raised(0, "RuntimeError: [gloo] Connection closed by peer"), "unknown"),
        (raised(2, ILLEGAL), "unknown"),
        (raised(2, ILLEGAL) + timed_out(0), "unknown"),
    ],
    ids=["alone", "awaited", "lost", "a neighbour too", "a neighbour too, and awaited"],
)
def test_an_illegal_access_is_a_sure_bug_only_if_its_peers_waited_on(tmp_path, peers, retry):
    assert answer(analyzed(tmp_path, {"job": raised(1, ILLEGAL) + peers})) == ("code", retry, [])


@pytest.mark.parametrize(("own_gib", "retry"), [(70, "no"), (9, "unknown")])
@pytest.mark.parametrize(
    "figures",
    [
        "GPU 0 has a total capacity of 79.10 GiB of which 41.00 MiB is free. Of the allocated "
        "memory {}.00 GiB is allocated by PyTorch, and 1.12 GiB is reserved by PyTorch",
        "(GPU 0; 79.10 GiB total capacity; 41.00 MiB free; {}.00 GiB reserved in total by PyTorch)",
    ],
    ids=["new", "old"],
)
def test_a_retry_may_help_if_other_processes_had_filled_the_gpu(tmp_path, figures, own_gib, retry):
    text = raised(0, f"RuntimeError: CUDA out of memory. {figures.format(own_gib)}")
    assert answer(analyzed(tmp_path, {"job": text})) == ("setup", retry, [])


def test_a_rank_that_ran_out_of_memory_is_blamed_and_not_those_who_then_time_out(tmp_path):
    text = "[rank2]: torch.OutOfMemoryError: CUDA out of memory.\n" + timed_out(0) + timed_out(1)
    document = analyzed(tmp_path, {"job": text})
    assert (document["kind"], [each["rank"] for each in document["culprits"]]) == ("death", [2])


@pytest.mark.parametrize("end", [timed_out(0), EXIT.replace(": 1) local", ": -9) local")])
def test_an_error_that_may_have_been_caught_does_not_explain_another_end(tmp_path, end):
    document = analyzed(tmp_path, {"job": "ImportError: no flash_attn\n" + end})
    assert answer(document) == ("unknown", "unknown", [])


def test_a_workers_error_counts_and_not_that_of_the_process_that_started_it(tmp_path):
    worker = prefixed("(Worker pid=8) ")(in_function("ImportError: no flashinfer"))
    text = worker + raised(None, "RuntimeError: Engine core initialization failed.")
    assert "no flashinfer" in analyzed(tmp_path, {"job": text})["summary"]


def test_a_childs_failure_is_not_blamed_on_an_error_that_the_job_had_survived(tmp_path):
    text = in_function("KeyError: 'a'") + STEPS + raised(None, "CalledProcessError: returned 1")
    assert answer(analyzed(tmp_path, {"job": text})) == ("unknown", "unknown", [])


def test_timeouts_are_read_where_a_terminal_has_wrapped_them_within_a_word(tmp_path):
    text = re.sub(r"(?m)^(.{120})", "\\1\n", (MADE_UP / "two-calls-differ.log").read_text())
    assert analyzed(tmp_path, {"job": text})["kind"] == "deadlock"


def test_timeouts_without_the_number_of_the_call_still_show_the_silent_rank(tmp_path):
    line = "[Rank {}] Watchdog caught collective operation timeout: WorkNCCL(OpType=BROADCAST)\n"
    document = analyzed(tmp_path, {"job": "".join(map(line.format, (1, 2, 3)))})
    assert (document["kind"], [each["rank"] for each in document["culprits"]]) == ("stall", [0])


def test_an_outage_that_a_handler_wraps_in_a_plain_error_is_no_bug(tmp_path):
    text = raised(1, "urllib.error.HTTPError: HTTP Error 503: Service Unavailable")
    text += "[rank1]: During handling of the above exception, another exception occurred:\n"
    text += raised(1, "ValueError: could not load the shard")
    assert answer(analyzed(tmp_path, {"job": text})) == ("network", "yes", [])


def test_no_host_is_named_if_another_rank_may_have_made_its_task_exit(tmp_path):
    text = (MADE_UP / "new-year.log").read_text()
    lost = raised(3, "RuntimeError: [gloo] Connection closed by peer")
    document = analyzed(tmp_path, {"job": re.sub("(?=srun)", lambda _: lost, text)})
    assert [(each["rank"], each["node"]) for each in document["culprits"]] == [(9, None)]


@pytest.mark.parametrize(("code", "first"), [(1, 0), (-9, 1)])
def test_a_summary_alone_blames_its_root_cause_unless_another_was_killed(tmp_path, code, first):
    entry = "  host      : n1\n  rank      : {0} (local_rank: {0})\n  exitcode  : {1} (pid: 5{0})\n"
    text = f"{entry.format(1, code)}Root Cause (first observed failure):\n{entry.format(0, 1)}"
    assert analyzed(tmp_path, {"job": text})["summary"].startswith(f"Rank {first} ")


def test_secrets_in_an_error_that_stands_alone_are_masked(tmp_path):
    for start in ("OSError:", "  what(): ", WARN.format("Duplicate GPU detected").strip()):
        text = f"{start} at https://bob:hunter2x@example.com/m"
        assert "hunter2x" not in json.dumps(analyzed(tmp_path, {"job": text}))


def test_an_error_line_of_a_rank_is_not_called_an_exception(tmp_path):
    document = analyzed(tmp_path, {"job": "[rank3]: FATAL: the shard is unreadable\n"})
    assert "failed first, with an error" in document["summary"]
    assert "exception" not in document["next"][0]


def test_a_report_says_that_it_ignored_ranks_past_the_limit(tmp_path):
    job = raised(131072, "KeyError: 'a'") + raised(1, "KeyError: 'b'")
    assert "ranks from 131,072 on were ignored" in analyzed(tmp_path, {"job": job})["observed"][-1]


@pytest.mark.parametrize(
    "line",
    [
        "[812.5] python invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0",
        "[812.5] NVRM: Xid (PCI:0000:01:00): 32, pid=7, Channel ID 00000008",
        "[812.5] nfs: server store1 not responding, still trying",
        "job.sh: line 9: 318 Killed sh start.sh",
    ],
)
def test_a_last_line_of_the_kernel_or_a_shell_is_reported(tmp_path, line):
    assert line[-20:] in analyzed(tmp_path, {"job": line + "\n"})["summary"]


def test_gloos_own_line_on_a_monitored_barrier_is_a_timeout(tmp_path):
    line = "[E ProcessGroupGloo.cpp:138] [Rank 0]: Rank 2 failed to pass monitoredBarrier in 9 ms\n"
    assert "timed out" in analyzed(tmp_path, {"job": line})["summary"]


def test_slurms_controller_tells_of_the_signal_that_ended_a_job(tmp_path):
    text = "_job_complete: JobId=12 WTERMSIG 9\n_job_complete: JobId=12 done\n"
    assert "SIGKILL" in analyzed(tmp_path, {"slurmctld": text})["summary"]


@pytest.mark.parametrize(
    ("reason", "code", "retry"),
    [
        ("accelerate: No such file or directory", 2, "no"),
        ("/scratch/run.sh: No such file or directory", 2, "unknown"),
        ("run.sh: Permission denied", 13, "unknown"),
    ],
)
def test_a_task_that_slurm_could_not_start_is_not_blamed_for_its_exit(
    tmp_path, reason, code, retry
):
    text = f"slurmstepd: error: execve(): {reason}\n"
    text += f"srun: error: n1: task 0: Exited with exit code {code}\n"
    document = analyzed(tmp_path, {"job": text})
    assert (answer(document), document["culprits"]) == (("setup", retry, []), [])
    assert document["cause"] == "exit"


@pytest.mark.parametrize(
    ("later", "fault_of"),
    [
        (timed_out(0), "network"),
        (raised(2, "KeyError").removesuffix("[rank2]: KeyError\n"), "network"),
        (raised(2, "KeyError: 'a'"), "code"),
        (STEPS + timed_out(0), "unknown"),
    ],
    ids=["a timeout", "a cut traceback", "a bug", "survived"],
)
def test_a_port_that_went_down_explains_only_what_follows_unexplained(tmp_path, later, fault_of):
    text = WARN.format("NET/IB : mlx5_0:1 Got async error event: port error") + later
    assert analyzed(tmp_path, {"job": text})["fault_of"] == fault_of


@pytest.mark.parametrize(
    ("rest", "ranks"),
    [
        ("", [0, 2, 3]),
        (raised(None, "RuntimeError: NCCL error: invalid usage"), [0, 2, 3]),
        (raised(6, "RuntimeError: NCCL error: invalid usage"), [6]),
        (STEPS + raised(None, "RuntimeError: NCCL error: invalid usage"), []),
        (raised(None, "KeyError: 'a'"), []),
    ],
    ids=["alone", "a traceback", "a true number", "survived", "another error"],
)
def test_nccl_names_the_ranks_that_share_a_gpu(tmp_path, rest, ranks):
    line = WARN.format("Duplicate GPU detected : rank {} and rank 0 both on CUDA device 1b000")
    document = analyzed(tmp_path, {"job": line.format(2) + line.format(3) + rest})
    assert [each["rank"] for each in document["culprits"]] == ranks


@pytest.mark.parametrize(
    "text",
    [
        timed_out(2) + timed_out(5),
        raised(1, "RuntimeError: [gloo] Connection closed by peer"),
        raised(3, "RuntimeError: [gloo] Connection closed by peer"),
    ],
    ids=["timeouts", "one silent rank", "several"],
)
def test_an_excerpt_that_blames_no_rank_points_at_none(tmp_path, text):
    document = analyzed(tmp_path, {"job": text})
    assert document["culprits"] == []
    assert not re.search("Look a|went first", document["summary"])
