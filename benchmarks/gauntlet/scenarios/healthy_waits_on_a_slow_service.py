"""Rank 0 makes many small, slow requests: hardly any CPU or bytes, but it gets further."""

# /// expect
# kind = "none"
# flags = ["--stall-after", "10"]
# ///
import socket
import threading
import time

import kit


def answer(link):
    while link.recv(1):
        time.sleep(1)
        link.send(b"1")


def judge(link, prompt):
    link.send(b"?")
    return link.recv(1)


def main():
    rank, train_step = kit.start(), kit.trainer()
    ours, theirs = socket.socketpair()
    threading.Thread(target=answer, args=(theirs,), daemon=True).start()
    for step in range(60):
        train_step()
        if step == 40 and rank == 0:
            for prompt in [f"question {n}" for n in range(20)]:
                judge(ours, prompt)
    kit.finish()


main()
