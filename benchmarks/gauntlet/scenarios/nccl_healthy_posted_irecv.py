"""A recv is posted long before its send, across a pause of one rank and then of the link.

The send is queued behind a collective that the receiver has queued behind the recv. That looks like
a cycle, but the recv has a communicator of its own and holds nothing up.
"""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import time

import cudakit as kit
import torch.distributed as dist


def main():
    rank, state, gradient = kit.start(), kit.ones(32), kit.ones(64)
    link = dist.new_group([0, 1])
    if rank < 2:
        dist.send(state, 0, link) if rank else dist.recv(state, 1, link)
    dist.all_reduce(gradient)
    for step in range(kit.WARM + 5):
        incoming = dist.irecv(state, 1, link) if rank == 0 else None
        if step == 0 and rank == 2:
            time.sleep(8)
        if step == kit.WARM and rank == 2:
            kit.flap_link(8)
        kit.kernel(0.1)
        dist.all_reduce(gradient)
        if rank == 1:
            dist.send(state, 0, link)
        if incoming:
            incoming.wait()
        gradient[0].item()
    kit.finish()


main()
