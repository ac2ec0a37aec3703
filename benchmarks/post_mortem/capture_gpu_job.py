"""Runs gpu_job.py under torchrun, and packs each failure's log and dumps with neutral paths.

usage: tests/fakecuda/run python capture_gpu_job.py FOLDER [NAME...]

The Python must have a CUDA build of torch. On real GPUs, leave out `tests/fakecuda/run`.
"""

import io
import os
import pickle
import re
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
_LIMIT_S = 120
RUNS = {
    "skipped": (3, "skipped"),
    "extra_barrier": (3, "extra_barrier"),
    "extra_batch": (3, "extra_batch"),
    "extra_batch_fsdp": (3, "extra_batch --fsdp"),
    "other_size": (3, "other_size"),
    "wrong_order": (3, "wrong_order"),
    "sleeps": (3, "sleeps"),
    "sleeps_after_irecv": (3, "sleeps_after_irecv"),
    "raises": (3, "raises"),
    "both_receive": (3, "both_receive"),
    "both_receive_batched": (3, "both_receive_batched"),
    "subgroup_skipped": (4, "subgroup_skipped"),
    "subgroup_sleeps": (4, "subgroup_sleeps"),
    "lazy_skipped": (3, "skipped --backend nccl-lazy"),
    "gloo_extra_barrier": (3, "extra_barrier --backend gloo"),
    "gloo_sleeps": (3, "sleeps --backend gloo"),
    "gloo_both_receive": (3, "both_receive --backend gloo"),
}
"""By name, the number of ranks and the job's arguments. The last four need torch 2.15 or newer."""


def run(name, folder):
    ranks, arguments = RUNS[name]
    (folder / "dumps").mkdir()
    env = os.environ | {
        "TORCH_FR_DUMP_TEMP_FILE": str(folder / "dumps/rank_"),
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    with open(folder / "job.log", "w") as log:
        command = ["timeout", str(_LIMIT_S), *torchrun, HERE / "gpu_job.py", *arguments.split()]
        subprocess.run(command, env=env, stdout=log, stderr=log)


def neutral(text, folder):
    """Returns the text without this machine's paths and host name."""
    for path, name in ((sys.prefix, "/opt/venv"), (sys.base_prefix, "/usr"), (HERE, "/job")):
        text = text.replace(str(path), name)
    host = rf"\b{re.escape(socket.gethostname())}\b"
    return re.sub(host, "localhost", text.replace(str(folder), "/job"))


def pack(folder, archive):
    contents = {"job.log": neutral((folder / "job.log").read_text(), folder).encode()}
    for path in sorted((folder / "dumps").iterdir()):
        dump = pickle.loads(path.read_bytes())
        for frame in (each for entry in dump["entries"] for each in entry["frames"]):
            frame["filename"] = neutral(frame["filename"], folder)
        contents[path.name] = pickle.dumps(dump, protocol=2)
    with tarfile.open(archive, "w:xz") as packed:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            packed.addfile(member, io.BytesIO(data))


def main(target, *names):
    Path(target).mkdir(parents=True, exist_ok=True)
    for name in names or RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            run(name, Path(scratch))
            pack(Path(scratch), Path(target, f"{name}.tar.xz"))
        print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
