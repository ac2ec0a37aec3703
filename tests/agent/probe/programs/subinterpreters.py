"""Runs code in subinterpreters, which from Python 3.12 have a GIL and memory of their own."""

import sys

import job

if sys.version_info >= (3, 12):
    interpreters = __import__("_interpreters" if sys.version_info[1] > 12 else "_xxsubinterpreters")
    for _ in range(5):
        interpreter = interpreters.create()
        interpreters.run_string(interpreter, "for _ in range(500_000): (lambda: [])()")
        interpreters.destroy(interpreter)
job.be_read()
print("done")
