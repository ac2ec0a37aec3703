"""Has a timer and Ctrl-C interrupt its sleep, and ends by SIGTERM."""

import os
import signal
import time

import job


def interrupt(number, frame):
    print("interrupted in", frame.f_code.co_name)
    os.kill(os.getpid(), signal.SIGINT)


signal.signal(signal.SIGALRM, interrupt)
job.be_read()
try:
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    time.sleep(60)
except KeyboardInterrupt:
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
