"""A password in a job's source reaches nothing that hangwatch prints or stores."""

import gzip
import subprocess
import sys

from support.cluster import free_port, wait_for

JOB = """\
import os, subprocess, sys, threading

def sign_in(user, password):
    threading.Event().wait()  # the old password was battery staple

if os.environ.get("RANK") == "0":
    sign_in("admin", "correct horse")
elif os.environ.get("RANK") == "1":
    sys.stdin.readline()
    subprocess.run(["false", "-pcorrect horse"], check=True)
else:
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": sys.argv[1]}
    command = [sys.executable, __file__]
    ranks = [subprocess.Popen(command, env=os.environ | common | {"RANK": n}) for n in "01"]
    ranks[1].wait()
    ranks[0].terminate()
    sys.exit(ranks[0].wait() and 1)
"""


def test_no_output_and_no_stored_file_has_a_literal_or_a_comment(cluster):
    (cluster.folder / "job.py").write_text(JOB)
    command = "hangwatch", "run", "--", sys.executable, "job.py", free_port()
    job = cluster.start(*command, stdin=subprocess.PIPE)
    wait_for(lambda: "watching 2 ranks" in job.log)
    texts = [
        cluster.run("hangwatch", *words).stdout
        for words in (
            ["dump"],
            ["dump", "--json"],
            ["profile", "--for=2", "--json", "--output=flames.html"],
        )
    ]
    assert 'sign_in("…", "…")' in texts[0] and "sign_in(" in texts[1]
    texts.append((cluster.folder / "flames.html").read_text())
    assert "Event().wait()" in texts[1] and "Event().wait()" in texts[3]

    job.communicate(b"\n", timeout=60)
    assert "Command '['false', ***]' returned" in cluster.incident()["summary"]
    stored = list(cluster.state_dir.glob("incidents/*/*"))
    assert {"report.html", "incident.json"} < {path.name for path in stored}
    for path in stored:
        data = path.read_bytes()
        texts.append((gzip.decompress(data) if path.suffix == ".gz" else data).decode())

    assert "correct horse" in job.log, "Python's own traceback shows it"
    texts.append(cluster.run("hangwatch", "analyze", "--json", job.log_path).stdout)
    assert "CalledProcessError" in texts[-1]
    assert [text for text in texts if "horse" in text or "staple" in text] == []


def test_analyze_masks_the_names_of_threads_in_a_dump(cluster):
    for rank, name in enumerate(["get https://me:horse@host/a", "MainThread"]):
        (cluster.folder / f"rank{rank}.txt").write_text(
            f"Process 4{rank}: python train.py horse\nPython v3.11.7 (/usr/bin/python3.11)\n\n"
            f'Thread 4{rank} (idle): "{name}"\n    <module> (train.py:{7 + rank})\n'
        )
    found = cluster.run("hangwatch", "analyze", "--json", "rank0.txt", "rank1.txt").stdout
    assert "get https://***@host/a" in found and "horse" not in found
