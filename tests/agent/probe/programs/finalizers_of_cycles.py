"""Leaves garbage that is due for collection while it sleeps, and prints who finalizes it."""

import gc
import threading

import job

threads = set()


class Cycle:
    def __init__(self):
        self.itself = self

    def __del__(self):
        threads.add(threading.current_thread().name)


gc.set_threshold(500, 9)
for _ in range(2):
    gc.disable()
    for _ in range(499 - gc.get_count()[0]):
        Cycle()
    Cycle()
    gc.enable()
    job.be_read()
    gc.collect()
print(threads, gc.get_threshold(), gc.callbacks)
