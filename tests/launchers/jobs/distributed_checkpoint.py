"""Rank 0 alone calls torch.distributed.checkpoint.save."""

from common import FAULT_STEP, batches, join_group, network
from torch.distributed.checkpoint.state_dict_saver import save
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    rank = join_group()
    model = DistributedDataParallel(network())
    for step, (batch,) in enumerate(batches()):
        model(batch).sum().backward()
        if rank == 0 and step == FAULT_STEP:
            save(model.state_dict(), checkpoint_id="checkpoint")  # <- culprit


if __name__ == "__main__":
    main()
