"""Traces all its threads, and then changes a variable from pdb."""

import io
import pdb
import sys
import threading

import job

called = set()
trace_all = getattr(threading, "settrace_all_threads", sys.settrace)
trace_all(lambda frame, *_: called.add(frame.f_code.co_name))
job.be_read()
trace_all(None)
print(sorted(called))


def train():
    rate = 1
    commands = io.StringIO("next\n!job.be_read()\n!rate = 2\nwhere\ncontinue\n")
    pdb.Pdb(stdin=commands, stdout=sys.stdout, nosigint=True, readrc=False).set_trace()
    job.be_read()
    job.be_read()
    return rate


print(train())
