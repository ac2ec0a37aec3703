"""The main process alone makes the Accelerate call that the argument names."""

import sys

from accelerate import Accelerator
from common import FAULT_STEP, announce, batches, network


def main(call: str) -> None:
    accelerator = Accelerator(cpu=True)
    announce(accelerator.process_index)
    model = accelerator.prepare(network())
    for step, (batch,) in enumerate(batches()):
        loss = model(batch).sum()
        accelerator.backward(loss)
        if accelerator.is_main_process and step == FAULT_STEP:
            if call == "gather":
                accelerator.gather(loss.detach())  # <- culprit: gather
            else:
                accelerator.wait_for_everyone()  # <- culprit: wait_for_everyone


if __name__ == "__main__":
    main(sys.argv[1])
