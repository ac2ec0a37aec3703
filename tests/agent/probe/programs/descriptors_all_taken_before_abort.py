"""Closes all its descriptors, puts a file at every number that it may use, and aborts."""

import contextlib
import os
import resource

import job  # noqa: F401

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 70_000)
resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
os.closerange(3, limit)
data = os.open("data", os.O_CREAT | os.O_WRONLY)
with contextlib.suppress(OSError):
    while True:
        os.dup(data)
os.abort()
