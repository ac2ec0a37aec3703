"""Returns from many functions while it is read, and prints who frees their values."""

import gc
import sys
import threading
import time

import job

threads, settings = set(), set()


class Batch:
    def __del__(self):
        threads.add(threading.current_thread().name)


def step():
    batch = Batch()
    settings.add((gc.isenabled(), gc.get_threshold()))
    return sum(range(100)) + id(batch)


sys.setswitchinterval(1e-6)
end = time.monotonic() + 1
while time.monotonic() < end:
    step()
job.be_read()
print(threads, settings)
