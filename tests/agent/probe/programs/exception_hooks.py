"""Sets a hook only if none is set, as the backport of exception groups does, and then fails."""

import atexit
import sys
import threading
import traceback

import job


class Failure(Exception):
    def __str__(self):
        print("asked for its text on", threading.current_thread().name)
        return "bad batch"


def hook(kind, error, trace):
    print("called from", [frame.name for frame in traceback.extract_stack()])
    sys.__excepthook__(kind, error, trace)


if sys.excepthook is sys.__excepthook__:
    sys.excepthook = hook
atexit.register(job.be_read)
try:
    raise Failure("first")
finally:
    job.be_read()
