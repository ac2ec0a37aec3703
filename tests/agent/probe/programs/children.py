"""Starts children in each way that multiprocessing has, and with a plain fork."""

import gc
import multiprocessing
import os
import sys

import job


def child(method):
    with open(method, "w") as file:
        print(gc.get_threshold(), gc.isenabled(), sys.getprofile(), file=file)
    raise ValueError(method)


if __name__ == "__main__":
    job.be_read()
    for method in ("fork", "spawn", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=child, args=[method])
        process.start()
        process.join()
        print(process.exitcode, flush=True)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(abs, [-1, -2]), flush=True)
    if not os.fork():
        sys.exit(3)
    print(os.wait()[1])
