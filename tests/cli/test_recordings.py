"""A saved recording keeps its events and its expectation, and loses the machine's names."""

import socket
import sys
from pathlib import Path

from hangwatch.recordings.expectation import Expectation
from hangwatch.recordings.format import Event, Recording, load, save
from hangwatch.recordings.scrubbing import Scrubber
from hangwatch_proto import stacks_pb2
from hangwatch_proto import watch_pb2 as pb


def test_a_recording_comes_back_with_times_from_its_first_heartbeat(tmp_path):
    data = pb.Heartbeat(sequence=1).SerializeToString()
    expectation = Expectation(3, "stall", ("dataloader",), 1, ("train.py:7",), 25, 10)
    events = [Event(100.0, 0, data), Event(104.0, 0, b"")]
    save(
        Recording(events, 102.0, 99.0, 105.0, expectation, "gloo"), tmp_path / "a.xz", Scrubber({})
    )
    shifted = [Event(0.0, 0, data), Event(4.0, 0, b"")]
    assert load(tmp_path / "a.xz") == Recording(shifted, 2.0, -1.0, 5.0, expectation, "gloo")


def test_folders_and_the_host_are_renamed_and_code_is_not(monkeypatch):
    monkeypatch.setenv("HOME", "/users/ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "train.lab.example")
    monkeypatch.setattr(sys, "prefix", "/users/ada/env")
    monkeypatch.setattr(sys, "path", ["/", "/users/ada/project/site-packages"])
    files = {
        "/users/ada/env/lib/torch/optim.py": "/venv/lib/torch/optim.py",
        "/users/ada/project/site-packages/a.py": "/path1/site-packages/a.py",
        "/users/ada/notes.py": "/home/notes.py",
        "/data/job/train.py": "/scratch/train.py",
        "/data/jobs/train.py": "/data/jobs/train.py",
    }
    stack = stacks_pb2.Stack(
        frames=[stacks_pb2.Frame(file=file, function="train") for file in files]
    )
    sent = pb.Heartbeat(node="train.lab.example", stacks=[stack]).SerializeToString()
    kept = pb.Heartbeat.FromString(Scrubber({Path("/data/job"): "/scratch"}).scrub(sent))
    assert kept.node == "host"
    frames = [(frame.file, frame.function) for frame in kept.stacks[0].frames]
    assert frames == [(file, "train") for file in files.values()]
