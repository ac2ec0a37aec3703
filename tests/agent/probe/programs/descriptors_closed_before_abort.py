"""Closes its descriptors one by one, opens many files and aborts."""

import contextlib
import os
import resource

import job  # noqa: F401

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for number in map(int, os.listdir("/proc/self/fd")):
    if number > 2:
        with contextlib.suppress(OSError):
            os.close(number)
for index in range(300):
    os.open(f"data{index}", os.O_CREAT | os.O_WRONLY)
os.abort()
