"""Puts a socket of its own in the place of every descriptor, and finds all of them untouched."""

import os
import socket

import job

numbers = [number for number in map(int, os.listdir("/proc/self/fd")) if number > 9]
near, far = socket.socketpair()
far.send(b"for the job")
for number in numbers:
    os.dup2(near.fileno(), number)
job.be_read()
print(all(map(os.get_blocking, numbers)), near.recv(99))
near.send(b"only this")
print(far.recv(99))
