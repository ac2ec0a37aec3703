"""Runs a command that may not read the memory of other processes."""

import ctypes
import errno
import os
import struct
import sys

CALLS = {"x86_64": (101, 310, 8), "aarch64": (117, 270, 62)}
PTRACE, PROCESS_VM_READV, LSEEK = CALLS[os.uname().machine]
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FILTER = [
    (LOAD, 0, 0, 0),
    (JUMP_IF_EQUAL, 6, 0, PTRACE),
    (JUMP_IF_EQUAL, 5, 0, PROCESS_VM_READV),
    (JUMP_IF_EQUAL, 0, 3, LSEEK),
    (LOAD, 0, 0, 28),  # The upper half of the offset: only /proc/PID/mem is read so far in.
    (JUMP_IF_EQUAL, 1, 0, 0),
    (JUMP_IF_EQUAL, 0, 1, 0xFFFFFFFF),
    (RETURN, 0, 0, 0x7FFF0000),
    (RETURN, 0, 0, 0x50000 | errno.EPERM),
]
NO_NEW_PRIVILEGES, SET_SECCOMP, MODE_FILTER = 38, 22, 2

code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in FILTER))
program = ctypes.create_string_buffer(struct.pack("HP", len(FILTER), ctypes.addressof(code)))
prctl = ctypes.CDLL(None).prctl
prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
assert prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, MODE_FILTER, ctypes.addressof(program), 0, 0) == 0
os.execvp(sys.argv[1], sys.argv[1:])
