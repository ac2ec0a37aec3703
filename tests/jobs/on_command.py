"""Three gloo ranks that do what they are told. A line of input is "RANKS FUNCTION".

Each rank prints its pid once, and then "done" after each function.
"""

import multiprocessing
import os
import resource
import sys
import threading

import torch
import torch.distributed as dist

groups = {}


def join(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=3)


def make_group(rank):
    groups["ends"] = dist.new_group([0, 2])


def train(rank):
    dist.broadcast(torch.ones(3, dtype=torch.long), 0)
    saver = threading.Thread(target=dist.barrier, name="saver")
    saver.start()
    saver.join()
    if rank != 1:
        dist.all_reduce(torch.ones(4, 8), group=groups["ends"])


def reduce(rank):
    dist.all_reduce(torch.ones(5))


def reduce_on_a_thread(rank):
    threading.Thread(target=reduce, args=(rank,), name="reducer").start()


def pass_on(rank):
    if rank == 0:
        dist.recv(torch.ones(6), src=2, group=groups["ends"])
    else:
        dist.send(torch.ones(6), dst=0, group=groups["ends"])


def exchange(rank):
    ops = [dist.P2POp(dist.irecv, torch.ones(2), 0), dist.P2POp(dist.irecv, torch.ones(7), 2)]
    works = dist.batch_isend_irecv(ops)
    for work in works:
        work.wait()


def feed_exchange(rank):
    dist.send(torch.ones(7 if rank else 2), 1)


def make_pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loss(output, target):
        return (output - target).sum()

    stage = PipelineStage(torch.nn.Linear(4, 4), rank, 3, torch.device("cpu"))
    groups["schedule"] = Schedule1F1B(stage, 4, loss_fn=loss)
    step_pipeline(rank)


def step_pipeline(rank):
    batch = torch.ones(8, 4)
    groups["schedule"].step(*[batch][: rank == 0], target=batch if rank == 2 else None)


def sync_metric(rank):
    import torchmetrics

    metric = torchmetrics.SumMetric()
    metric.update(1.0)
    metric.compute()


def has_imported_inductor(rank):
    os.write(1, b"%r\n" % ("torch._inductor" in sys.modules))


class Crashing(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        import ctypes

        os.write(1, b"%d\n" % os.getpid())
        with open(f"{sys.argv[1]}.go") as fifo:
            fifo.read()
        ctypes.memset(0, 0, 1)


def load(rank):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        next(iter(torch.utils.data.DataLoader(Crashing(), num_workers=1)))
    except RuntimeError:
        return


def fail(rank):
    try:
        raise ValueError("bad batch")
    finally:
        dist.destroy_process_group()


def obey(rank, commands):
    os.write(1, b"%d\n" % os.getpid())
    while True:
        globals()[commands.recv()](rank)
        os.write(1, b"\ndone\n")


def main():
    context, senders = multiprocessing.get_context("fork"), []
    for rank in range(3):
        receiver, sender = context.Pipe(duplex=False)
        senders.append(sender)
        context.Process(target=obey, args=(rank, receiver)).start()
        input()
    for line in sys.stdin:
        ranks, function = line.split()
        for rank in ranks:
            senders[int(rank)].send(function)


main()
