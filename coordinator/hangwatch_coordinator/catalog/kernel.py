"""What Linux's view of a thread says about its wait."""

import re

from hangwatch_coordinator.model.evidence import Thread
from hangwatch_coordinator.model.terms import Wait

SENDING_CALLS = ("sendto", "sendmsg", "write", "writev")

_BY_SYSTEM_CALL = {
    "sleep": Wait.SLEEP,
    "futex": Wait.FUTEX,
    "wait4": Wait.CHILD,
    "waitid": Wait.CHILD,
    "flock": Wait.FILE_LOCK,
    "fcntl": Wait.FILE_LOCK,
}
_BY_WAIT_CHANNEL = {
    Wait.SLEEP: "nanosleep",
    Wait.FUTEX: "futex",
    Wait.CHILD: "do_wait",
    Wait.FILE_LOCK: "locks_|fcntl_setlk",
    Wait.STDIN: "n_tty_read",
    Wait.IO: "pipe|fifo|partner|sk_|sock|tcp|unix_|inet_|poll|select|wait_woken|rpc|nfs|fuse"
    "|request_wait",
}


def kernel_wait(thread: Thread) -> Wait:
    if thread.state == "D":
        return Wait.IO
    if thread.target == "stdin":
        return Wait.STDIN
    if thread.system_call:
        return _BY_SYSTEM_CALL.get(thread.system_call, Wait.IO)
    if channel := thread.wait_channel:
        return next((w for w, p in _BY_WAIT_CHANNEL.items() if re.search(p, channel)), Wait.NONE)
    return Wait.NONE
