"""What the programs in this folder share. Importing it waits until the test has set them going.

The process looks like a rank to the probe, which then reads its counts and samples its stacks.
"""

import os
import sys
import time

if "JOB_HAS_STARTED" not in os.environ:
    os.environ["JOB_HAS_STARTED"] = "1"
    tables = {}
    exec(os.environ["TORCH_TABLES"], tables)
    __import__("ctypes")  # As torch does. The probe then waits in another way.
    tables["dump"] = lambda: b"(dp0\nVversion\np1\nV2.10\np2\ns."
    type(tables["group"])._get_sequence_number_for_group = time.monotonic_ns
    print("ready", flush=True)
    sys.stdin.readline()


def be_read():
    """Sleep for long enough that the probe takes readings and answers questions."""
    time.sleep(0.4)
