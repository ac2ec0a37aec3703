"""Ranks that show neither variables nor a backend's thread, as on torch 2.16's NCCL under Ray."""

import os

from support.probes import TORCH_TABLES, probed
from support.programs import running

RANK = f"""{TORCH_TABLES}
import mmap
with open(sys.argv[1], "rb") as file:
    library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
c10d = sys.modules["torch.distributed.distributed_c10d"]
c10d.get_rank, c10d.get_world_size = lambda: int(os.environ["LATE_NUMBER"]), lambda: 2
print("ready"); input()
"""


def test_a_probe_that_knows_its_rank_makes_its_process_one(watched, tmp_path):
    library = tmp_path / "libtorch_python.so"
    library.write_bytes(b"mapped, and never run")
    source = RANK.replace("sys.argv[1]", repr(os.fspath(library)))
    script = tmp_path / "worker.py"
    ranks = [
        watched.enter_context(running(script, source, env=probed(LATE_NUMBER=number)))
        for number in "10"
    ]

    def numbers():
        return [(sent := watched.sent(process)) and sent.rank for process in ranks]

    watched.until(lambda: numbers() == [1, 0] and watched.job(ranks[0]).key.world_size == 2)
    assert watched.job(ranks[0]) is watched.job(ranks[1])
