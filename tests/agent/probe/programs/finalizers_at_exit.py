"""Has each kind of clean-up run as it exits with a code of its own."""

import atexit
import os
import weakref

import job


class Late:
    def __del__(self, write=os.write):
        write(1, b"module cleared\n")


late = Late()
weakref.finalize(Late, print, "finalized", flush=True)
atexit.register(print, "exit handler", flush=True)
atexit.register(job.be_read)
raise SystemExit(7)
