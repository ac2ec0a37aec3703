"""A job with workers and threads whose steps take as long as a file says. It launches its ranks.

The file holds the seconds that a step takes, or "hang" or "deadlock". The ranks are real DDP ranks
with DataLoader workers, or light stand-ins without torch. Each prints a line when it is ready.
"""

import argparse
import itertools
import os
import select
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from benchmarks.training_job import launch


def start_threads(count: int) -> None:
    """One in ten wakes every second, as loggers and progress bars do. The rest sleep."""

    def idle(timeout_s: float | None) -> None:
        while True:
            threading.Event().wait(timeout_s)

    for number in range(count):
        threading.Thread(target=idle, args=(None if number % 10 else 1,), daemon=True).start()


def torch_step(workers: int) -> Callable[[], None]:
    import torch

    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(128, 128))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    data = torch.randn(1, 128).expand(1 << 20, 128)
    batches = iter(torch.utils.data.DataLoader(data, batch_size=16, num_workers=workers))

    def step() -> None:
        optimizer.zero_grad()
        model(next(batches)).square().mean().backward()
        optimizer.step()

    return step


def stand_in_call(name: str) -> None:
    """Poll for ever in a frame that reads as this function of torch.distributed."""
    source, names = f"def {name}():\n    while True: time.sleep(0.2)", {"time": time}
    exec(compile(source, "/site-packages/torch/distributed/distributed_c10d.py", "exec"), names)
    eval(name, names)()


def enter_barrier(*, is_stand_in: bool) -> None:
    if is_stand_in:
        stand_in_call("barrier")
    else:
        import torch

        torch.distributed.barrier()


def stand_in_step(workers: int, pace: Path) -> Callable[[], None]:
    """In a hang, the waiting ranks poll, as NCCL's do. That is the dearest kind to watch."""
    tasks, submit = os.pipe()
    for _ in range(workers):
        if os.fork() == 0:
            os.close(submit)
            Path("/proc/self/comm").write_text("pt_data_worker")
            while not select.select([tasks], [], [], 5)[0] or os.read(tasks, 1):
                pass
            os._exit(0)
    collectives = threading.Semaphore(0)

    def backend() -> None:
        Path("/proc/thread-self/comm").write_text("pt_gloo_runloop")
        while collectives.acquire():
            pass

    def step() -> None:
        while pace.read_text() == "hang" and os.environ["RANK"] != "0":
            time.sleep(0.2)
        if pace.read_text() == "deadlock" and os.environ["RANK"] != "0":
            stand_in_call("all_reduce")
        os.write(submit, b".")
        collectives.release()

    threading.Thread(target=backend, daemon=True).start()
    return step


def train(options: argparse.Namespace) -> None:
    workers, pace = options.workers, options.pace
    take_step = stand_in_step(workers, pace) if options.stand_ins else torch_step(workers)
    start_threads(options.threads)
    for step in itertools.count():
        take_step()
        if step == 0:
            os.write(1, b"ready\n")
        if (seconds := pace.read_text()) not in ("hang", "deadlock"):
            time.sleep(float(seconds) - time.time() % float(seconds))
        elif os.environ["RANK"] == "0" and seconds == "deadlock":
            enter_barrier(is_stand_in=options.stand_ins)
        elif os.environ["RANK"] == "0":
            threading.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pace", type=Path)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--stand-ins", action="store_true")
    if "RANK" in os.environ:
        train(parser.parse_args())
    else:
        launch(parser.parse_args().ranks)
