"""Warns between forks, with and without a thread of its own, and prints what was shown."""

import os
import subprocess
import threading
import warnings

import job


def warn_and_fork():
    warnings.warn("once only", stacklevel=1)
    if not os.fork():
        os._exit(0)
    os.wait()


warnings.showwarning = lambda text, kind, file, line, *_: print(kind.__name__, file, line)
warnings.simplefilter("default")
filters = list(warnings.filters)
job.be_read()
for _ in range(3):
    warn_and_fork()
subprocess.run(["true"], preexec_fn=int)
print(warnings.filters == filters)
threading.Thread(target=threading.Event().wait, daemon=True).start()
for _ in range(3):
    warn_and_fork()
print(warnings.filters == filters)
