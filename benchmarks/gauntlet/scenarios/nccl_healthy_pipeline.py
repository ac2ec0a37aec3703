"""Three stages run a 1F1B schedule of `torch.distributed.pipelining`, which batches its sends."""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


def main():
    rank, layer = kit.start(), torch.nn.Linear(64, 64).cuda()
    layer.register_forward_hook(lambda *_: kit.kernel(0.02))
    stage = PipelineStage(layer, rank, 3, torch.device("cuda", rank))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    batch = torch.ones(16, 64, device="cuda")
    for step in range(80):
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch if rank == 2 else None)
        optimizer.step()
        torch.cuda.synchronize()
    kit.finish()


main()
