"""Blocks each signal, sends it to itself and waits for it."""

import os
import signal
import time

import job

numbers = {*range(1, 32), *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)}
for number in sorted(numbers - {signal.SIGKILL, signal.SIGSTOP}):
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    os.kill(os.getpid(), number)
    time.sleep(0.005)
    print(int(signal.sigwait([number])), signal.getsignal(number))
job.be_read()
