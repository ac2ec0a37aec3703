"""Prints where each of its threads stands, and then waits until it has no other."""

import sys
import threading
import time

import job

go = threading.Event()
threading.Thread(target=go.wait, name="worker").start()
job.be_read()
names = {thread.ident: thread.name for thread in threading.enumerate()}
frames = sys._current_frames()
print(sorted(names[ident] for ident in frames), frames[threading.get_ident()].f_code.co_name)
print(sorted(names[ident] for ident in getattr(sys, "_current_exceptions", dict)()))
go.set()
while threading.active_count() > 1:
    time.sleep(0.01)
