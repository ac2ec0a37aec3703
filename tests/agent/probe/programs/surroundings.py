"""Prints its environment and import settings, and imports a module of its own named `resource`."""

import os
import pickle
import sys

import job

with open("resource.py", "w") as file:
    file.write("print('the resource module of the job')")
sys.dont_write_bytecode = True
sys.path.insert(0, "")
__import__("resource")
job.be_read()
print(sorted(os.environ.keys() - {"PYTHONPATH"}), sys.path, len(sys.meta_path))
for function in (os.closerange, sys._current_frames, __import__("gc").get_threshold):
    print(pickle.loads(pickle.dumps(function)) is function, function.__name__)
