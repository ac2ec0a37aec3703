"""The SSH session closes. torchrun handles SIGHUP even under nohup, and passes it to every rank.

Rank 0 stands in for the closing shell, and signals this job's own torchrun.
After https://github.com/open-mmlab/mmrotate/issues/210 (also hiyouga/LlamaFactory#3036)
"""

# /// expect
# kind = "death"
# causes = ["signal"]
# culprits = []
# or_culprits = [[0, 1, 2]]
# mentions = ["SIGHUP", "(?i)terminal|tmux|setsid|nohup"]
# wrapped = true
# ///
import os
import signal

import kit


def main():
    launcher = os.getppid()
    rank, train_step = kit.start(), kit.trainer()
    for step in range(3000):
        train_step()
        if rank == 0 and step == kit.WARM:
            kit.fault()
            os.kill(launcher, signal.SIGHUP)


main()
