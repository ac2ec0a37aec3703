"""Each spawned process picks a free MASTER_PORT of its own, so they never meet.

After https://github.com/pytorch/pytorch/issues/53395 (also open-mmlab/mmcv#2309)
"""

# /// expect
# kind = "stall"
# culprits = [1, 2]
# or_culprits = [[], [0, 1, 2]]
# launch = "python"
# mentions = ["(?i)\\b(MASTER_)?ports?\\b", "(?i)differ|disagree|its own|their own"]
# wrapped = true
# ///
import os
import socket

import kit
import torch.distributed as dist
import torch.multiprocessing as mp


def unused_port():
    # Stays bound, but not listening, so that no other program can be given it meanwhile.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder, holder.getsockname()[1]


def work(rank, size):
    _holder, port = unused_port()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    kit.fault()
    dist.init_process_group("gloo", rank=rank, world_size=size)  # <-
    train_step = kit.trainer()
    for _ in range(2000):
        train_step()


if __name__ == "__main__":
    mp.spawn(work, args=(3,), nprocs=3)
