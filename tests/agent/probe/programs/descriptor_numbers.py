"""Counts on getting the lowest free descriptor, and looks at what its children inherit."""

import os
import resource
import subprocess

import job

numbers = [os.open(os.devnull, os.O_RDONLY) for _ in range(240)]
job.be_read()
print(numbers, os.pipe(), resource.getrlimit(resource.RLIMIT_NOFILE), flush=True)
subprocess.run(["ls", "/proc/self/fd"], close_fds=False)
