"""One rank of a pair makes an extra broadcast. The other pair merely waits behind them."""

# /// expect
# kind = "deadlock"
# causes = ["divergent_call", "mismatched_call"]
# culprits = [3]
# within = 5
# ranks = 4
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch.distributed as dist


def share_scale(scale, pair):
    dist.broadcast(scale, dist.get_rank(), group=pair)  # <~


def main():
    rank, activations, gradient = kit.start(), kit.ones(32), kit.ones(64)
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    for step in range(10_000):
        overflowed = step == kit.WARM and rank == 3
        kit.kernel(0.1)
        if overflowed:  # <~
            kit.fault()
            share_scale(kit.ones(1), pair)  # <~
        dist.all_reduce(activations, group=pair)
        dist.all_reduce(gradient)
        gradient[0].item()


main()
