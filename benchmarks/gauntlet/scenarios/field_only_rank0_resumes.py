"""Only rank 0 knows the run's folder, so only it resumes. Its step counter is then ahead,
and it begins the periodic evaluation while the rest train.

After https://github.com/mlcommons/algorithmic-efficiency/issues/412
"""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call"]
# culprits = [0]
# mentions = ["\\b(1,?000|999)\\b", "(?i)resum|checkpoint|start(ed)? (at|from)"]
# wrapped = true
# ///
import kit
import torch
import torch.distributed as dist


def run_folder(rank):
    return kit.SCRATCH if rank == 0 else None


def restore(folder):
    return torch.load(folder / "last.pt")["step"] if folder else 0


def evaluate():
    dist.barrier()  # <-
    score = torch.rand(1)
    dist.all_reduce(score)


def main():
    rank, train_step = kit.start(), kit.trainer()
    if rank == 0:
        torch.save({"step": 880}, kit.SCRATCH / "last.pt")  # left by the run before
    step = restore(run_folder(rank))
    while step < 5000:
        train_step()
        step += 1
        if step % 500 == 0:
            kit.fault()
            evaluate()


main()
