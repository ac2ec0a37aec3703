"""Makes a few calls with the installed torch under the probe, for `hangwatch doctor`.

It runs as a script. It prints one line of JSON, and then lives until its input ends. It uses no
GPU, since a context there would take memory from the jobs that are running.
"""

import json
import os
import sys

CALLS = 3


def nccl_problem(torch_distributed: object, has_hook: bool) -> str:
    """Return why the backend that "nccl" stands for would have no record, or an empty string."""
    implementation = getattr(torch_distributed, "ProcessGroupNCCL", None)
    if implementation is None:
        return ""
    is_rewrite = implementation.__name__.endswith("2") or os.getenv("TORCH_DIST_USE_NCCL2") == "1"
    recorder = sys.modules["hangwatch_probe.flight_recorder"]
    return str(recorder.why_absent("nccl2" if is_rewrite else "nccl", has_hook))


def main() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(CALLS):
        dist.all_reduce(torch.ones(1))
    has_hook = hasattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks")
    answer = {"release": torch.__version__, "has_nccl": dist.is_nccl_available()}
    print(json.dumps(answer | {"nccl_problem": nccl_problem(dist, has_hook)}), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
